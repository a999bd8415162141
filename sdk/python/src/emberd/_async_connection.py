"""The async client's connections. Through anyio, they work on asyncio and on trio."""

from __future__ import annotations

from typing import Any

import anyio
from anyio.abc import ByteStream, SocketAttribute

from . import _http as http
from ._calls import Call
from ._connection import CONNECT_SECONDS, MAX_IDLE_CONNECTIONS, BaseConnection, tls
from ._endpoint import Address

_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class AsyncConnection(BaseConnection):
    """`Connection`, with methods to await."""

    def __init__(self, address: Address, origin: http.Origin, stream: ByteStream) -> None:
        super().__init__(address, stream.extra(SocketAttribute.raw_socket))
        self._origin, self._stream = origin, stream

    @classmethod
    async def open(cls, address: Address) -> AsyncConnection:
        """Raises `OSError` where nothing answers."""
        origin = http.Origin(address)
        with anyio.move_on_after(CONNECT_SECONDS):
            if address.socket:
                return cls(address, origin, await anyio.connect_unix(address.socket))
            return cls(address, origin, await _dial_host(origin))
        raise TimeoutError("timed out")

    async def send(self, call: Call[Any]) -> None:
        self.answer = http.Answer()
        content: Any = call.content
        if await self._write(self._origin.begin(call)) and call.has_chunks():
            async for data in content:
                if data and not await self._write(http.chunk(data)):
                    return
            await self._write(http.LAST_CHUNK)

    async def read(self) -> bytes:
        while not self.answer.is_whole:
            try:
                data = await self._stream.receive(http.READ_BYTES)
            except anyio.EndOfStream:
                data = b""
            except _BROKEN as error:
                raise http.BrokenAnswerError(_reason(error)) from error
            if piece := self.answer.feed(data):
                return piece
        return b""

    async def aclose(self) -> None:
        """Cancels the request, even one that another task waits for. Works in a cancelled task."""
        if self.is_ours():
            with anyio.CancelScope(shield=True):
                await self._stream.aclose()

    async def _write(self, data: bytes) -> bool:
        try:
            await self._stream.send(data)
        except _BROKEN:
            # A server that refuses a request hangs up early. Its answer says why.
            return False
        return True


class AsyncPool:
    """`Pool`, for tasks."""

    def __init__(self) -> None:
        self._idle: list[AsyncConnection] = []
        self._busy: set[AsyncConnection] = set()
        self.is_closed = False

    async def take(self, address: Address) -> AsyncConnection:
        connection = await self._take_idle(address) or await AsyncConnection.open(address)
        self._busy.add(connection)
        return connection

    async def give_back(self, connection: AsyncConnection) -> None:
        self._busy.discard(connection)
        is_wanted = not self.is_closed and len(self._idle) < MAX_IDLE_CONNECTIONS
        if is_wanted and connection.set_idle():
            self._idle.append(connection)
        else:
            await connection.aclose()

    async def aclose(self) -> None:
        self.is_closed = True
        while self._busy:
            await self._busy.pop().aclose()
        await self._take_idle(None)

    async def _take_idle(self, address: Address | None) -> AsyncConnection | None:
        """Closes those that it passes over."""
        while self._idle:
            connection = self._idle.pop()
            if connection.is_usable(address):
                return connection
            await connection.aclose()
        return None


async def _dial_host(origin: http.Origin) -> ByteStream:
    context = tls() if origin.has_tls else None
    try:
        # Many servers close without TLS's own farewell. HTTP shows where an answer is cut short.
        return await anyio.connect_tcp(
            origin.host, origin.port, ssl_context=context, tls_standard_compatible=False
        )
    except (anyio.BrokenResourceError, anyio.EndOfStream) as error:
        raise ConnectionError(_reason(error)) from error


def _reason(error: Exception) -> str:
    """anyio's own errors have no message."""
    return str(error) or str(error.__cause__ or "the connection closed")
