"""Says what the volume holds, and then marks or removes each copy that is named on stdin."""

import ctypes
import glob
import json
import os
import shutil
import sys
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")
VOLUME = os.open(".", os.O_RDONLY)


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def mark(path: str) -> None:
    if path.startswith("environments/"):
        # Later daemons trust this mark, so the files must reach the disk before it does.
        ctypes.CDLL(None).syncfs(VOLUME)
    os.makedirs(f"marks/{path}", exist_ok=True)


def main() -> None:
    os.makedirs("environments", 0o755, exist_ok=True)
    marks = [os.path.relpath(path, "marks") for path in glob.glob("marks/*/*")]
    for unfinished in set(glob.glob("environments/*")).difference(marks):
        remove(unfinished)
    lists = [file for file in (CPUS / "possible", CPUS / "present") if file.exists()]
    processors = {
        "lists": [(file.name, file.read_text()) for file in lists],
        "folders": [folder.name for folder in CPUS.glob("cpu[0-9]*")],
    }
    print(json.dumps({"marks": marks, "processors": processors}), flush=True)
    for line in sys.stdin:
        verb, path = json.loads(line)
        if verb == "mark":
            mark(path)
        else:
            remove(f"marks/{path}")
            remove(path)
        print("null", flush=True)


main()
