"""The blocking client's connections."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Any

from . import _http as http
from ._calls import Call
from ._connection import CONNECT_SECONDS, MAX_IDLE_CONNECTIONS, BaseConnection, tls
from ._endpoint import Address


class Connection(BaseConnection):
    """Making one raises `OSError` where nothing answers."""

    def __init__(self, address: Address) -> None:
        self._origin = http.Origin(address)
        connected = _dial_path(address.socket) if address.socket else _dial_host(self._origin)
        super().__init__(address, connected)

    def send(self, call: Call[Any]) -> None:
        self.answer = http.Answer()
        content: Any = call.content
        if self._write(self._origin.begin(call)) and call.has_chunks():
            for data in content:
                if data and not self._write(http.chunk(data)):
                    return
            self._write(http.LAST_CHUNK)

    def read(self) -> bytes:
        """The next piece of the answer's body, or b"" at its end. Its status is then known."""
        while not self.answer.is_whole:
            try:
                data = self._socket.recv(http.READ_BYTES)
            except OSError as error:
                raise http.BrokenAnswerError(str(error)) from error
            if piece := self.answer.feed(data):
                return piece
        return b""

    def hang_up(self) -> None:
        """Cancels the request, even one that another thread waits for."""
        if self.is_ours():
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        # Closing alone would cancel nothing while a forked process has a copy.
        self.hang_up()
        self._socket.close()

    def __del__(self) -> None:
        # Nobody closes the client of `emberd.run`. One that failed to connect has no socket.
        if hasattr(self, "_socket"):
            self._socket.close()

    def _write(self, data: bytes) -> bool:
        try:
            self._socket.sendall(data)
        except OSError:
            # A server that refuses a request hangs up early. Its answer says why.
            return False
        return True


class Pool:
    """A client's connections. Threads may share it: each step is one operation on a list or set.

    It has no queue, which would make `interrupt` wait for the cells that it is to end.
    """

    def __init__(self) -> None:
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self.is_closed = False

    def take(self, address: Address) -> Connection:
        connection = self._take_idle(address) or Connection(address)
        self._busy.add(connection)
        return connection

    def give_back(self, connection: Connection) -> None:
        self._busy.discard(connection)
        is_wanted = not self.is_closed and len(self._idle) < MAX_IDLE_CONNECTIONS
        if is_wanted and connection.set_idle():
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        self.is_closed = True
        for connection in self._busy.copy():
            connection.hang_up()
        self._take_idle(None)

    def _take_idle(self, address: Address | None) -> Connection | None:
        """Closes those that it passes over."""
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if connection.is_usable(address):
                return connection
            connection.close()


def _dial_path(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        # With a timeout, a full backlog is an error and not a wait.
        connection.settimeout(None)
        connection.connect(path)
    except BaseException:
        connection.close()
        raise
    return connection


def _dial_host(origin: http.Origin) -> socket.socket:
    connection = socket.create_connection((origin.host, origin.port), CONNECT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if origin.has_tls:
        connection = tls().wrap_socket(connection, server_hostname=origin.host)
    connection.settimeout(None)
    return connection
