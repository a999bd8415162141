"""Keeps a dormant fork of a session's interpreter, to take over if the next cell kills this one.

`checkpoint.rs` is the other half.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import posix
from stat import S_ISDIR, S_ISREG
from time import sleep

from . import lazy, native
from .messages import Control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

# A cell may replace built-in functions. This module goes on seeing the real ones.
__builtins__ = vars(builtins).copy()  # type: ignore[assignment]

_WAKE = _signal.SIGPWR
# Lets the answer get away first, and a thread that has just been joined finish.
_REPRIEVE = 0.002
_SCRATCH = (b" /sandbox/", b" /tmp/", b" /dev/shm/", b" /var/tmp/")
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")

# As of the last full look: descriptors, threads and whether there are children; and the verdict.
_counts = (5, 1, False)
_obstacle = b""
# The process ids that this memory has had, in any sandbox.
earlier_ids: set[int] = set()


class Unfaithful(Exception):
    """A fork would not be a true copy. The argument is a word that the agent knows."""


class _OpenFile:
    """The copy holds no file open: that would keep its locks and space, and share its position."""

    def __init__(self, descriptor: int, path: str) -> None:
        self.descriptor = descriptor
        self._path = path
        self._status = status = posix.fstat(descriptor)
        is_file = S_ISREG(status.st_mode) or S_ISDIR(status.st_mode) or self._path in DEVICES
        if not (is_file and is_in_place(path, status)):
            raise Unfaithful(b"descriptors")
        with open(f"/proc/self/fdinfo/{descriptor}", "rb") as details:
            _, position, _, flags, *_ = details.read().split()
        self._position, self._flags = int(position), int(flags, 8)

    def let_go(self) -> None:
        """Keeps the number taken, by a descriptor of which every use fails."""
        self._install(posix.open("/dev/null", posix.O_PATH))

    def reopen(self) -> None:
        """Does nothing where the lost cell removed the file."""
        try:
            if is_in_place(self._path, self._status):
                self._install(posix.open(self._path, self._flags))
                posix.lseek(self.descriptor, self._position, 0)
        except OSError:
            return

    def _install(self, opened: int) -> None:
        if opened != self.descriptor:
            posix.dup2(opened, self.descriptor)
            posix.close(opened)
        posix.set_inheritable(self.descriptor, not self._flags & posix.O_CLOEXEC)


def is_in_place(path: str, status: posix.stat_result) -> bool:
    try:
        found = posix.stat(path)
    except OSError:
        return False
    return (found.st_dev, found.st_ino) == (status.st_dev, status.st_ino)


def open_descriptors() -> set[int]:
    names = posix.listdir("/proc/self/fd")
    # The listing includes its own descriptor, which is closed by now.
    return {int(name) for name in names if posix.access(f"/proc/self/fd/{name}", posix.F_OK)}


def warn(control: Control, ours: Collection[int]) -> None:
    """Tells the agent, before a cell's answer, if no copy can be taken after it.

    A full look takes a millisecond, so the last verdict stands while the counts below do.
    """
    global _counts, _obstacle
    try:
        counts = len(posix.listdir("/proc/self/fd")), _count_threads(), _has_children()
        if counts != _counts or _obstacle:
            _counts, _obstacle = counts, b""
            _clear_the_way()
            _survey(ours)
    except Unfaithful as why:
        _obstacle = why.args[0]
    except Exception:
        return
    if _obstacle:
        control.send(b"obstacle", _obstacle)


def take(control: Control, ours: Collection[int]) -> None:
    """Tells the agent of a new copy, or why there is none. If the copy is woken, it returns too.

    `ours` are emberd's own descriptors, which the copy keeps.
    """
    global _obstacle
    # None of the user's handlers may run in the middle of this, or hear of its processes.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        sleep(_REPRIEVE)
        # What holds now also holds for a copy when it wakes.
        semaphores = _clear_the_way()
        _survey(ours)
        while _copy(control, ours, semaphores):
            control.send(b"ready")
    except Unfaithful as why:
        _obstacle = why.args[0]
        control.send(b"checkpoint", _obstacle)
    except Exception:
        control.send(b"checkpoint", b"resources")
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _copy(control: Control, ours: Collection[int], semaphores: list[int]) -> bool:
    """Returns false in the original, and true in a copy that has been woken."""
    earlier_ids.add(posix.getpid())
    go_between = native.fork_quietly()
    if go_between:
        reap_quietly(go_between)
        return False
    try:
        # Only now, since a library's fork handler may have opened others.
        files, pipes = _survey(ours)
        pools = lazy.loaded("pools")
        saved = pools and pools.detach(pipes, semaphores)
        _become_an_orphan(control, files)
        _lie_dormant(control, files)
        if pools:
            pools.revive(saved)
    except BaseException:
        if posix.getsid(0) != posix.getpid():
            control.take_over()
            control.send(b"checkpoint", b"resources")
        posix._exit(1)
    return True


def reap_quietly(child: int) -> None:
    """Waits for it, and takes the blocked signal that tells of its end."""
    try:
        posix.waitpid(child, 0)
    except ChildProcessError:
        # The user ignores SIGCHLD, so the kernel has reaped it.
        return
    _signal.sigtimedwait([_signal.SIGCHLD], 0)


def _count_threads() -> int:
    return len(posix.listdir("/proc/self/task"))


def _has_children() -> bool:
    try:
        posix.waitid(posix.P_ALL, 0, posix.WEXITED | posix.WNOHANG | posix.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def check_alone() -> None:
    """Raises if there are threads or children that a fork could not do without."""
    if _count_threads() > 1 or _has_children():
        pools = lazy.load("pools")
        pools.release_idle_workers()
        if not pools.can_do_without_threads():
            raise Unfaithful(b"threads")
        if not pools.can_do_without_children():
            raise Unfaithful(b"children")


def _clear_the_way() -> list[int]:
    """Raises unless a fork would lack nothing. Returns the addresses of the semaphores to save."""
    check_alone()
    with open("/proc/self/maps", "rb") as maps:
        shared = list(filter(_ties_to_the_original, maps.read().splitlines()))
    if not all(b" /dev/shm/sem." in mapping for mapping in shared):
        raise Unfaithful(b"mappings")
    if shared:
        lazy.load("pools")
    return [int(mapping.partition(b"-")[0], 16) for mapping in shared]


def _survey(ours: Collection[int]) -> tuple[list[_OpenFile], list[list[int]]]:
    """The user's open files, and the descriptors of each pipe. Raises if anything else is open."""
    files = []
    pipes: dict[str, list[int]] = {}
    for number in open_descriptors():
        if number not in ours:
            path = posix.readlink(f"/proc/self/fd/{number}")
            if path.startswith("pipe:"):
                pipes.setdefault(path, []).append(number)
            else:
                files.append(_OpenFile(number, path))
    for number in (1, 2) if pipes else ():
        # The copy shares the sandbox's output, under whatever number.
        if posix.access(f"/proc/self/fd/{number}", posix.F_OK):
            pipes.pop(posix.readlink(f"/proc/self/fd/{number}"), None)
    if pipes and not all(map(lazy.load("pools").can_copy_pipe, pipes.values())):
        raise Unfaithful(b"descriptors")
    return files, list(pipes.values())


def _ties_to_the_original(mapping: bytes) -> bool:
    """Whether a line of `maps` is shared memory or a file that a cell could change."""
    _, access, rest = mapping.split(b" ", 2)
    return access[3:] == b"s" and (b"w" in access or any(folder in rest for folder in _SCRATCH))


def _become_an_orphan(control: Control, files: list[_OpenFile]) -> None:
    """The init adopts the copy, so that the user's `os.wait` never sees it."""
    for file in files:
        file.let_go()
    # Out of reach of the signals that go to the original's group.
    posix.setsid()
    copy = native.fork_quietly()
    if copy:
        control.take_over()
        control.send(b"checkpoint", b"%d" % copy)
        posix._exit(0)


def _lie_dormant(control: Control, files: list[_OpenFile]) -> None:
    # A runner leads its group.
    posix.setsid()
    _signal.sigwait([_WAKE])
    while _signal.sigtimedwait(_signal.valid_signals(), 0):
        pass
    for file in files:
        file.reopen()
    control.take_over()
    control.drop_unread()
