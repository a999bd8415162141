"""A client for emberd, which runs untrusted Python in sandboxes.

>>> run("print(6 * 7)").stdout
'42\\n'
"""

# Each module is imported when one of its names is first used. Even `typing` takes a while.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._async import AsyncClient, AsyncSession
    from ._async_workspace import AsyncCommand
    from ._calls import ForkOptions, RunOptions, RunRequest, SessionOptions
    from ._default_client import run
    from ._errors import (
        BusyError,
        ConflictError,
        EmberdError,
        ExpiredError,
        FileError,
        ForbiddenError,
        InvalidRequestError,
        NotFoundError,
        TooLargeError,
        TransportError,
        UnauthorizedError,
        UnavailableError,
        UnprocessableError,
    )
    from ._results import (
        BatchItem,
        Diagnostic,
        Display,
        ErrorInfo,
        Event,
        File,
        FileList,
        Image,
        LimitHit,
        Result,
        SessionInfo,
        Snapshot,
        Status,
        Text,
        Usage,
    )
    from ._streams import AsyncStream, Stream
    from ._sync import Client, Session
    from ._sync_workspace import Command
    from ._tools import Tool, Tools
    from ._workspace import CommandInfo, CommandOptions, Entry, EntryList
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            from importlib import import_module

            # From the quickest to import to the slowest. `_calls` has a `run` of its own.
            modules = ["_errors", "_results", "_calls", "_workspace", "_sync_workspace", "_sync"]
            modules += ["_streams", "_tools", "_async_workspace", "_async"]
            for module in ("_default_client",) if name == "run" else modules:
                members = vars(import_module(f".{module}", __name__))
                if name in members:
                    globals()[name] = members[name]
                    return members[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> "list[str]":
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncClient",
    "AsyncCommand",
    "AsyncSession",
    "AsyncStream",
    "BatchItem",
    "BusyError",
    "Client",
    "Command",
    "CommandInfo",
    "CommandOptions",
    "ConflictError",
    "Diagnostic",
    "Display",
    "EmberdError",
    "Entry",
    "EntryList",
    "ErrorInfo",
    "Event",
    "ExpiredError",
    "File",
    "FileError",
    "FileList",
    "ForbiddenError",
    "ForkOptions",
    "Image",
    "InvalidRequestError",
    "LimitHit",
    "NotFoundError",
    "Result",
    "RunOptions",
    "RunRequest",
    "Session",
    "SessionInfo",
    "SessionOptions",
    "Snapshot",
    "Status",
    "Stream",
    "Text",
    "TooLargeError",
    "Tool",
    "Tools",
    "TransportError",
    "UnauthorizedError",
    "UnavailableError",
    "UnprocessableError",
    "Usage",
    "run",
]
