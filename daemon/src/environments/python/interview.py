"""Lets uv question this Python, and prints the answer that it got."""

import subprocess
import sys
from pathlib import Path

answer, recorder = Path("/tmp/answer"), Path("/tmp/python")
recorder.write_text(
    f"#!{sys.executable} -I\n"
    "import subprocess, sys\n"
    "answer = subprocess.check_output([sys.executable, *sys.argv[1:]])\n"
    f"open({str(answer)!r}, 'wb').write(answer)\n"
    "sys.stdout.buffer.write(answer)\n"
)
recorder.chmod(0o700)
find = ["/.emberd/uv", "python", "find", "--no-cache", "--no-config", str(recorder)]
if subprocess.call(find, stdout=subprocess.DEVNULL) != 0:
    sys.exit(1)
print(answer.read_text())
