"""Leaves an interpreter with every kind of state. `after.py` carries on from it."""

import ctypes
import decimal
import hashlib
import itertools
import mmap
import multiprocessing
import os
import random
import re
import resource
import signal
import sqlite3
import weakref
import zlib

libc = ctypes.CDLL(None)
libm = ctypes.CDLL("libm.so.6")


class Node:
    def __init__(self):
        self.me = self


def counter():
    total = 0
    while True:
        total += yield total


def depth(left):
    """Goes through C at each level, so that the machine's stack grows."""
    return left and 1 + next(map(depth, [left - 1]))


# Objects that no pickle could hold.
node = Node()
reference, identity = weakref.ref(node), id(node)
running = counter()
next(running), running.send(5)
endless = itertools.count(7)
words = {str(number) for number in range(300)}
order = list(words)
seeded = random.Random(1)
seeded.random()
digest = hashlib.sha256(b"half")
packer = zlib.compressobj()
packed = packer.compress(b"abc" * 1000)
database = sqlite3.connect(":memory:")
database.execute("create table t as select 1 as n")
callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(lambda number: number + 1)
pattern = re.compile("a+").finditer("a aa aaa")
next(pattern)
decimal.getcontext().prec = 5

# Memory of every kind.
growing, large = list(range(100_000)), bytearray(b"x" * (3 << 20))
private = mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE)
private[:4], private[8192:8196] = b"kept", b"gone"
wiped = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE)
wiped.madvise(18)
shared = mmap.mmap(-1, 8192)
shared[:6] = b"shared"
hidden = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE)
hidden[:6] = b"hidden"
hidden_at = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(hidden)))
libc.mprotect(hidden_at, 4096, 0)
lock = multiprocessing.get_context("fork").Lock()
lock.acquire()

# Files of every kind, and descriptors.
os.makedirs("tree/closed")
for name in "first", "second", "tree/closed/inner", "\udcff":
    with open(name, "w") as file:
        file.write("0123456789")
os.link("first", "tree/again")
os.symlink("nowhere", "dangling")
os.mkfifo("fifo")
os.utime("second", ns=(1, 1_234_567_890_123_456_789))
os.chmod("second", 0o751)
os.chmod("tree/closed", 0o555)
with open("sparse", "wb") as file:
    file.seek(1 << 33)
    file.write(b"end")
reading = os.open("first", os.O_RDONLY)
os.read(reading, 2)
duplicate, separate = os.dup(reading), os.open("first", os.O_RDONLY)
appending = open("log", "a")  # noqa: SIM115
appending.write("buffered, ")
with open("mapped", "w+b") as file:
    file.write(b"." * 4096)
    file.flush()
    mapped = mmap.mmap(file.fileno(), 0)
    copied = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
copied[:4] = b"mine"
pipe = os.pipe()
output = os.dup(1)

# What the kernel keeps for the process.
caught = []
signal.signal(signal.SIGUSR1, lambda *_: caught.append("caught"))
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
resource.setrlimit(resource.RLIMIT_NOFILE, (500, 600))
os.umask(0o027)
os.environ["LEFT"] = "behind"
os.chdir("tree")
libm.fesetround(0x400)
