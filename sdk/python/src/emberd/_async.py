"""The client for `async` code. Cancelling the task that awaits a call cancels its work."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, AsyncGenerator, AsyncIterable, Iterable, TypeVar

import anyio.to_thread

from . import _calls as calls
from ._async_connection import AsyncConnection, AsyncPool
from ._async_workspace import AsyncWorkspace
from ._endpoint import Endpoint
from ._errors import ExpiredError, NotFoundError, from_response
from ._http import BrokenAnswerError
from ._results import BatchItem, Event, File, FileList, Result, SessionInfo, Snapshot
from ._streams import AsyncStream
from ._tools import Tools, offer

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")


class AsyncClient:
    """`Client`, with methods to await. Tasks may share one."""

    def __init__(
        self,
        url: str | None = None,
        *,
        socket: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        autostart: bool = True,
    ) -> None:
        self._endpoint = Endpoint(url, socket, api_key, autostart)
        self._pool = AsyncPool()

    async def run(
        self,
        code: str,
        *,
        tools: Tools | None = None,
        tool_timeout: float | None = None,
        **options: Unpack[calls.RunOptions],
    ) -> Result:
        return await self._ask(offer(calls.run(code, options), tools, tool_timeout))

    def batch(
        self, runs: Iterable[str | calls.RunRequest], *, stop_on_failure: bool = False
    ) -> AsyncStream[BatchItem]:
        return AsyncStream(self._send(calls.batch(runs, stop_on_failure)))

    def batch_inputs(
        self,
        code: str,
        inputs: Iterable[str],
        *,
        stop_on_failure: bool = False,
        **options: Unpack[calls.RunOptions],
    ) -> AsyncStream[BatchItem]:
        return AsyncStream(self._send(calls.batch_inputs(code, inputs, stop_on_failure, options)))

    async def create_session(self, **options: Unpack[calls.SessionOptions]) -> AsyncSession:
        return self.session((await self._ask(calls.create_session(options))).session_id)

    def session(self, session_id: str) -> AsyncSession:
        return AsyncSession(self, session_id)

    async def sessions(self) -> list[SessionInfo]:
        return await self._ask(calls.sessions())

    async def snapshots(self) -> list[Snapshot]:
        return await self._ask(calls.snapshots())

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _ask(self, call: calls.Call[T]) -> T:
        [answer] = [value async for value in self._send(call)]
        return answer

    def _send(self, call: calls.Call[T]) -> AsyncGenerator[T, None]:
        if not call.has_tools:
            return self._exchange(call)
        from ._async_tools import serve

        return serve(self._exchange(call), self._exchange)

    async def _exchange(self, call: calls.Call[T]) -> AsyncGenerator[T, None]:
        connection = await self._connect()
        try:
            await connection.send(call)
            piece = await connection.read()
            self._endpoint.warn()
            if connection.answer.status >= 300:
                body = bytearray(piece)
                while piece := await connection.read():
                    body += piece
                raise from_response(connection.answer.status, bytes(body))
            while piece:
                for value in call.read(piece):
                    yield value
                piece = await connection.read()
        except BrokenAnswerError as error:
            raise self._endpoint.broken(error) from error
        finally:
            await self._pool.give_back(connection)
        for value in call.read(b""):
            yield value

    async def _connect(self) -> AsyncConnection:
        if self._pool.is_closed:
            raise RuntimeError("Cannot send a request, as the client has been closed.")
        endpoint = self._endpoint
        starts = endpoint.starts
        if endpoint.may_start:
            if starts:
                endpoint.check()
                # It may have exited since, as an idle one does.
                with suppress(OSError):
                    return await self._pool.take(endpoint.address)
            await anyio.to_thread.run_sync(endpoint.start, starts)
        endpoint.check()
        try:
            return await self._pool.take(endpoint.address)
        except OSError as error:
            raise endpoint.unreachable(error) from error


class AsyncSession(AsyncWorkspace):
    """`Session`, with methods to await."""

    def __init__(self, client: AsyncClient, session_id: str) -> None:
        super().__init__(client, session_id)
        self.id = session_id
        self._calls = calls.SessionCalls(session_id)
        self._ask, self._send = client._ask, client._send
        self._session_named = client.session

    async def execute(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        outputs_only: bool = False,
        tools: Tools | None = None,
        tool_timeout: float | None = None,
    ) -> Result:
        call = self._calls.execute(code, timeout, stdin=stdin, outputs_only=outputs_only)
        return await self._ask(offer(call, tools, tool_timeout))

    def stream(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        outputs_only: bool = False,
        tools: Tools | None = None,
        tool_timeout: float | None = None,
    ) -> AsyncStream[Event]:
        call = self._calls.stream(code, timeout, stdin=stdin, outputs_only=outputs_only)
        return AsyncStream(self._send(offer(call, tools, tool_timeout)))

    async def interrupt(self) -> None:
        await self._ask(self._calls.interrupt())

    async def undo(self) -> Result:
        return await self._ask(self._calls.undo())

    async def fork(
        self, count: int = 1, **options: Unpack[calls.ForkOptions]
    ) -> list[AsyncSession]:
        ids = await self._ask(self._calls.fork(count, options))
        return [self._session_named(each) for each in ids]

    async def snapshot(self, name: str, *, replace: bool = False, keep: bool = False) -> Snapshot:
        return await self._ask(self._calls.snapshot(name, replace, keep))

    async def restore(self, name: str) -> None:
        await self._ask(self._calls.restore(name))

    async def snapshots(self) -> list[Snapshot]:
        return await self._ask(self._calls.snapshots())

    async def delete_snapshot(self, name: str) -> None:
        await self._ask(self._calls.delete_snapshot(name))

    async def install(self, *packages: str, timeout: float | None = None) -> str:
        return await self._ask(self._calls.install(packages, timeout))

    async def info(self) -> SessionInfo:
        return await self._ask(self._calls.info())

    async def list_files(self) -> FileList:
        return await self._ask(self._calls.list_files())

    async def write_file(self, path: str, content: calls.Content | AsyncIterable[bytes]) -> File:
        """An ordinary open file is read on the event loop; an async iterable does not block it."""
        return await self._ask(self._calls.write_file(path, calls.async_chunks(content)))

    async def read_file(self, path: str) -> bytes:
        return b"".join([chunk async for chunk in self.stream_file(path)])

    def stream_file(self, path: str) -> AsyncStream[bytes]:
        return AsyncStream(self._send(self._calls.read_file(path)))

    async def delete_file(self, path: str) -> None:
        await self._ask(self._calls.delete_file(path))

    async def aclose(self) -> None:
        with suppress(NotFoundError, ExpiredError):
            await self._ask(self._calls.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
