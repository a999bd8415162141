"""Leaves every kind of trace that a program can, or looks for them."""

import os
import socket
import sys
import time

from probe import SCRATCH, in_memory, libc, pids, read_or_nothing, take_name, works, write

# Backwards, so that a program which only looks does not hold the name.
BACKWARDS = sys.argv[1]
PORT = ("127.0.0.1", 4321)
KEY = 0x454D4252
CREATE = 0o1600


def leave():
    name = BACKWARDS[::-1]
    for folder in SCRATCH:
        write(f"{folder}/{name}")
    libc.shmget(KEY, 4096, CREATE)
    libc.semget(KEY, 1, CREATE)
    libc.msgget(KEY, CREATE)
    libc.mq_open(f"/{name}".encode(), os.O_CREAT | os.O_RDWR, 0o600, None)
    os.changed = (
        name,
        socket.create_server(PORT),
        socket.create_server("\0" + name, family=socket.AF_UNIX),
    )
    # The child takes the name and the sockets with it, and outlives this process if it can.
    take_name(name)
    if os.fork() == 0:
        os.setsid()
        time.sleep(120)
        os._exit(0)


def look():
    found = {"bytes": in_memory(BACKWARDS), "module": hasattr(os, "changed")}
    name = BACKWARDS[::-1]
    found.update({folder: name in os.listdir(folder) for folder in SCRATCH})
    found.update(
        shm=libc.shmget(KEY, 0, 0) >= 0,
        semaphore=libc.semget(KEY, 0, 0) >= 0,
        messages=libc.msgget(KEY, 0) >= 0,
        queue=libc.mq_unlink(f"/{name}".encode()) == 0,
        port=works(socket.socket().connect, PORT),
        socket=works(socket.socket(socket.AF_UNIX).connect, "\0" + name),
        process=any(name.encode() in read_or_nothing(f"/proc/{pid}/comm") for pid in pids()),
    )
    print(*(trace for trace, seen in found.items() if seen), flush=True)


if "leave" in sys.argv:
    leave()
look()
sys.stdin.read()
