"""What libraries' pools of workers leave behind, and how a checkpoint can do without it.

A fork has none of the original's other threads or children, and would share its pipes and
semaphores. A rollback ends every other process, so private copies of those two are faithful.
"""

from __future__ import annotations

import _thread
import ctypes
import fcntl
import os
import sys
import time
from typing import Any

from . import lazy, native

# Threads that only tidy up: the allocator's, and the one that deletes polars' old spill files.
_HOUSEKEEPERS = ("jemalloc_bg_thd", "polars-ooc-clea")
# Modules with a helper process that they start on demand: the object, its pid and its descriptor.
_HELPERS = (
    ("multiprocessing.resource_tracker", "_resource_tracker", "_pid", "_fd"),
    ("joblib.externals.loky.backend.resource_tracker", "_resource_tracker", "_pid", "_fd"),
    ("multiprocessing.forkserver", "_forkserver", "_forkserver_pid", "_forkserver_alive_fd"),
)
_OMP_PAUSE_SOFT = 1
_SEMAPHORE_SIZE = 32
_MOST_STACK = 64 << 10
# How long threads that have been told to end are given.
_PATIENCE = 0.02

_modules: dict[str, Any] = sys.modules


def release_idle_workers() -> None:
    """Ends the workers that libraries keep only to save starting them again."""
    loky = _modules.get("joblib.externals.loky.reusable_executor")
    executor = getattr(loky, "_executor", None)
    if loky and executor is not None and not executor._pending_work_items:
        getattr(executor, "terminate", executor.shutdown)()
        loky._executor = None
    if lazy.loaded("loop"):
        lazy.loaded("loop").release_threads()
    if len(_threads()) > _thread._count():
        for path in {path for _, _, path in _mappings() if "/libgomp" in path}:
            getattr(ctypes.CDLL(path), "omp_pause_resource_all", int)(_OMP_PAUSE_SOFT)
    deadline = time.monotonic() + _PATIENCE
    while _is_winding_down() and time.monotonic() < deadline:
        time.sleep(0.001)
    if "multiprocessing.process" in _modules:
        # This reaps those that have ended.
        _modules["multiprocessing.process"].active_children()


def _is_winding_down() -> bool:
    threads = _modules["threading"].enumerate() if "threading" in _modules else ()
    ours = ("asyncio_", "QueueFeederThread")
    return any(it.name.startswith(ours) or "(_handle_" in it.name for it in threads)


def can_do_without_threads() -> bool:
    """Whether each other thread is idle, and of a library that carries on after a fork."""
    if _thread._count():
        return False
    for pause in (0, 0.002):
        # A thread that has been joined is listed for a moment longer.
        time.sleep(pause)
        if all(map(_is_dispensable, _threads())):
            return True
    return False


def _threads() -> list[str]:
    return [name for name in os.listdir("/proc/self/task") if name != str(os.getpid())]


def _is_dispensable(thread: str) -> bool:
    try:
        name = _read(f"/proc/self/task/{thread}/comm").strip()
        return name in _HOUSEKEEPERS or _waits_in_arrow(thread)
    except OSError:
        return not os.path.exists(f"/proc/self/task/{thread}")


def _waits_in_arrow(thread: str) -> bool:
    """Arrow makes new pools after a fork. Its threads have no names, so they are known by a return
    address on their stacks."""
    call = _read(f"/proc/self/task/{thread}/syscall").split()
    if "pyarrow.lib" not in _modules or len(call) < 3:
        return False
    pointer, mappings = int(call[-2], 16), _mappings()
    top = next((end for start, end, _ in mappings if start <= pointer < end), pointer)
    stack = memoryview(ctypes.string_at(pointer, min(top - pointer, _MOST_STACK) & ~7)).cast("Q")
    arrow = [range(start, end) for start, end, path in mappings if "/libarrow.so" in path]
    return any(word in addresses for word in set(stack) for addresses in arrow)


def _mappings() -> list[tuple[int, int, str]]:
    lines = [line.split(None, 5) for line in _read("/proc/self/maps").splitlines()]
    spans = [(*line[0].split("-"), "".join(line[5:])) for line in lines]
    return [(int(start, 16), int(end, 16), path) for start, end, path in spans]


def _read(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()


def _helpers() -> list[tuple[Any, str, str]]:
    found = [(getattr(_modules.get(it), name, None), pid, fd) for it, name, pid, fd in _HELPERS]
    return [(helper, pid, fd) for helper, pid, fd in found if getattr(helper, pid, None)]


def can_do_without_children() -> bool:
    helpers = {str(getattr(helper, pid)) for helper, pid, _ in _helpers()}
    for pid in set(filter(str.isdigit, os.listdir("/proc"))) - helpers:
        try:
            if int(_read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1]) == os.getpid():
                return False
        except OSError:
            continue
    return True


def _writes(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def can_copy_pipe(ends: list[int]) -> bool:
    """What it holds has to be read and put back, which takes both ends. Nobody reads the copy of
    one that is only written to."""
    kinds = set(map(_writes, ends))
    return True in kinds or not native.unread_in_pipe(ends[0])


def detach(pipes: list[list[int]], semaphores: list[int]) -> dict[int, bytes]:
    """In the fork, while the original waits: makes its pipes private, and saves its semaphores."""
    for ends in pipes:
        reader, writer = os.pipe()
        by_kind = {_writes(end): end for end in ends}
        unread = native.unread_in_pipe(ends[0]) if len(by_kind) == 2 else 0
        if unread:
            size = fcntl.fcntl(ends[0], getattr(fcntl, "F_GETPIPE_SZ", 1032))
            fcntl.fcntl(writer, getattr(fcntl, "F_SETPIPE_SZ", 1031), size)
            held = os.read(by_kind[False], unread)
            os.write(by_kind[True], held)
            os.write(writer, held)
        for end in ends:
            is_blocking = os.get_blocking(end)
            os.dup2(writer if _writes(end) else reader, end, os.get_inheritable(end))
            os.set_blocking(end, is_blocking)
        os.close(reader)
        os.close(writer)
    return {address: ctypes.string_at(address, _SEMAPHORE_SIZE) for address in semaphores}


def revive(semaphores: dict[int, bytes]) -> None:
    """In a copy that takes over: the lost cell may have held a lock, and the helpers are gone."""
    for address, state in semaphores.items():
        ctypes.memmove(address, state, len(state))
    forget_helpers()


def forget_helpers() -> None:
    """Their libraries start new ones when they need them."""
    for helper, pid, descriptor in _helpers():
        os.close(getattr(helper, descriptor))
        vars(helper).update({pid: None, descriptor: None})
