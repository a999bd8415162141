"""The C functions that Python's standard library does not wrap."""

from __future__ import annotations

import ctypes
import os
import sys

_FIONREAD, _SIOCOUTQ = 0x541B, 0x5411
# Room for the template's arguments and environment, which count toward the stack's limit.
_ABOVE_THE_STACK = 256 << 10
_POLLERR_OR_POLLHUP = 0x18
_SNAPSHOT_PROGRAM = os.path.dirname(__file__) + "/snapshot.bin"
# The addresses that it is linked for, as in `agent/snapshot/window.rs`.
_WINDOW, _WINDOW_SIZE = 0x2000_0000_0000, 1 << 30
_READ_WRITE, _READ_EXECUTE = 3, 5
_SHARED, _PRIVATE, _FIXED = 1, 2, 0x10
_ANONYMOUS, _NO_RESERVE, _FIXED_NO_REPLACE = 0x20, 0x4000, 0x10_0000

# Symbols are looked up here, once, and not in each fork.
_libc = ctypes.PyDLL(None, use_errno=True)
_fflush, _py_exit = _libc.fflush, _libc.Py_Exit
_fork, _allocate, _ioctl = _libc.fork, _libc.PyObject_Malloc, _libc.ioctl
_poll, _mmap, _munmap = _libc.poll, _libc.mmap, _libc.munmap
_allocate.restype = _mmap.restype = ctypes.c_size_t
_Word = ctypes.c_size_t
_SnapshotArguments = _Word * 6
_snapshot_program = ctypes.PYFUNCTYPE(_Word, ctypes.c_void_p)(_WINDOW)


def fork_quietly() -> int:
    """Forks a process that has one thread, without Python's hooks: one reseeds `random`."""
    pid: int = _fork()
    if pid < 0:
        raise RuntimeError(f"cannot fork: {os.strerror(ctypes.get_errno())}")
    return pid


def fill_heap_holes() -> None:
    """Uses up the gaps between Python's small objects, for good.

    A fork would put its first objects there, and copy a page for each. Now they lie side by side.
    """
    for size in range(16, 513, 16):
        last = adjacent = 0
        # Another allocator may never hand out neighbours.
        for _ in range((1 << 19) // size):
            address = _allocate(size)
            last, adjacent = address, adjacent + 1 if address == last + size else 0
            if adjacent == min(24, 2048 // size):
                break


def enlarge_stack(size: int) -> bool:
    """Tells Python that the stack may now grow to `size`. Returns false where it cannot be told."""
    if sys.version_info < (3, 14):
        # These never ask how large the stack is.
        return True
    try:
        set_bounds = _libc.PyUnstable_ThreadState_SetStackProtection
        top = ctypes.c_size_t.in_dll(_libc, "__libc_stack_end").value
    except (AttributeError, ValueError):
        return False
    _libc.PyThreadState_Get.restype = ctypes.c_void_p
    size -= _ABOVE_THE_STACK
    set_bounds(*map(ctypes.c_void_p, (_libc.PyThreadState_Get(), top - size, size)))
    return True


def unread_in_pipe(descriptor: int) -> int:
    return _count(descriptor, _FIONREAD)


def unread_by_peer(socket: int) -> int:
    return _count(socket, _SIOCOUTQ)


def _count(descriptor: int, request: int) -> int:
    """Zero where the descriptor is of another kind, or closed."""
    count = ctypes.c_int(0)
    _ioctl(descriptor, request, ctypes.byref(count))
    return max(count.value, 0)


def has_other_end(pipe: int) -> bool:
    """Whether anyone has the pipe open in the other direction."""
    # A `struct pollfd` that asks for no events. Those that it gets are in its last 16 bits.
    request = ctypes.c_uint64(pipe)
    _poll(ctypes.byref(request), 1, 0)
    return not request.value >> 48 & _POLLERR_OR_POLLHUP


def run_snapshot_program(resume_with: int, socket: int, report: int, seed: int) -> int:
    """Calls `agent/snapshot`, whose `Arguments` these are. It returns only in a process that has
    loaded what this one saves."""
    if not (os.access(_SNAPSHOT_PROGRAM, os.R_OK) and hasattr(_libc, "gnu_get_libc_version")):
        raise RuntimeError("that takes x86-64, and a Python that is built for glibc")
    rseq = [0, 0]
    # From glibc 2.35.
    if hasattr(_libc, "__rseq_size"):
        offset, size = (
            _Word.in_dll(_libc, "__rseq_offset"),
            ctypes.c_uint.in_dll(_libc, "__rseq_size"),
        )
        rseq = [offset.value, size.value]
    flags = _PRIVATE | _ANONYMOUS | _NO_RESERVE | _FIXED_NO_REPLACE
    _map(_WINDOW, _WINDOW_SIZE, _READ_WRITE, flags, -1)
    program = os.open(_SNAPSHOT_PROGRAM, os.O_RDONLY)
    _map(_WINDOW, os.fstat(program).st_size, _READ_EXECUTE, _PRIVATE | _FIXED, program)
    os.close(program)
    result: int = _snapshot_program(_SnapshotArguments(resume_with, socket, report, seed, *rseq))
    _munmap(_Word(_WINDOW), _Word(_WINDOW_SIZE))
    return result


def map_shared(path: str, address: int, size: int) -> None:
    """Maps a file in the place of whatever is at `address`."""
    file = os.open(path, os.O_RDWR)
    _map(address, size, _READ_WRITE, _SHARED | _FIXED, file)
    os.close(file)


def _map(address: int, size: int, protection: int, flags: int, file: int) -> None:
    if _mmap(_Word(address), _Word(size), protection, flags, file, _Word(0)) != address:
        raise RuntimeError(f"cannot map memory: {os.strerror(ctypes.get_errno())}")


def flush_c_streams() -> None:
    _fflush(None)


def finalize_and_exit(code: int) -> None:
    """Ends the interpreter the slow way, as `sys.exit` at the top of a script does."""
    _py_exit(code)
