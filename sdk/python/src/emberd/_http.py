"""As much of HTTP/1.1 as the clients need, with no I/O.

httpx and http.client each take longer to import than Python takes to start, and httpx adds more to
a call than a cell takes to run.
"""

from __future__ import annotations

import re
import sys
from base64 import b64encode
from typing import Any, Literal

from ._calls import Call
from ._endpoint import Address

# More would have the allocator map fresh pages for each read.
READ_BYTES = 64 << 10
LAST_CHUNK = b"0\r\n\r\n"

_MAX_HEAD_BYTES = 64 << 10
_HEAD_END = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\r?\n")
# The length of a body that ends with its connection.
_UNTIL_CLOSED = sys.maxsize


class BrokenAnswerError(Exception):
    """The answer broke off, or is not HTTP."""


class Origin:
    """Where to connect for an address, and what all requests to it have in common."""

    def __init__(self, address: Address) -> None:
        """Raises `OSError` for a URL that leads nowhere."""
        self.host, self.port, self.has_tls = "localhost", 80, False
        self._prefix, self._headers = "/api/v1", "User-Agent: emberd-python\r\n"
        if address.url:
            self._read_url(address.url, address.key)
        else:
            self._headers += "Host: localhost\r\n"

    def begin(self, call: Call[Any]) -> bytes:
        """The whole request or, where its content is streamed, what comes before the chunks."""
        head = f"{call.method} {self._prefix}{call.path} HTTP/1.1\r\n{self._headers}"
        for name, value in call.headers.items():
            head += f"{name}: {value}\r\n"
        if call.has_chunks():
            return f"{head}Transfer-Encoding: chunked\r\n\r\n".encode()
        body = call.content if isinstance(call.content, bytes) else b""
        if body or call.method != "GET":
            head += f"Content-Length: {len(body)}\r\n"
        return f"{head}\r\n".encode() + body

    def _read_url(self, text: str, key: str) -> None:
        from urllib.parse import quote, unquote, urlsplit

        url = urlsplit(text)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise OSError("a URL starts with http:// or https://, and a host")
        self.host, self.has_tls = url.hostname, url.scheme == "https"
        self.port = url.port or (443 if self.has_tls else 80)
        self._prefix = quote(url.path.rstrip("/"), safe="/%:@!$&'()*+,;=") + self._prefix
        host = url.netloc.rpartition("@")[2]
        self._headers += f"Host: {host if host.isascii() else host.encode('idna').decode()}\r\n"
        if url.username or url.password:
            login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
            self._headers += f"Authorization: Basic {b64encode(login.encode()).decode()}\r\n"
        elif key:
            self._headers += f"Authorization: Bearer {key}\r\n"


def chunk(data: bytes) -> bytes:
    """`data` must not be empty, which would end the body."""
    return b"%x\r\n%b\r\n" % (memoryview(data).nbytes, data)


class Answer:
    """Is fed what a connection receives, however that is cut up."""

    def __init__(self) -> None:
        self.status = 0
        """Until the head is in."""
        self.is_whole = False
        self._stays_open = False
        self._unread = b""
        # Of the body, or of the present chunk.
        self._bytes_left = 0
        # What the chunked encoding has next, where the body is in chunks.
        self._next_line: Literal["size", "chunk's end", "trailer"] | None = None

    def leaves_connection_usable(self) -> bool:
        return self.is_whole and self._stays_open and not self._unread

    def feed(self, data: bytes) -> bytes:
        """Gives what `data` has of the body. No data means that the connection has closed."""
        if not data:
            if self._bytes_left != _UNTIL_CLOSED:
                raise BrokenAnswerError("the connection closed before the answer's end")
            self.is_whole = True
        try:
            return self._parse(self._unread + data)
        except ValueError as error:
            raise BrokenAnswerError(str(error)) from error

    def _parse(self, text: bytes) -> bytes:
        body, at = [], 0
        while at < len(text) and not self.is_whole:
            if self._bytes_left == _UNTIL_CLOSED:
                body.append(text[at:])
                at = len(text)
            elif self._bytes_left:
                body.append(text[at : at + self._bytes_left])
                at += len(body[-1])
                self._bytes_left -= len(body[-1])
                self.is_whole = not (self._bytes_left or self._next_line)
            elif not self.status and not b"HTTP/1.".startswith(text[at : at + 7]):
                raise ValueError("it is not HTTP")
            elif end := (_LINE_END if self.status else _HEAD_END).search(text, at):
                (self._read_line if self.status else self._read_head)(text[at : end.start()])
                at = end.end()
            elif len(text) - at > _MAX_HEAD_BYTES:
                raise ValueError("the headers are too long")
            else:
                break
        self._unread = text[at:]
        return b"".join(body)

    def _read_head(self, head: bytes) -> None:
        first, *lines = head.lower().split(b"\n")
        version, code = first.split(None, 2)[:2]
        status, fields = int(code), {}
        if status < 200:
            return
        for line in lines:
            name, _, value = line.partition(b":")
            fields[name] = value
        self.status = status
        self._stays_open = version == b"http/1.1" and b"close" not in fields.get(b"connection", b"")
        if status in (204, 304):
            self.is_whole = True
        elif b"chunked" in fields.get(b"transfer-encoding", b""):
            self._next_line = "size"
        elif b"content-length" in fields:
            self._bytes_left = _length(fields[b"content-length"], 10)
            self.is_whole = not self._bytes_left
        else:
            self._bytes_left, self._stays_open = _UNTIL_CLOSED, False

    def _read_line(self, line: bytes) -> None:
        """Reads a line of the chunked encoding."""
        if self._next_line == "size":
            self._bytes_left = _length(line.partition(b";")[0], 16)
            self._next_line = "chunk's end" if self._bytes_left else "trailer"
        elif self._next_line == "trailer":
            self.is_whole = not line
        elif line:
            raise ValueError("a chunk is longer than its size")
        else:
            self._next_line = "size"


def _length(digits: bytes, base: int) -> int:
    length = int(digits, base)
    if not 0 <= length < _UNTIL_CLOSED:
        raise ValueError(f"{length} is no length")
    return length
