"""Each request, and how to read its answer, with no I/O. Both clients carry these out."""

from __future__ import annotations

import json
from base64 import b64encode
from dataclasses import dataclass, field
from typing import (
    IO,
    Any,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generic,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    TypedDict,
    TypeVar,
    Union,
)

from . import _results as results
from ._errors import InvalidRequestError, TransportError

T = TypeVar("T")

Content = Union[str, bytes, IO[bytes], Iterable[bytes]]

_CHUNK_BYTES = 256 << 10


class RunOptions(TypedDict, total=False):
    """All of a run but its code. Times are in seconds."""

    stdin: str | None
    args: Sequence[str] | None
    env: Mapping[str, str] | None
    files: Mapping[str, str | bytes] | None
    """From a path under /sandbox to the file's content."""
    profile: str | None
    requirements: Sequence[str] | None
    timeout: float | None
    cpu_timeout: float | None
    memory_mb: int | None
    format: bool
    lint: bool


class RunRequest(RunOptions):
    code: str


class SessionOptions(TypedDict, total=False):
    session_id: str | None
    profile: str | None
    idle_timeout: float | None
    """The seconds that it stays without work."""
    memory_mb: int | None
    checkpoint: bool | None
    """Whether a cell that kills the interpreter is rolled back, and `undo` works."""


class ForkOptions(TypedDict, total=False):
    snapshot: str | None
    """The snapshot to begin from, in place of the session as it is now."""
    idle_timeout: float | None
    """In seconds, in place of the session's own."""
    keep_random_state: bool
    """Whether `random` and `numpy.random` carry on where they were, and are not seeded anew."""


@dataclass
class Call(Generic[T]):
    """A request. `read` turns the next piece of its answer, or b"" at the end, into values."""

    method: str
    path: str
    read: Callable[[bytes], Iterable[T]]
    content: bytes | Iterable[bytes] | AsyncIterable[bytes] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    has_tools: bool = False

    def has_chunks(self) -> bool:
        """Whether its content comes piece by piece."""
        return self.content is not None and not isinstance(self.content, bytes)


def run(code: str, options: RunOptions) -> Call[results.Result]:
    return _post("/runs", _run_json({"code": code, **options}), _whole(results.result))


def batch(runs: Iterable[str | RunRequest], stop_on_failure: bool) -> Call[results.BatchItem]:
    each = [
        _run_json({"code": run} if isinstance(run, str) else run) for run in _many("runs", runs)
    ]
    body = {"runs": each, "stop_on_failure": stop_on_failure}
    return _post("/batch", body, _lines(results.batch_item))


def batch_inputs(
    code: str, inputs: Iterable[str], stop_on_failure: bool, options: RunOptions
) -> Call[results.BatchItem]:
    body = {"code": code, "inputs": _many("inputs", inputs), "stop_on_failure": stop_on_failure}
    return _post("/batch", {**body, **_run_json(options)}, _lines(results.batch_item))


def create_session(options: SessionOptions) -> Call[results.SessionInfo]:
    return _post("/sessions", options, _whole(results.session_info))


def sessions() -> Call[list[results.SessionInfo]]:
    return Call("GET", "/sessions", _whole(results.session_list))


def snapshots() -> Call[list[results.Snapshot]]:
    return Call("GET", "/snapshots", _whole(results.snapshot_list))


def build_steps() -> Call[list[str]]:
    return Call("GET", "/builds", _whole(lambda json: [each["step"] for each in json["builds"]]))


class SessionCalls:
    def __init__(self, session_id: str) -> None:
        self._id = session_id
        self._path = f"/sessions/{_segment(session_id)}"

    def execute(self, code: str, timeout: float | None, **more: object) -> Call[results.Result]:
        return self._cell(code, timeout, _whole(results.result), "application/json", more)

    def stream(self, code: str, timeout: float | None, **more: object) -> Call[results.Event]:
        convert = results.event_or_display if more.get("outputs_only") else results.event
        return self._cell(code, timeout, _lines(convert), "application/x-ndjson", more)

    def interrupt(self) -> Call[str]:
        return Call("POST", f"{self._path}/interrupt", _whole(_message))

    def undo(self) -> Call[results.Result]:
        return Call("POST", f"{self._path}/undo", _whole(results.result))

    def fork(self, count: int, options: ForkOptions) -> Call[list[str]]:
        body = {"count": count, **options}
        return _post(f"{self._path}/fork", body, _whole(lambda json: list(json["session_ids"])))

    def snapshot(self, name: str, replace: bool, keep: bool) -> Call[results.Snapshot]:
        body = {"name": name, "replace": replace, "keep": keep}
        return _post(f"{self._path}/snapshots", body, _whole(results.snapshot))

    def restore(self, name: str) -> Call[str]:
        return _post(f"{self._path}/restore", {"name": name}, _whole(_message))

    def snapshots(self) -> Call[list[results.Snapshot]]:
        return Call("GET", f"{self._path}/snapshots", _whole(results.snapshot_list))

    def delete_snapshot(self, name: str) -> Call[str]:
        return Call("DELETE", f"{self._path}/snapshots/{_segment(name)}", _whole(_message))

    def install(self, packages: Sequence[str], timeout: float | None) -> Call[str]:
        body = {"packages": packages, "timeout": timeout}
        return _post(f"{self._path}/packages", body, _whole(_message))

    def info(self) -> Call[results.SessionInfo]:
        return Call("GET", self._path, _whole(results.session_info))

    def close(self) -> Call[str]:
        return Call("DELETE", self._path, _whole(_message))

    def list_files(self) -> Call[results.FileList]:
        return Call("GET", f"{self._path}/files", _whole(results.file_list))

    def write_file(
        self, path: str, content: Iterable[bytes] | AsyncIterable[bytes]
    ) -> Call[results.File]:
        return Call("PUT", self._file(path), _whole(results.file), content)

    def read_file(self, path: str) -> Call[bytes]:
        return Call("GET", self._file(path), lambda piece: [piece] if piece else [])

    def delete_file(self, path: str) -> Call[str]:
        return Call("DELETE", self._file(path), _whole(_message))

    def _file(self, path: str) -> str:
        return f"{self._path}/files/{_segment(path)}"

    def _cell(
        self,
        code: str,
        timeout: float | None,
        read: Callable[[bytes], Iterable[T]],
        accept: str,
        more: Mapping[str, object],
    ) -> Call[T]:
        # An older daemon refuses a field that it does not know.
        given = {name: value for name, value in more.items() if value}
        call = _post(
            "/execute", {"code": code, "session_id": self._id, "timeout": timeout, **given}, read
        )
        call.headers["Accept"] = accept
        return call


def chunks(content: Content) -> Iterator[bytes]:
    if isinstance(content, (str, bytes)):
        yield _bytes(content)
    elif hasattr(content, "read"):
        # Iterating would go by lines, of any length.
        while chunk := content.read(_CHUNK_BYTES):
            yield chunk
    else:
        yield from content


async def async_chunks(content: Content | AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    if isinstance(content, AsyncIterable):
        async for chunk in content:
            yield chunk
    else:
        for chunk in chunks(content):
            yield chunk


def _post(path: str, body: object, read: Callable[[bytes], Iterable[T]]) -> Call[T]:
    return Call("POST", path, read, json.dumps(body).encode(), {"Content-Type": "application/json"})


def _run_json(request: Mapping[str, Any]) -> dict[str, Any]:
    files = request.get("files") or {}
    return {
        **request,
        "env": dict(request.get("env") or {}),
        "files": {path: b64encode(_bytes(data)).decode() for path, data in files.items()},
    }


def _bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _many(name: str, items: Iterable[T]) -> list[T]:
    if isinstance(items, str):
        raise TypeError(f"`{name}` is one string, which would make a run of each letter")
    return list(items)


def _segment(name: str) -> str:
    """`name` as one step of a URL, so that nothing in it can lead to another route."""
    from urllib.parse import quote

    if name in ("", ".", ".."):
        raise InvalidRequestError("invalid_request", f"{name!r} cannot name a session or a file")
    return quote(name, safe="", errors="surrogateescape")


def _message(answer: Any) -> str:
    return str(answer["message"])


def _parse(text: bytearray, convert: Callable[[Any], T]) -> T:
    try:
        return convert(json.loads(text))
    except (ValueError, LookupError, TypeError) as error:
        message = f"the answer is not emberd's: {bytes(text[:200])!r}"
        raise TransportError("transport", message) from error


def _whole(convert: Callable[[Any], T]) -> Callable[[bytes], Iterator[T]]:
    """Reads an answer that is one JSON value."""
    text = bytearray()

    def read(piece: bytes) -> Iterator[T]:
        text.extend(piece)
        if not piece:
            yield _parse(text, convert)

    return read


def _lines(convert: Callable[[Any], T | None]) -> Callable[[bytes], Iterator[T]]:
    """Reads NDJSON. `splitlines` would also split at U+2028, which JSON leaves bare."""
    line = bytearray()

    def read(piece: bytes) -> Iterator[T]:
        if line and not piece:
            raise TransportError("transport", "the answer ended in the middle of a line")
        *ends, rest = piece.split(b"\n")
        for end in ends:
            line.extend(end)
            value = _parse(line, convert)
            line.clear()
            if value is not None:
                yield value
        line.extend(rest)

    return read
