"""Runs a command as if the kernel lacked one system call and one option of `prctl`.

Arguments: the call's number, the number of `prctl`, the option, and the command.
"""

import ctypes
import errno
import os
import struct
import sys

LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x00050000
NUMBER, FIRST_ARGUMENT = 0, 16
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, FILTER = 22, 38, 2

call, prctl, option = map(int, sys.argv[1:4])
steps = [
    (LOAD, 0, 0, NUMBER),
    (JUMP_IF_EQUAL, 3, 0, call),
    (JUMP_IF_EQUAL, 0, 3, prctl),
    (LOAD, 0, 0, FIRST_ARGUMENT),
    (JUMP_IF_EQUAL, 0, 1, option & 0xFFFFFFFF),
    (RETURN, 0, 0, FAIL | errno.ENOSYS),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
libc = ctypes.CDLL(None)
assert libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert libc.prctl(PR_SET_SECCOMP, FILTER, program, 0, 0) == 0
os.execv(sys.argv[4], sys.argv[4:])
