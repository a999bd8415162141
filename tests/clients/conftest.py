"""Points other products' clients at the daemon that `scripts/test-sdks` has started."""

import asyncio
import os
import socket
import ssl
import subprocess
import threading
from importlib.metadata import version
from urllib.parse import urlsplit

import pytest

URL, KEY = os.environ["TEST_URL"], os.environ["TEST_KEY"]
DOMAIN = "emberd.test"


@pytest.fixture(scope="session")
def url():
    return URL


@pytest.fixture(scope="session")
def key():
    return KEY


@pytest.fixture(scope="session", autouse=True)
def e2b_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("E2B_API_KEY", KEY)
        patch.setenv("E2B_VALIDATE_API_KEY", "false")
        patch.setenv("E2B_API_URL", URL)
        if version("e2b-code-interpreter").startswith("2.8."):
            use_wildcard_domain(patch, tmp_path_factory.mktemp("tls"))
        else:
            patch.setenv("E2B_SANDBOX_URL", URL)
        yield


def use_wildcard_domain(patch, folder):
    """That version speaks only to https://PORT-ID.DOMAIN, so it gets a TLS proxy and names."""
    certificate, private_key = folder / "certificate.pem", folder / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=proxy"]
    request += ["-addext", f"subjectAltName=DNS:*.{DOMAIN}"]
    subprocess.run([*request, "-keyout", private_key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, private_key)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    resolve = socket.getaddrinfo

    def resolve_wildcard(host, *rest, **options):
        name = host.decode() if isinstance(host, bytes) else host
        return resolve("127.0.0.1" if name.endswith(DOMAIN) else host, *rest, **options)

    patch.setattr(socket, "getaddrinfo", resolve_wildcard)
    patch.setenv("SSL_CERT_FILE", str(certificate))
    patch.setenv("E2B_DOMAIN", f"{DOMAIN}:{server.sockets[0].getsockname()[1]}")


async def relay(from_client, to_client):
    async def copy(reader, writer):
        try:
            while chunk := await reader.read(1 << 16):
                writer.write(chunk)
                await writer.drain()
        except OSError:
            pass
        finally:
            writer.close()

    address = urlsplit(URL)
    from_daemon, to_daemon = await asyncio.open_connection(address.hostname, address.port)
    await asyncio.gather(copy(from_client, to_daemon), copy(from_daemon, to_client))
