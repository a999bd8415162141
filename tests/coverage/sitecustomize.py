"""Marks each line that a template or its forks run, for `scripts/coverage python`.

A sandbox can write no file that outlives it. So the marks are in memory that all forks share, and
the template passes that to `collect.py` before it is confined. That would be a hole in a real
sandbox, which is why this has an interpreter of its own.
"""

import os
import sys

PACKAGE = "/.emberd/bin/emberd_sandbox"
LINES_PER_FILE = 4096
SOCKET = os.path.join(os.path.dirname(__file__), "coverage.sock")


def sources(folder):
    return sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".py"))


def overlook_marks(checkpoint):
    """Any other shared memory still keeps a session from having a checkpoint."""
    ties = checkpoint["_ties_to_the_original"]
    checkpoint["_ties_to_the_original"] = lambda line: b"memfd:coverage" not in line and ties(line)


def watch():
    import _socket
    import ctypes
    import mmap

    starts = {path: number * LINES_PER_FILE for number, path in enumerate(sources(PACKAGE))}
    # conda-forge's Python has no `os.memfd_create`.
    memory = ctypes.CDLL(None).memfd_create(b"coverage", 0)
    os.ftruncate(memory, len(starts) * LINES_PER_FILE)
    marks = mmap.mmap(memory, 0, trackfd=False)
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, memory.to_bytes(4, sys.byteorder))
    collector = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    collector.sendmsg([b"marks"], [rights], 0, SOCKET)
    collector.close()
    os.close(memory)
    monitoring = sys.monitoring
    tool, events = monitoring.COVERAGE_ID, monitoring.events

    # Only the package's lines: a callback takes a frame, which a program at its limit lacks.
    def start(code, _offset):
        if code.co_filename in starts:
            monitoring.set_local_events(tool, code, events.LINE)
        if code.co_name == "_check_it_is_alone":
            overlook_marks(sys._getframe(1).f_globals)
        return monitoring.DISABLE

    def mark(code, line):
        marks[starts[code.co_filename] + line] = 1
        return monitoring.DISABLE

    monitoring.use_tool_id(tool, "emberd")
    monitoring.register_callback(tool, events.PY_START, start)
    monitoring.register_callback(tool, events.LINE, mark)
    monitoring.set_events(tool, events.PY_START)


if sys.orig_argv[1:] == ["/.emberd/bin/boot.py", "template"]:
    started_with = set(sys.modules)
    watch()
    # A program must find the modules that it would find in a plain interpreter.
    for name in set(sys.modules) - started_with:
        del sys.modules[name]
