"""Where the daemon is, and what to do when it does not answer."""

from __future__ import annotations

import os
import stat
import threading
import warnings
from typing import NamedTuple

from . import _program as program
from ._errors import ForbiddenError, TransportError


class Address(NamedTuple):
    """A URL with its key, or else a socket."""

    url: str | None = None
    key: str = ""
    socket: str | None = None

    def __repr__(self) -> str:
        return self.url or self.socket or ""


class Endpoint:
    """A client's daemon. One that the caller did not name is found, or started, by the program."""

    def __init__(
        self,
        url: str | None,
        socket: str | os.PathLike[str] | None,
        api_key: str | None,
        autostart: bool,
    ) -> None:
        if url and socket:
            raise ValueError("give `url` or `socket`, not both")
        is_named = bool(url or socket)
        if not is_named:
            url, socket = os.environ.get("EMBERD_URL"), os.environ.get("EMBERD_SOCKET")
        self._api_key = api_key
        key = _key(os.environ.get("EMBERD_API_KEY", "") if api_key is None else api_key)
        self._default_socket = None if url or socket else _default_socket()
        path = os.path.expanduser(socket or self._default_socket or "")
        self.address = Address(url, key) if url else Address(socket=path)

        self.may_start = autostart and not is_named and not url
        self.starts = 0
        self._environment = dict(os.environ) if self.may_start else {}
        self._failure: program.StartError | None = None
        self._warnings: list[str] = []
        # By process, since a fork copies a lock that is held.
        self._locks: dict[int, threading.Lock] = {}

    def start(self, starts_seen: int) -> None:
        """Has the program find or start the daemon, unless another thread has since done so."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self.starts != starts_seen:
                return
            self._failure = None
            try:
                found = program.start(self._environment)
            except program.StartError as failure:
                self._failure = failure
                self._warnings = [f"using the daemon at {self.address}, although {failure.args[0]}"]
            else:
                self._warnings = found["warnings"] if found else []
                if found and found.get("url"):
                    key = found.get("api_key") if self._api_key is None else self._api_key
                    self.address = Address(found["url"], _key(key or ""))
                elif found:
                    self.address = Address(socket=found["socket"])
            self.starts += 1

    def check(self) -> None:
        """Comes before each request."""
        if self._default_socket and self.address.socket == self._default_socket:
            _check_folder(os.path.dirname(self._default_socket))

    def warn(self) -> None:
        """Names the settings that the daemon, which has now answered, does not follow."""
        messages, self._warnings = self._warnings, []
        for message in messages:
            warnings.warn(f"emberd: {message}", RuntimeWarning, stacklevel=2)

    def unreachable(self, error: Exception) -> TransportError:
        if self._failure:
            return TransportError("transport", *self._failure.args)
        message = f"no daemon answers at {self.address}: {error}"
        return TransportError("transport", message, "start one with `emberd serve`")

    def broken(self, error: Exception) -> TransportError:
        return TransportError("transport", f"the request to {self.address} failed: {error!r}")


def _key(text: str) -> str:
    key = text.strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key has a character that a header cannot carry")
    return key


def _default_socket() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    if os.path.isabs(runtime):
        return os.path.join(runtime, "emberd/emberd.sock")
    return os.path.join(os.environ.get("TMPDIR", "/tmp"), f"emberd-{os.geteuid()}/emberd.sock")


def _check_folder(folder: str) -> None:
    """The default folder may be in /tmp, where another user could have made it first."""
    try:
        target, link = os.stat(folder), os.lstat(folder)
    except FileNotFoundError:
        return
    is_open_to_all = target.st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH
    if is_open_to_all or not {target.st_uid, link.st_uid} <= {0, os.geteuid()}:
        raise ForbiddenError("forbidden", f"another user could replace the socket in {folder}")
