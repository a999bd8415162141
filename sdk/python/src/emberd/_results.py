"""What the daemon answers. Fields that a newer daemon adds are ignored."""

from __future__ import annotations

from base64 import b64decode
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeVar, Union

from ._errors import EmberdError, from_json

T = TypeVar("T")

Status = Literal["ok", "error", "timeout", "memory_limit", "killed", "cancelled", "rejected"]


@dataclass(frozen=True)
class ErrorInfo:
    """The exception that ended a program, or the limit that did."""

    name: str
    message: str
    traceback: list[str]


@dataclass(frozen=True)
class Text:
    """A piece of a cell's output."""

    text: str
    stream: Literal["stdout", "stderr"]


@dataclass(frozen=True)
class Image:
    """A figure."""

    format: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Display:
    """Something that a cell displayed, as in Jupyter's messages."""

    data: dict[str, Any]
    """By MIME type. Binary data is in base64."""
    metadata: dict[str, Any]
    is_result: bool
    """Whether it is the cell's last expression."""
    display_id: str | None = None
    is_update: bool = False
    """Whether it replaces the earlier ones that have its `display_id`."""


@dataclass(frozen=True)
class File:
    """A file under /sandbox. Only a run's files carry their `data`."""

    path: str
    """Bytes that are not UTF-8 are surrogate escapes, as in `os.listdir`."""
    size: int
    data: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class FileList:
    files: list[File]
    truncated: bool


@dataclass(frozen=True)
class LimitHit:
    limit: str
    value: int
    message: str


@dataclass(frozen=True)
class Diagnostic:
    """A finding of the linter. One that is `denied` is a reason for the status `rejected`."""

    rule: str
    message: str
    line: int
    column: int
    denied: bool


@dataclass(frozen=True)
class Usage:
    queue_ms: float
    wall_ms: float
    cpu_ms: float
    peak_memory_bytes: int


@dataclass(frozen=True)
class Result:
    """How a run or a cell ended, and all that it emitted."""

    request_id: str
    status: Status
    exit_code: int | None
    stdout: str
    stderr: str
    stdout_bytes: bytes = field(repr=False)
    """Exact, even where the output is not UTF-8."""
    stderr_bytes: bytes = field(repr=False)
    truncated: bool
    error: ErrorInfo | None
    value: str | None
    """A cell's last expression."""
    images: list[Image]
    files: list[File]
    limits_hit: list[LimitHit]
    diagnostics: list[Diagnostic]
    usage: Usage
    formatted: str | None = None
    state: Literal["kept", "rolled_back", "lost"] | None = None
    """What became of a cell's variables."""
    session_created: bool = False
    outputs: list[Display] = field(default_factory=list)
    no_checkpoint: str | None = None
    """Why the next cell could not be rolled back, in a session that keeps checkpoints."""

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True)
class BatchItem:
    """One run of a batch, by its position in the request."""

    index: int
    outcome: Result | EmberdError

    @property
    def result(self) -> Result:
        """The run's result. Raises the error that kept it from having one."""
        if isinstance(self.outcome, EmberdError):
            raise self.outcome
        return self.outcome


@dataclass(frozen=True)
class SessionInfo:
    session_id: str
    profile: str
    created_at: datetime
    last_activity: datetime
    is_busy: bool
    is_paused: bool
    execution_count: int
    idle_timeout: float
    memory_mb: int
    cpu_ms: int


@dataclass(frozen=True)
class Snapshot:
    """A session's variables, packages and files at one moment."""

    session_id: str
    name: str
    profile: str
    created_at: datetime
    size: int
    """In bytes, on the daemon's disk."""
    keep: bool
    """Whether it outlives its session."""


Event = Union[Text, Image, Display, Result]


def result(json: Any) -> Result:
    return _build(
        Result,
        json,
        stdout_bytes=_exact(json, "stdout"),
        stderr_bytes=_exact(json, "stderr"),
        error=json["error"] and _build(ErrorInfo, json["error"]),
        images=[Image(image["format"], b64decode(image["data"])) for image in json["images"]],
        outputs=[_build(Display, each) for each in json.get("outputs", ())],
        files=[file(each) for each in json["files"]],
        limits_hit=[_build(LimitHit, hit) for hit in json["limits_hit"]],
        diagnostics=[_build(Diagnostic, each) for each in json["diagnostics"]],
        usage=_build(Usage, json["usage"]),
    )


def file(json: Any) -> File:
    path = _exact(json, "path").decode(errors="surrogateescape")
    return File(path, json["size"], b64decode(json["data"]) if "data" in json else None)


def file_list(json: Any) -> FileList:
    return FileList([file(each) for each in json["files"]], json["truncated"])


def session_info(json: Any) -> SessionInfo:
    created_at, last_activity = _time(json["created_at"]), _time(json["last_activity"])
    return _build(SessionInfo, json, created_at=created_at, last_activity=last_activity)


def snapshot(json: Any) -> Snapshot:
    return _build(Snapshot, json, created_at=_time(json["created_at"]))


def snapshot_list(json: Any) -> list[Snapshot]:
    return [snapshot(each) for each in json["snapshots"]]


def session_list(json: Any) -> list[SessionInfo]:
    return [session_info(each) for each in json["sessions"].values()]


def batch_item(line: Any) -> BatchItem:
    return BatchItem(line["index"], result(line) if "status" in line else from_json(line["error"]))


def event(line: Any) -> Event | None:
    """None for the line about a cell's exception, which its result repeats."""
    if "text" in line:
        return _build(Text, line)
    if "image" in line:
        return Image(line["format"], b64decode(line["image"]))
    if "result" in line:
        return result(line["result"])
    if "code" in line:
        raise from_json({"code": line["code"], "message": line["error"]})
    return None


def event_or_display(line: Any) -> Event | None:
    return _build(Display, line["display"]) if "display" in line else event(line)


def _build(kind: type[T], json: Any, **converted: object) -> T:
    names = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{**{name: json[name] for name in names if name in json}, **converted})


def _exact(json: Any, name: str) -> bytes:
    """The daemon adds base64 to a field of text only where the text loses something."""
    text: str = json[name]
    return b64decode(json[f"{name}_base64"]) if f"{name}_base64" in json else text.encode()


def _time(text: str) -> datetime:
    # `fromisoformat` knows "Z" only from Python 3.11.
    return datetime.fromisoformat(text.replace("Z", "+00:00"))
