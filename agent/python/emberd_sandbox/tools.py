"""The host's tools, as functions. Calls and answers are lines of JSON on a socket of their own."""

from __future__ import annotations

import _socket
import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

# Before the user's files are on the path, one of which could have these names.
_path, sys.path[:] = sys.path[:], [it for it in sys.path if it not in ("", "/sandbox")]
try:
    import json
    import threading
finally:
    sys.path[:] = _path

_MAX_CALL = 8 << 20
_CO_COROUTINE, _CO_ASYNC_GENERATOR = 0x80, 0x200
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>", "<lambda>")


class ToolError(Exception):
    """A tool has failed. `name` is that of the error on the host."""

    __module__ = "builtins"

    def __init__(self, message: str, name: str = "ToolError") -> None:
        super().__init__(message)
        self.name = name


class _Channel:
    """One request's way to the host. Whichever thread is waiting reads the answers of all."""

    def __init__(self, descriptor: int) -> None:
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, descriptor)
        self._socket.setblocking(True)
        os.set_inheritable(descriptor, False)
        self._pid = os.getpid()
        self._unread = bytearray()
        self._sending = threading.Lock()
        self._changed = threading.Condition()
        self._reader: int | None = None
        self._count = 0
        self._answers: dict[int, dict[str, Any] | None] = {}

    def close(self) -> None:
        try:
            if os.getpid() == self._pid:
                # Wakes the threads that still wait.
                self._socket.shutdown(_socket.SHUT_RDWR)
            self._socket.close()
        except OSError:
            # The code has closed the descriptor itself.
            self._socket.detach()

    def read_line(self) -> Any:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            chunk = self._socket.recv(1 << 16)
            if not chunk:
                raise ConnectionError
            self._unread += chunk
        line = self._unread[:end]
        del self._unread[: end + 1]
        return json.loads(line)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if os.getpid() != self._pid:
            raise ToolError(f"{name} cannot be called from another process; use threads")
        with self._changed:
            number = self._count = self._count + 1
            self._answers[number] = None
        try:
            alone = not _thread._count()
            call = {"id": number, "name": name, "args": args, "kwargs": kwargs, "alone": alone}
            line = _encoder.encode(call).encode()
            if len(line) > _MAX_CALL:
                raise ToolError(f"the arguments of {name} are over the limit of 8 MiB", "ToolLimit")
            with self._sending:
                self._socket.sendall(line + b"\n")
            answer = self._await(number)
        except OSError as error:
            # Only the socket's own: a signal's handler may raise others, such as TimeoutError.
            if not isinstance(error, ConnectionError) and self._socket.fileno() >= 0:
                raise
            raise ToolError(f"{name} has no answer: its request has ended") from None
        finally:
            del self._answers[number]
        if "error" in answer:
            kind, message = answer["error"]
            raise (
                TypeError(message) if kind == "" else ToolError(f"{name}: {kind}: {message}", kind)
            )
        return answer["value"]

    def _await(self, number: int) -> dict[str, Any]:
        try:
            while True:
                with self._changed:
                    while self._answers[number] is None and self._reader not in (None, number):
                        self._changed.wait()
                    if answer := self._answers[number]:
                        return answer
                    self._reader = number
                other = self.read_line()
                with self._changed:
                    if other["id"] in self._answers:
                        self._answers[other["id"]] = other
                    self._changed.notify_all()
        finally:
            with self._changed:
                if self._reader == number:
                    self._reader = None
                    self._changed.notify_all()


def _plain(value: Any) -> Any:
    """What JSON has for a set, or for numpy's and pandas' numbers and arrays."""
    if isinstance(value, (set, frozenset, range)):
        return list(value)
    if hasattr(type(value), "tolist"):
        return value.tolist()
    raise TypeError(f"a tool takes only JSON, which has no {type(value).__name__}")


_encoder = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_plain)
_channel: _Channel | None = None


def begin(socket: int, namespace: dict[str, Any]) -> None:
    """Defines the request's tools in `namespace`."""
    global _channel
    _channel = _Channel(socket)
    namespace.setdefault("ToolError", ToolError)
    for name, signature, doc in _channel.read_line():
        namespace[name] = _define(name, signature, doc)


def end() -> None:
    global _channel
    if _channel is not None:
        _channel.close()
    _channel = None


def _define(name: str, signature: str, doc: str) -> Callable[..., Any]:
    # An empty function of that signature, which Python checks each call against.
    scope: dict[str, Any] = {}
    exec(compile(f"def {signature}: pass", "<tool>", "exec", dont_inherit=True), {}, scope)
    check = scope[name]

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _channel is None:
            raise ToolError(f"{name} cannot be called, since this request has no `tools`")
        return _channel.call(name, args, kwargs)

    def tool(*args: Any, **kwargs: Any) -> Any:
        try:
            check(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{error}; call it as {signature}") from None
        if _is_async(sys._getframe().f_back):
            coroutine = _in_thread(lambda: call(args, kwargs))
            coroutine.__qualname__ = name
            return coroutine
        return call(args, kwargs)

    tool.__name__ = tool.__qualname__ = name
    tool.__module__, tool.__doc__ = "__main__", doc or None
    tool.__annotations__ = check.__annotations__
    vars(tool)["__wrapped__"] = check
    return tool


def _is_async(frame: FrameType | None) -> bool:
    """Whether the caller is code in which `await` can be written."""
    while frame and frame.f_code.co_name in _INLINE and not frame.f_code.co_flags & _CO_COROUTINE:
        frame = frame.f_back
    return frame is not None and bool(frame.f_code.co_flags & (_CO_COROUTINE | _CO_ASYNC_GENERATOR))


async def _in_thread(work: Callable[[], Any]) -> Any:
    """The thread ends with the call. An executor's would stay, and rule out checkpoints."""
    import asyncio
    from concurrent.futures import Future

    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    async with _slots(asyncio):
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            return await asyncio.wrap_future(future)
        finally:
            if future.done() and not future.cancelled():
                thread.join()


def _slots(asyncio: Any) -> Any:
    """Keeps a large `gather` within the sandbox's limit on threads."""
    loop = vars(asyncio.get_running_loop())
    return loop.setdefault("_emberd_tool_slots", asyncio.Semaphore(16))
