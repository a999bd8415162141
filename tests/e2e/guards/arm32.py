"""Runs a 32-bit ARM program, and prints what became of its system call."""

import errno
import os
import signal
import struct
import subprocess

# It could not exit under the filter, so it answers with a signal.
CODE = struct.pack(
    "<6I",
    0xE3A07014,  # mov r7, #20: getpid here, and the allowed epoll_create1 to a 64-bit program
    0xEF000000,  # svc #0
    0xE3700026,  # cmn r0, #ENOSYS
    0x0A000000,  # beq to the last
    0xE1200070,  # bkpt: SIGTRAP
    0xE7F000F0,  # udf: SIGILL
)
ADDRESS, HEADER, SEGMENT = 0x10000, 52, 32
EXECUTABLE, ARM, EABI_5, LOAD, READ_EXECUTE = 2, 40, 5 << 24, 1, 5

entry, size = ADDRESS + HEADER + SEGMENT, HEADER + SEGMENT + len(CODE)
with open("arm32", "wb") as file:
    file.write(struct.pack("<16s2HI", b"\x7fELF\1\1\1", EXECUTABLE, ARM, 1))
    file.write(struct.pack("<4I3H6x", entry, HEADER, 0, EABI_5, HEADER, SEGMENT, 1))
    file.write(struct.pack("<8I", LOAD, 0, ADDRESS, ADDRESS, size, size, READ_EXECUTE, ADDRESS))
    file.write(CODE)
os.chmod("arm32", 0o755)
try:
    ended_by = -subprocess.call("./arm32")
except OSError as error:
    print(errno.errorcode[error.errno])
else:
    # An engine's filter kills the program, where emberd's only refuses the call.
    endings = {signal.SIGTRAP: "answered", signal.SIGILL: "refused", signal.SIGSYS: "refused"}
    print(endings[ended_by])
