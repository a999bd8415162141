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


def watch():
    import _socket
    import mmap

    starts = {path: number * LINES_PER_FILE for number, path in enumerate(sources(PACKAGE))}
    memory = os.memfd_create("coverage")
    os.ftruncate(memory, len(starts) * LINES_PER_FILE)
    marks = mmap.mmap(memory, 0, trackfd=False)
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, memory.to_bytes(4, sys.byteorder))
    collector = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    collector.sendmsg([b"marks"], [rights], 0, SOCKET)
    collector.close()
    os.close(memory)
    monitoring = sys.monitoring

    def mark(code, line):
        if code.co_filename in starts:
            marks[starts[code.co_filename] + line] = 1
        return monitoring.DISABLE

    monitoring.use_tool_id(monitoring.COVERAGE_ID, "emberd")
    monitoring.register_callback(monitoring.COVERAGE_ID, monitoring.events.LINE, mark)
    monitoring.set_events(monitoring.COVERAGE_ID, monitoring.events.LINE)


if sys.orig_argv[1:] == ["/.emberd/bin/boot.py", "template"]:
    watch()
