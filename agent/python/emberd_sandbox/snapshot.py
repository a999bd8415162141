"""Saves a session's interpreter as an image, and turns a new runner into one that was saved.

A fork of the interpreter does the saving, so the session itself only waits. The program in
`agent/snapshot` moves the memory, and `interpreter_image.rs` is the agent's half.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import gc
import posix

from . import checkpoint, descriptors, lazy, native, randomness
from .descriptors import Refusal
from .messages import ATTACHED, CONTROL, Control, decode, encode, text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import NoReturn

# A cell may replace built-in functions. This module goes on seeing the real ones.
__builtins__ = vars(builtins).copy()  # type: ignore[assignment]

# What a loader tells the interpreter that it becomes.
_LOADED, _RESEED, _CHECKPOINT = 1, 2, 4
# Shared memory has to be read whole, which makes the kernel allocate all of it.
_MOST_SHARED = 16 << 20
_OBSTACLES = {
    b"threads": "other threads are running",
    b"children": "a child process is running",
}


def check(control: Control) -> None:
    """Tells the agent whether anything of the interpreter's could be changing its files."""
    posix.close(control.take_attached() or ATTACHED)
    try:
        checkpoint.check_alone()
    except Exception as error:
        control.send(b"saved", _explain(error))
    else:
        control.send(b"saved", b"")


def save(control: Control, order: list[bytes], loop_sockets: Collection[int]) -> bool:
    """Answers the agent. Each copy that is loaded returns from here too, and says whether it is to
    keep checkpoints."""
    # None of the user's handlers or finalisers may run in the middle of this.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return bool(_fork_a_saver(control, order, loop_sockets) & _CHECKPOINT)
    finally:
        if was_collecting:
            gc.enable()
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def load(order: list[bytes]) -> NoReturn:
    """Carries on in `_save_and_resume`, or tells the agent why not."""
    _, seed, reseeds, wants_copy = order
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        options = _LOADED | _RESEED * bool(reseeds) | _CHECKPOINT * bool(wants_copy)
        native.run_snapshot_program(options, ATTACHED, CONTROL, int(seed))
    except BaseException as error:
        _give_up(CONTROL, error)
    raise AssertionError


def _fork_a_saver(control: Control, order: list[bytes], loop_sockets: Collection[int]) -> int:
    """Returns 0 in the original."""
    image = control.take_attached() or ATTACHED
    opened = [image]
    try:
        _check_what_a_fork_would_lose()
        reader, writer = posix.pipe()
        opened += reader, writer
        saver = native.fork_quietly()
    except Exception as error:
        for descriptor in opened:
            posix.close(descriptor)
        control.send(b"saved", _explain(error))
        return 0
    if not saver:
        posix.close(reader)
        return _save_and_resume(control, order, loop_sockets, image, writer)
    posix.close(image)
    posix.close(writer)
    verdict = decode(posix.read(reader, 4096))
    posix.close(reader)
    control.send(b"saved", verdict[1] if verdict else b"the process that copies it was killed")
    checkpoint.reap_quietly(saver)
    return 0


def _save_and_resume(
    control: Control, order: list[bytes], loop_sockets: Collection[int], image: int, report: int
) -> int:
    """Never returns in the saver, and returns the loader's options in each copy."""
    try:
        _check_mappings()
        if lazy.loaded("pools"):
            lazy.loaded("pools").forget_helpers()
        _, seed, *outputs = order
        folder = _working_directory()
        opened = descriptors.Table({CONTROL, image, report}, loop_sockets, outputs)
        checkpoint.earlier_ids.update((posix.getppid(), posix.getpid()))
        options = native.run_snapshot_program(0, image, report, int(seed))
    except BaseException as error:
        _give_up(report, error)
    try:
        # The loader's, which was a new runner.
        posix.close(ATTACHED)
        opened.reopen()
        posix.chdir(folder)
        _become_a_new_process()
        randomness.renew_secrets()
        if options & _RESEED:
            randomness.reseed_copy()
        control.take_over()
        control.send(b"loaded", b"%d" % posix.getpid())
    except BaseException as error:
        _give_up(CONTROL, error)
    return options


def _give_up(report: int, error: BaseException) -> NoReturn:
    try:
        posix.write(report, encode(b"failed", _explain(error)))
    finally:
        posix._exit(1)


def _explain(error: BaseException) -> bytes:
    if isinstance(error, checkpoint.Unfaithful):
        return _OBSTACLES[error.args[0]].encode()
    return text(str(error) or type(error).__name__, 500)


def _check_what_a_fork_would_lose() -> None:
    checkpoint.check_alone()
    timers = _signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF
    has_posix_timer = posix.access("/proc/self/timers", posix.R_OK) and _read("self/timers")
    if has_posix_timer or any(_signal.getitimer(timer)[0] for timer in timers):
        raise Refusal("an alarm or a timer is set")
    descriptors.check_for_locks()


def _read(name: str) -> bytes:
    with open(f"/proc/{name}", "rb") as file:
        return file.read()


def _check_mappings() -> None:
    """Runs in the saver, while the original waits."""
    original = posix.getppid()
    own_size, its_size = (int(_read(f"{it}/statm").split()[0]) for it in ("self", original))
    # Reading `smaps` takes milliseconds, so only a fork that has come out smaller does it.
    if own_size < its_size and b" dc " in _read(f"{original}/smaps"):
        raise Refusal("some memory is marked MADV_DONTFORK")
    size, seen = 0, set()
    for line in _read("self/maps").splitlines():
        if line.endswith(b" (deleted)"):
            span, access, _, device, inode, path = line.split(None, 5)
            start, end = (int(address, 16) for address in span.split(b"-"))
            if access.endswith(b"s") and not _name_semaphore(path, int(inode), start, end):
                size += end - start
                if (device, inode) in seen or path.startswith(b"/SYSV"):
                    raise Refusal("System V memory, or memory that has two addresses, is mapped")
                seen.add((device, inode))
    if size > _MOST_SHARED:
        raise Refusal("over 16 MiB of shared memory is mapped")


def _name_semaphore(path: bytes, inode: int, start: int, end: int) -> bool:
    """glibc maps a named semaphore under a name that it then deletes. This maps it again under its
    real one, if it has one, by which a copy finds its own."""
    for entry in list(posix.scandir("/dev/shm")) if path.startswith(b"/dev/shm/sem.") else ():
        if entry.inode() == inode:
            native.map_shared(entry.path, start, end - start)
            return True
    return False


def _working_directory() -> str:
    try:
        return posix.getcwd()
    except FileNotFoundError:
        raise Refusal("its working directory has been deleted") from None


def _become_a_new_process() -> None:
    """To the C library and to every other, a copy is then a fork with an id that is new to them.

    OpenSSL, for one, goes by the id: with the original's, every copy would make the same keys.
    """
    while True:
        upcoming = posix.getpid() + 1
        while upcoming in checkpoint.earlier_ids:
            upcoming += 1
            try:
                # It fails, but takes an id at a fraction of a fork's cost.
                posix.posix_spawn("/", ["/"], {})
            except OSError:
                continue
        if native.fork_quietly():
            posix._exit(0)
        if posix.getpid() not in checkpoint.earlier_ids:
            # A runner leads its group.
            posix.setsid()
            return
