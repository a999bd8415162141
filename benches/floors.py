"""Measures what no sandbox of emberd's kind can go below, with no daemon, agent or client.

    sudo /usr/bin/python3 benches/floors.py HumanEval.jsonl.gz

Namespaces need root.
"""

from __future__ import annotations

import ctypes
import gc
import gzip
import importlib
import json
import os
import socket
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial

PAUSE = 0.02
SECONDS = 4
# Mount, IPC and network. A sandbox has more, and mounts in them.
NAMESPACES = 0x0002_0000 | 0x0800_0000 | 0x4000_0000
# The daemon, the agent and the interpreter.
HOPS = 3


def fork(work: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait(pid: int) -> None:
    if os.waitpid(pid, 0)[1]:
        raise RuntimeError("a fork has failed")


def round_trip_ms(peer: socket.socket) -> float:
    began = time.perf_counter()
    peer.send(b"?")
    if not peer.recv(1):
        raise RuntimeError("no answer")
    return (time.perf_counter() - began) * 1000


def warm_fork_ms(program: str) -> float:
    """From waking a fork that has rehearsed until it has run the program."""
    ours, theirs = socket.socketpair()

    def serve() -> None:
        exec("def twice(x): return [it * 2 for it in x]\nassert twice([1]) == [2]", {})
        theirs.recv(1)
        exec(program, {})
        theirs.send(b"!")

    with ours:
        with theirs:
            pid = fork(serve)
        time.sleep(PAUSE)
        took = round_trip_ms(ours)
    wait(pid)
    return took


def relay(upstream: socket.socket, hops: int, trips: int) -> None:
    ours, theirs = socket.socketpair()
    pid = fork(partial(relay, theirs, hops - 1, trips)) if hops > 1 else None
    for _ in range(trips):
        upstream.recv(1)
        if pid:
            round_trip_ms(ours)
        upstream.send(b"!")
    if pid:
        wait(pid)


def relayed_ms(trips: int = 2000) -> float:
    ours, theirs = socket.socketpair()
    pid = fork(partial(relay, theirs, HOPS, trips))
    took = statistics.median(round_trip_ms(ours) for _ in range(trips))
    wait(pid)
    return took


def forks_a_second(programs: list[str]) -> float:
    libc = ctypes.CDLL(None, use_errno=True)

    def run(program: str) -> None:
        if libc.unshare(NAMESPACES):
            raise OSError(ctypes.get_errno(), "cannot make namespaces")
        exec(program, {})

    running: list[int] = []
    count, began = 0, time.perf_counter()
    while time.perf_counter() < began + SECONDS:
        running.append(fork(partial(run, programs[count % len(programs)])))
        count += 1
        if len(running) == 4:
            pid, status = os.wait()
            running.remove(pid)
            if status:
                raise RuntimeError("a fork has failed")
    for pid in running:
        wait(pid)
    return count / (time.perf_counter() - began)


def main() -> None:
    with gzip.open(sys.argv[1]) as file:
        programs = [
            "{prompt}{canonical_solution}{test}\ncheck({entry_point})".format(**json.loads(line))
            for line in file
        ]
    for name in "collections", "copy", "hashlib", "math", "random", "re", "string", "typing":
        importlib.import_module(name)
    gc.freeze()
    print(f"a real program in a warm fork: {statistics.median(map(warm_fork_ms, programs)):.2f} ms")
    print(f"a byte through {HOPS} processes and back: {relayed_ms():.2f} ms")
    print(f"forks with namespaces, nothing to run: {forks_a_second(['pass']):.0f} a second")
    print(f"the same with the real programs: {forks_a_second(programs):.0f} a second")


if __name__ == "__main__":
    main()
