"""Has matplotlib fill its cache of fonts, and prints that as a tar archive."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

cache = Path("/tmp/matplotlib")
env = {**os.environ, "PYTHONUSERBASE": "/.emberd/stage", "MPLCONFIGDIR": str(cache)}
fill = [sys.executable, "-c", "import matplotlib.font_manager"]
subprocess.run(fill, env=env, stdout=sys.stderr, check=True)
with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
    for path in cache.glob("fontlist-*.json"):
        archive.add(path, path.name)
