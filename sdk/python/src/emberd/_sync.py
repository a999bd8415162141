"""The blocking client."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Generator, Iterable, TypeVar

from . import _calls as calls
from . import _progress as progress
from ._endpoint import Endpoint
from ._errors import ExpiredError, NotFoundError, from_response
from ._http import BrokenAnswerError
from ._results import BatchItem, Event, File, FileList, Result, SessionInfo, Snapshot
from ._streams import Stream
from ._sync_connection import Connection, Pool
from ._sync_workspace import Workspace
from ._tools import Tools, offer

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")


class Client:
    """Connections to a daemon. Threads may share one.

    Without `url` or `socket` it uses the daemon that `emberd run` would, and starts one where none
    answers. With `autostart=False`, or with no `emberd` program, it reads only `EMBERD_URL`,
    `EMBERD_SOCKET` and `EMBERD_API_KEY`, and starts nothing.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        socket: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        autostart: bool = True,
    ) -> None:
        self._endpoint = Endpoint(url, socket, api_key, autostart)
        self._pool = Pool()
        self._shows_progress = progress.is_watched()

    def run(
        self,
        code: str,
        *,
        tools: Tools | None = None,
        tool_timeout: float | None = None,
        **options: Unpack[calls.RunOptions],
    ) -> Result:
        """Runs a script in a fresh sandbox. It can call `tools`, which run in this process."""
        return self._ask(offer(calls.run(code, options), tools, tool_timeout))

    def batch(
        self, runs: Iterable[str | calls.RunRequest], *, stop_on_failure: bool = False
    ) -> Stream[BatchItem]:
        """Runs many scripts, each in a fresh sandbox, and yields each as it ends."""
        return Stream(self._send(calls.batch(runs, stop_on_failure)))

    def batch_inputs(
        self,
        code: str,
        inputs: Iterable[str],
        *,
        stop_on_failure: bool = False,
        **options: Unpack[calls.RunOptions],
    ) -> Stream[BatchItem]:
        """A batch that runs one script once for each stdin."""
        return Stream(self._send(calls.batch_inputs(code, inputs, stop_on_failure, options)))

    def create_session(self, **options: Unpack[calls.SessionOptions]) -> Session:
        return self.session(self._ask(calls.create_session(options)).session_id)

    def session(self, session_id: str) -> Session:
        """The session of this name. If there is none, its first cell makes it."""
        return Session(self, session_id)

    def sessions(self) -> list[SessionInfo]:
        return self._ask(calls.sessions())

    def snapshots(self) -> list[Snapshot]:
        """Those of every session, the ended ones too."""
        return self._ask(calls.snapshots())

    def close(self) -> None:
        """Closes the connections. Sessions live on."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, call: calls.Call[T]) -> T:
        [answer] = self._send(call)
        return answer

    def _send(self, call: calls.Call[T]) -> Generator[T, None, None]:
        if not call.has_tools:
            return self._exchange(call)
        from ._sync_tools import serve

        return serve(self._exchange(call), self._exchange)

    def _exchange(self, call: calls.Call[T]) -> Generator[T, None, None]:
        connection = self._connect()
        try:
            connection.send(call)
            if self._shows_progress and call.method == "POST" and "/tool_calls/" not in call.path:
                progress.show(connection.has_answer, lambda: self._ask(calls.build_steps()))
            piece = connection.read()
            self._endpoint.warn()
            if connection.answer.status >= 300:
                body = b"".join([piece, *iter(connection.read, b"")])
                raise from_response(connection.answer.status, body)
            while piece:
                yield from call.read(piece)
                piece = connection.read()
        except BrokenAnswerError as error:
            raise self._endpoint.broken(error) from error
        finally:
            self._pool.give_back(connection)
        yield from call.read(b"")

    def _connect(self) -> Connection:
        if self._pool.is_closed:
            raise RuntimeError("Cannot send a request, as the client has been closed.")
        endpoint = self._endpoint
        starts = endpoint.starts
        if endpoint.may_start:
            if starts:
                endpoint.check()
                # It may have exited since, as an idle one does.
                with suppress(OSError):
                    return self._pool.take(endpoint.address)
            endpoint.start(starts)
        endpoint.check()
        try:
            return self._pool.take(endpoint.address)
        except OSError as error:
            raise endpoint.unreachable(error) from error


class Session(Workspace):
    """A sandbox that keeps its variables and files between cells. Leaving a `with` ends it."""

    def __init__(self, client: Client, session_id: str) -> None:
        super().__init__(client, session_id)
        self.id = session_id
        self._calls = calls.SessionCalls(session_id)
        self._ask, self._send = client._ask, client._send
        self._session_named = client.session

    def execute(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        outputs_only: bool = False,
        tools: Tools | None = None,
        tool_timeout: float | None = None,
    ) -> Result:
        """Runs a cell, as a notebook does."""
        call = self._calls.execute(code, timeout, stdin=stdin, outputs_only=outputs_only)
        return self._ask(offer(call, tools, tool_timeout))

    def stream(
        self,
        code: str,
        *,
        timeout: float | None = None,
        stdin: str = "",
        outputs_only: bool = False,
        tools: Tools | None = None,
        tool_timeout: float | None = None,
    ) -> Stream[Event]:
        """Runs a cell, and yields each `Text` and `Image` as it comes, then the `Result`.

        With `outputs_only`, what is displayed comes as a `Display` instead.
        """
        call = self._calls.stream(code, timeout, stdin=stdin, outputs_only=outputs_only)
        return Stream(self._send(offer(call, tools, tool_timeout)))

    def interrupt(self) -> None:
        """Ends the running cell, if there is one, as `cancelled`."""
        self._ask(self._calls.interrupt())

    def undo(self) -> Result:
        """Puts the variables back to before the last cell, in a session made with `checkpoint`.

        The result's `files` are those that the cell changed, which stay as they are.
        """
        return self._ask(self._calls.undo())

    def fork(self, count: int = 1, **options: Unpack[calls.ForkOptions]) -> list[Session]:
        """Makes new sessions with this one's variables, packages and files."""
        ids = self._ask(self._calls.fork(count, options))
        return [self._session_named(each) for each in ids]

    def snapshot(self, name: str, *, replace: bool = False, keep: bool = False) -> Snapshot:
        """Keeps the variables, packages and files as they are now.

        With `keep` it outlives the session, for `fork(snapshot=name)`, until it is deleted.
        """
        return self._ask(self._calls.snapshot(name, replace, keep))

    def restore(self, name: str) -> None:
        """Ends the session's processes, and goes back to a snapshot."""
        self._ask(self._calls.restore(name))

    def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        return self._ask(self._calls.snapshots())

    def delete_snapshot(self, name: str) -> None:
        self._ask(self._calls.delete_snapshot(name))

    def install(self, *packages: str, timeout: float | None = None) -> str:
        """Installs packages, each named as in requirements.txt, and says what was done."""
        return self._ask(self._calls.install(packages, timeout))

    def info(self) -> SessionInfo:
        return self._ask(self._calls.info())

    def list_files(self) -> FileList:
        return self._ask(self._calls.list_files())

    def write_file(self, path: str, content: calls.Content) -> File:
        """Writes a file, making its folders. An open file or an iterable is streamed."""
        return self._ask(self._calls.write_file(path, calls.chunks(content)))

    def read_file(self, path: str) -> bytes:
        return b"".join(self.stream_file(path))

    def stream_file(self, path: str) -> Stream[bytes]:
        """Reads a file without holding it whole."""
        return Stream(self._send(self._calls.read_file(path)))

    def delete_file(self, path: str) -> None:
        self._ask(self._calls.delete_file(path))

    def close(self) -> None:
        """Ends the session and any running cell. It is no error if it has ended already."""
        with suppress(NotFoundError, ExpiredError):
            self._ask(self._calls.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
