"""A session's other interpreters. Its own starts them, and passes each its cells.

While one has the turn it speaks on the control socket, but only the session's own interpreter says
that a cell has ended. So the agent hears that exactly once, whenever the other dies.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
from typing import Callable, NoReturn

from .messages import CONTROL, Control, decode, encode
from .packages import ENVIRONMENT

# A context's socket to the session's own interpreter.
_PARENT = 202
_BOOT = os.path.join(os.path.dirname(os.path.dirname(__file__)), "boot.py")
# How often to check on a context, since a child of its own can keep its socket open.
_CHECK_INTERVAL = 0.1


class _Context:
    def __init__(self, env: dict[bytes, bytes]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)
        self._is_reaped = False
        os.set_inheritable(CONTROL, True)
        try:
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, _BOOT, "context"],
                {**env, b"PYTHONUSERBASE": ENVIRONMENT.encode()},
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), _PARENT)],
            )
        finally:
            os.set_inheritable(CONTROL, False)
            theirs.close()

    def ask(self, order: list[bytes]) -> list[bytes] | None:
        """The cell's answer, or `None` if the context has died."""
        try:
            self._socket.sendall(encode(*order), socket.MSG_NOSIGNAL)
            answered = select.poll()
            answered.register(self._socket, select.POLLIN)
            while not answered.poll(1000 * _CHECK_INTERVAL):
                if self.has_ended():
                    return None
            return _receive(self._socket)
        except OSError:
            return None

    def has_ended(self, options: int = os.WNOHANG) -> bool:
        try:
            self._is_reaped = self._is_reaped or os.waitpid(self._pid, options)[0] != 0
        except ChildProcessError:
            # One of the user's cells has reaped it.
            self._is_reaped = True
        return self._is_reaped

    def end(self) -> None:
        if not self.has_ended():
            os.kill(self._pid, signal.SIGKILL)
        self.has_ended(0)
        self._socket.close()


_contexts: dict[bytes, _Context] = {}


def run(control: Control, name: bytes, order: list[bytes], env: dict[bytes, bytes]) -> list[bytes]:
    """Runs a cell in the context of this name, which is started if need be."""
    if order[0].strip() == b"%restart":
        if name in _contexts:
            _contexts.pop(name).end()
        return [b"0"]
    try:
        if name not in _contexts:
            _contexts[name] = _Context(env)
    except OSError as error:
        return _fail(control, f"cannot start the context's interpreter: {error.strerror}")
    answer = _contexts[name].ask(order)
    if answer is not None:
        return answer
    _contexts.pop(name).end()
    return _fail(control, "the context's interpreter has ended, and its variables are gone")


def _fail(control: Control, why: str) -> list[bytes]:
    control.send(b"exception", b"InterpreterEnded", why.encode(), b"0", b"")
    return [b"1"]


def serve(run_cell: Callable[..., list[bytes]]) -> NoReturn:
    """The main loop of a context."""
    os.set_inheritable(_PARENT, False)
    parent, own_id = socket.socket(fileno=_PARENT), os.getpid()
    parent.setblocking(True)
    while order := _receive(parent):
        answer = run_cell(*order)
        if os.getpid() != own_id:
            # A child that the cell forked.
            os._exit(int(answer[0]))
        parent.sendall(encode(*answer))
    os._exit(0)


def _receive(peer: socket.socket) -> list[bytes] | None:
    with peer.makefile("rb") as stream:
        head = stream.read(4)
        size = int.from_bytes(head, "little")
        body = stream.read(size)
    return decode(head + body) if size and len(body) == size else None
