"""Runs a command, and reports which lines of the runner its sandboxes ran."""

import os
import resource
import socket
import subprocess
import sys
import threading
from pathlib import Path

import coverage
import sitecustomize

PACKAGE = Path(__file__).resolve().parents[2] / "agent/python/emberd_sandbox"


def receive(listener, memories):
    while True:
        memories.extend(socket.recv_fds(listener, 16, 1)[1])


def main():
    # One descriptor is held for each template.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    Path(sitecustomize.SOCKET).unlink(missing_ok=True)
    listener, memories = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), []
    listener.bind(sitecustomize.SOCKET)
    os.chmod(sitecustomize.SOCKET, 0o666)
    threading.Thread(target=receive, args=(listener, memories), daemon=True).start()
    tests = subprocess.run(sys.argv[1:])
    if not memories:
        sys.exit("error: no test started a template on the measuring interpreter")

    measured = coverage.Coverage(data_file=None)
    size = sitecustomize.LINES_PER_FILE
    for number, path in enumerate(sitecustomize.sources(PACKAGE)):
        tables = {os.pread(memory, size, number * size) for memory in memories}
        lines = {line for marks in tables for line, mark in enumerate(marks) if mark}
        measured.get_data().add_lines({path: lines})
    measured.report(show_missing=True)
    sys.exit(tests.returncode)


main()
