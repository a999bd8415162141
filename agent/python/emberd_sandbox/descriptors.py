"""Notes what an interpreter has open, and opens the same in a copy of it in another sandbox."""

from __future__ import annotations

import _socket
import builtins
import posix
from stat import S_ISDIR, S_ISREG

from . import checkpoint, native
from .messages import ATTACHED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

# A cell may replace built-in functions. This module goes on seeing the real ones.
__builtins__ = vars(builtins).copy()  # type: ignore[assignment]

_ACCESS = {
    posix.O_RDONLY: posix.R_OK,
    posix.O_WRONLY: posix.W_OK,
    posix.O_RDWR: posix.R_OK | posix.W_OK,
}


class Refusal(Exception):
    """A copy would not be a true one. The user gets the message."""


def _details(number: int) -> bytes:
    with open(f"/proc/self/fdinfo/{number}", "rb") as details:
        return details.read()


def _path(number: int) -> str:
    return posix.readlink(f"/proc/self/fd/{number}")


def check_for_locks() -> None:
    """Only the process that holds a lock is shown it."""
    for number in checkpoint.open_descriptors():
        if b"\nlock:" in _details(number):
            raise Refusal(f"it holds a lock on {_path(number)}")


class _Descriptor:
    def __init__(self, number: int) -> None:
        self.number, self.path = number, _path(number)
        _, position, _, flags, *_ = _details(number).split()
        self.position, self.flags = int(position), int(flags, 8)
        self.access = self.flags & posix.O_ACCMODE

    def check_file(self) -> None:
        status = posix.fstat(self.number)
        is_file = S_ISREG(status.st_mode) or S_ISDIR(status.st_mode)
        if self.path.startswith("socket:"):
            raise Refusal("a socket is open")
        if self.path.startswith("/proc/") or not (is_file or self.path in checkpoint.DEVICES):
            raise Refusal(f"{self.path} is open, and is no ordinary file")
        if not checkpoint.is_in_place(self.path, status):
            raise Refusal(f"a deleted or replaced file is open: {self.path}")
        is_for_update = S_ISREG(status.st_mode) and self.access == posix.O_RDWR
        if is_for_update and self._is_sqlite_database(status.st_size):
            # SQLite refuses to write once its file has another inode, as a copy's has.
            raise Refusal(f"the SQLite database {self.path} is open for writing")
        if S_ISDIR(status.st_mode) and self.position:
            raise Refusal(f"a listing of {self.path} is under way")
        if not posix.access(self.path, _ACCESS[self.access]):
            raise Refusal(f"{self.path} is open, and its mode forbids opening it again")

    def _is_sqlite_database(self, size: int) -> bool:
        """One that nothing has been written to is known only by how SQLite opens it."""
        if size:
            return posix.pread(self.number, 16, 0) == b"SQLite format 3\0"
        return bool(self.flags & posix.O_NOFOLLOW)

    def shares_position_with(self, other: _Descriptor) -> bool:
        """Whether one is a `dup` of the other. Then they share their flags too."""
        if self.path != other.path or self.flags & posix.O_PATH or other.flags & posix.O_PATH:
            return False
        mine, theirs = posix.get_blocking(self.number), posix.get_blocking(other.number)
        posix.set_blocking(self.number, not mine)
        try:
            return posix.get_blocking(other.number) != theirs
        finally:
            posix.set_blocking(self.number, mine)

    def become(self, opened: int) -> None:
        posix.dup2(opened, self.number, not self.flags & posix.O_CLOEXEC)
        if not self.flags & posix.O_PATH:
            posix.set_blocking(self.number, not self.flags & posix.O_NONBLOCK)


class Table:
    def __init__(
        self, ours: Collection[int], loop_sockets: Collection[int], outputs: list[bytes]
    ) -> None:
        """`outputs` are the inodes of the sandbox's stdout and stderr."""
        numbers = sorted(checkpoint.open_descriptors().difference(ours))
        # A new pipe may take the two numbers after the last.
        self._first_unused = max([*numbers, ATTACHED]) + 3
        self._loop: list[_Descriptor] = []
        # Each list is of the descriptors of one thing.
        self._files: list[list[_Descriptor]] = []
        pipes: dict[str, list[_Descriptor]] = {}
        for descriptor in map(_Descriptor, numbers):
            if descriptor.number in loop_sockets and descriptor.path.startswith("socket:"):
                self._loop.append(descriptor)
            elif descriptor.path.startswith("pipe:"):
                pipes.setdefault(descriptor.path, []).append(descriptor)
            else:
                self._add_file(descriptor)
        self._outputs = [pipes.pop(f"pipe:[{int(inode)}]", []) for inode in outputs]
        self._pipes = list(pipes.values())
        for ends in self._pipes:
            kinds = {end.access for end in ends}
            if kinds != {posix.O_RDONLY, posix.O_WRONLY} and native.has_other_end(ends[0].number):
                raise Refusal("a pipe to another process is open")
            if native.unread_in_pipe(ends[0].number):
                raise Refusal("a pipe holds data that has not been read")

    def _add_file(self, descriptor: _Descriptor) -> None:
        descriptor.check_file()
        for same in self._files:
            if descriptor.shares_position_with(same[0]):
                return same.append(descriptor)
        return self._files.append([descriptor])

    def reopen(self) -> None:
        """In a new runner, which has only its standard streams and its socket to the agent."""
        posix.close(0)
        self._install([1, 2], self._outputs)
        for same in self._files:
            first = same[0]
            opened = posix.open(first.path, first.flags)
            if first.position:
                posix.lseek(opened, first.position, 0)
            self._install([opened], [same])
        for ends in self._pipes:
            readers = [end for end in ends if end.access == posix.O_RDONLY]
            self._install(posix.pipe(), [readers, [end for end in ends if end not in readers]])
        if self._loop:
            pair = [end.detach() for end in _socket.socketpair()]
            self._install(pair, [self._loop[:1], self._loop[1:]])

    def _install(self, opened: Collection[int], places: list[list[_Descriptor]]) -> None:
        """Moves each of `opened` to its places. One's number may be the place of another."""
        parked = [posix.dup2(it, self._first_unused + index) for index, it in enumerate(opened)]
        for number in opened:
            posix.close(number)
        for number, descriptors in zip(parked, places):
            for descriptor in descriptors:
                descriptor.become(number)
            posix.close(number)
