"""What the connections of both clients share: when one may be used again, and whom TLS trusts."""

from __future__ import annotations

import os
import select
import time
from functools import lru_cache
from typing import TYPE_CHECKING

from ._endpoint import Address
from ._http import Answer

if TYPE_CHECKING:
    from socket import socket
    from ssl import SSLContext

# The daemon bounds every run, and one may wait long in its queue, so only connecting is timed.
CONNECT_SECONDS = 10
MAX_IDLE_CONNECTIONS = 64
# Servers close idle connections, and a request that crosses the close cannot safely be sent again.
_IDLE_SECONDS = 5


class BaseConnection:
    """Carries one request at a time."""

    def __init__(self, address: Address, connected: socket) -> None:
        self.address = address
        self.answer = Answer()
        """That to the latest request."""
        self._socket = connected
        self._pid = os.getpid()
        self._idle_since = 0.0

    def set_idle(self) -> bool:
        """Whether it can carry another request."""
        self._idle_since = time.monotonic()
        return self.answer.leaves_connection_usable()

    def is_usable(self, address: Address | None) -> bool:
        is_recent = time.monotonic() - self._idle_since <= _IDLE_SECONDS
        # An idle one with something to read has been closed.
        return is_recent and self.address == address and self.is_ours() and not self.has_answer()

    def is_ours(self) -> bool:
        """A forked process must leave its parent's alone."""
        return self._pid == os.getpid()

    def has_answer(self, seconds: float = 0) -> bool:
        """Waits that long for something to read, or for the connection's end."""
        descriptor = self._socket.fileno()
        if descriptor < 0:
            return True
        if not hasattr(select, "poll"):
            return bool(select.select([descriptor], [], [], seconds)[0])
        # `select` fails on a descriptor above 1023.
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        return bool(poll.poll(seconds * 1000))


def tls() -> SSLContext:
    return _tls(*map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR", "EMBERD_CA_FILE")))


@lru_cache(maxsize=1)
def _tls(file: str | None, folder: str | None, added: str | None) -> SSLContext:
    """Loading the roots is slow, so it is done once."""
    import ssl

    import certifi

    if folder and not file:
        context = ssl.create_default_context(capath=folder)
    else:
        context = ssl.create_default_context(cafile=file or certifi.where())
    if added:
        try:
            context.load_verify_locations(os.path.expanduser(added))
        except OSError as error:
            raise OSError(f"cannot use EMBERD_CA_FILE, {added}: {error}") from None
    return context
