"""Says what the volume holds, and then removes each path that comes on stdin."""

import glob
import json
import os
import shutil
import sys
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def main() -> None:
    os.makedirs("environments", 0o755, exist_ok=True)
    marks = [os.path.relpath(mark, "marks") for mark in glob.glob("marks/*/*")]
    for unfinished in set(glob.glob("environments/*")).difference(marks):
        remove(unfinished)
    lists = [file for file in (CPUS / "possible", CPUS / "present") if file.exists()]
    processors = {
        "lists": [(file.name, file.read_text()) for file in lists],
        "folders": [folder.name for folder in CPUS.glob("cpu[0-9]*")],
    }
    print(json.dumps({"marks": marks, "processors": processors}), flush=True)
    for line in sys.stdin:
        path = json.loads(line)
        remove(f"marks/{path}")
        remove(path)
        print("null", flush=True)


main()
