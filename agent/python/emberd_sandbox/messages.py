"""Messages to and from the agent: lists of byte strings, as `python_messages.rs` describes."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import builtins
import os
from stat import S_ISSOCK

# A script may replace built-in functions. This module goes on seeing the real ones.
__builtins__ = vars(builtins).copy()  # type: ignore[assignment]

# High enough that the user's first file is descriptor 3, as in any other program.
CONTROL = 200
# Where a socket that comes with an order goes, unless the user has a file there.
ATTACHED = 201
# A socket takes this much in one piece or not at all.
_ALWAYS_WHOLE = 2048
_Socket = _socket.socket


def encode(*fields: bytes) -> bytes:
    body = b"".join([len(field).to_bytes(4, "little") + field for field in fields])
    return len(body).to_bytes(4, "little") + body


def decode(message: bytes | bytearray) -> list[bytes]:
    fields = []
    start = 4
    while start < len(message):
        end = start + 4 + int.from_bytes(message[start : start + 4], "little")
        fields.append(bytes(message[start + 4 : end]))
        start = end
    return fields


def unpack_strings(packed: bytes) -> list[str]:
    """Each is followed by a NUL."""
    return os.fsdecode(packed).split("\0")[:-1]


def unpack_env(packed: bytes) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in unpack_strings(packed))


def text(value: str, most: int) -> bytes:
    """The field for `value`, with its middle cut where it is over `most` characters."""
    if len(value) > most:
        value = value[: most // 2] + "\n[...]\n" + value[-most // 2 :]
    return value.encode("utf-8", "backslashreplace")


class Control:
    """A runner's socket to the agent. It holds its own references to what a user might patch."""

    def __init__(self) -> None:
        self._read, self._write = os.read, os.write
        self._fstat, self._getpid = os.fstat, os.getpid
        self._identity = self._identify()
        self._sending = _thread.RLock()
        self.attached: int | None = None

    def _identify(self) -> tuple[int, int, int] | None:
        try:
            status = self._fstat(CONTROL)
        except OSError:
            return None
        return self._getpid(), status.st_dev, status.st_ino

    def take_over(self) -> None:
        """Lets this fork of the runner speak for it."""
        self._identity = self._identify()

    def drop_unread(self) -> None:
        """Discards an order that a dead runner has left."""
        os.set_blocking(CONTROL, False)
        try:
            while self._read(CONTROL, 1 << 18):
                pass
        except BlockingIOError:
            os.set_blocking(CONTROL, True)

    def receive_first(self) -> tuple[list[bytes], int | None]:
        """Says that the runner is ready. Returns its first order, and any file for its stdin."""
        self.send(b"ready")
        start, stdin = self._receive_start()
        return self._receive_rest(start), stdin

    def receive(self) -> list[bytes]:
        """The next message. The agent sends none before the last is answered."""
        return self._receive_rest(self._receive_start()[0])

    def _receive_start(self) -> tuple[bytes, int | None]:
        """A message's first bytes, with which its descriptors come."""
        socket = _Socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, CONTROL)
        try:
            socket.setblocking(True)
            start, rights, _, _ = socket.recvmsg(400, _socket.CMSG_SPACE(8))
        finally:
            socket.detach()
        stdin = None
        for descriptor in memoryview(rights[0][2]).cast("i") if rights else ():
            if S_ISSOCK(self._fstat(descriptor).st_mode):
                self.attached = self._move_aside(descriptor)
            else:
                stdin = descriptor
        return start, stdin

    def _move_aside(self, descriptor: int) -> int:
        try:
            self._fstat(ATTACHED)
        except OSError:
            os.dup2(descriptor, ATTACHED)
            os.close(descriptor)
            return ATTACHED
        return descriptor

    def take_attached(self) -> int | None:
        """The last order's socket, which the caller has to close."""
        attached, self.attached = self.attached, None
        return attached

    def _receive_rest(self, start: bytes) -> list[bytes]:
        message = bytearray(start)
        while len(message) < 4 or len(message) < 4 + int.from_bytes(message[:4], "little"):
            chunk = self._read(CONTROL, 400 if len(message) < 4 else 1 << 18)
            if not chunk:
                os._exit(1)
            message += chunk
        return decode(message)

    def send(self, *fields: bytes) -> bool:
        """Sends a message, unless this is a fork of the runner or the user closed the socket."""
        if self._identify() != self._identity:
            return False
        message = encode(*fields)
        with self._sending:
            if len(message) < _ALWAYS_WHOLE:
                self._write(CONTROL, message)
            else:
                self._send_uninterrupted(message)
        return True

    def _send_uninterrupted(self, message: bytes) -> None:
        """A signal's handler could otherwise raise with half of the message sent."""
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            while message:
                message = message[self._write(CONTROL, message) :]
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
