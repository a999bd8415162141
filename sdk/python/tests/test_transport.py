"""The clients' own HTTP, and what importing the package costs."""

import asyncio
import base64
import multiprocessing
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
from conftest import SLEEP, SOCKET, TCP, eventually, sandboxes

import emberd
from emberd import _http, _progress

NO_SESSIONS = b'{"sessions": {}}'
LENGTH = b"HTTP/1.1 200 OK\r\nContent-Length: 16\r\n"
CHUNKED = (
    b"HTTP/1.1 200\r\nTransfer-Encoding: Chunked\r\n\r\n"
    b'D;a=b\r\n{"sessions": \r\n3\r\n{}}\r\n0\r\nTrailer: x\r\n\r\n'
)


@pytest.fixture
def serve():
    """Starts a loopback server that gives each request the same bytes, and keeps the requests."""
    servers = []

    def start(answer, tls=None):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self):
                server.requests.append((self.client_address, self.path, self.headers, self.request))
                self.wfile.write(answer)

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return f"127.0.0.1:{server.server_port}", server.requests

    yield start
    for server in servers:
        server.shutdown()
        server.socket.close()


def new_modules(code):
    program = f"import sys; old = set(sys.modules); {code}; print(*set(sys.modules) - old)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_nothing_is_imported_before_it_is_needed():
    assert new_modules("import emberd") == {"emberd"}
    used = new_modules(f"import emberd; emberd.Client(**{SOCKET}).run('pass')")
    assert "emberd._sync" in used
    assert not used & {"httpx", "asyncio", "ssl", "http.client", "subprocess"}
    later = new_modules(f"import emberd; emberd.AsyncClient(**{SOCKET})")
    assert "emberd._async" in later
    assert not later & {"httpx", "certifi"}


def test_every_name_can_be_had():
    for name in emberd.__all__:
        assert getattr(emberd, name) is not None and name in dir(emberd)
    assert emberd.run.__module__ == "emberd._default_client"
    assert not hasattr(emberd, "httpx")


@pytest.mark.parametrize(
    ("answer", "connections"),
    [
        (LENGTH + b"\r\n" + NO_SESSIONS, 1),
        (LENGTH + b"Connection: Close\r\n\r\n" + NO_SESSIONS, 2),
        (b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + LENGTH + b"\r\n" + NO_SESSIONS, 1),
        (b"HTTP/1.1 200 OK\nContent-Length: 16\n\n" + NO_SESSIONS, 1),
        (CHUNKED, 1),
    ],
)
def test_a_proxys_answers_are_read(connect, serve, answer, connections):
    address, requests = serve(answer)
    with connect(url=f"http://{address}") as client:
        assert client.sessions() == client.sessions() == []
    assert len({peer for peer, *_ in requests}) == connections
    for size in range(1, len(answer)):
        reader = _http.Answer()
        pieces = [reader.feed(answer[at : at + size]) for at in range(0, len(answer), size)]
        assert (reader.status, b"".join(pieces), reader.is_whole) == (200, NO_SESSIONS, True)


@pytest.mark.parametrize("answer", [LENGTH + b"\r\n" + NO_SESSIONS, CHUNKED])
def test_an_answer_that_ends_early_is_broken(answer):
    for size in range(1, len(answer)):
        reader = _http.Answer()
        reader.feed(answer[:size])
        with pytest.raises(_http.BrokenAnswerError):
            reader.feed(b"")


def test_bytes_after_an_answer_are_not_the_next_answer(connect, serve):
    address, requests = serve(LENGTH + b"\r\n" + NO_SESSIONS + b"HTTP/1.1 500\r\n\r\n")
    with connect(url=f"http://{address}") as client:
        assert client.sessions() == client.sessions() == []
    assert len({peer for peer, *_ in requests}) == 2


@pytest.mark.parametrize(
    "answer",
    [
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 OK\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nlonger\r\n",
        b"HTTP/1.1 200 OK\r\n" + b"Name: value\r\n" * 10_000,
    ],
    ids=["not HTTP", "no status", "negative length", "long chunk", "endless headers"],
)
def test_a_malformed_answer_is_a_transport_error(connect, serve, answer):
    address, _ = serve(answer)
    with connect(url=f"http://{address}") as client, pytest.raises(emberd.TransportError):
        client.session("a").read_file("b")


@pytest.mark.parametrize("url", ["localhost:1", "ftp://127.0.0.1:1", "http://"])
def test_a_url_that_is_not_http_is_a_transport_error(connect, url):
    with connect(url=url) as client, pytest.raises(emberd.TransportError):
        client.sessions()


def test_a_connection_that_the_server_has_closed_is_not_used(connect, serve):
    address, requests = serve(LENGTH + b"\r\n" + NO_SESSIONS)
    with connect(url=f"http://{address}") as client:
        client.sessions()
        requests[0][3].shutdown(socket.SHUT_RDWR)
        assert client.sessions() == []


def test_a_urls_path_and_login_are_sent(connect, serve):
    address, requests = serve(LENGTH + b"\r\n" + NO_SESSIONS)
    with connect(url=f"http://me:p%40ss@{address}/behind a/proxy/") as client:
        client.sessions()
    [(_, path, headers, _)] = requests
    assert path == "/behind%20a/proxy/api/v1/sessions"
    assert headers["Host"] == address
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_https_checks_the_certificate(connect, serve, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    address, _ = serve(LENGTH + b"\r\n" + NO_SESSIONS, tls)
    refused = pytest.raises(emberd.TransportError, match="CERTIFICATE_VERIFY_FAILED")
    with connect(url=f"https://{address}") as client, refused:
        client.sessions()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with connect(url=f"https://{address}") as client:
        assert client.sessions() == client.sessions() == []


def test_an_uploads_own_error_is_raised_as_it_is(session):
    def failing():
        yield b"some"
        raise FileNotFoundError("the caller's")

    with pytest.raises(FileNotFoundError, match="the caller's"):
        session.write_file("a", failing())
    assert session.write_file("a", [b"a", b"", b"b"]).size == 2


def test_a_closed_client_refuses(connect):
    with connect(**SOCKET) as client:
        client.sessions()
    with pytest.raises(RuntimeError, match="closed"):
        client.sessions()


def test_closing_a_client_cancels_another_threads_run():
    eventually(lambda: sandboxes() == 0)
    with ThreadPoolExecutor() as threads, emberd.Client(**SOCKET) as client:
        waiting = threads.submit(client.run, **SLEEP)
        eventually(lambda: sandboxes() == 1)
    assert isinstance(waiting.exception(), emberd.TransportError)
    eventually(lambda: sandboxes() == 0)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("where", [SOCKET, TCP], ids=["socket", "tcp"])
def test_each_event_loop_runs_and_cancels(backend, where):
    async def until_sandboxes(count):
        await anyio.to_thread.run_sync(eventually, lambda: sandboxes() == count)

    async def main():
        async with emberd.AsyncClient(**where) as client:

            async def sleep():
                with pytest.raises(emberd.TransportError):
                    await client.run(**SLEEP)

            await until_sandboxes(0)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(sleep)
                await until_sandboxes(1)
                tasks.cancel_scope.cancel()
            await until_sandboxes(0)
            assert (await client.run("print(1)")).stdout == "1\n"

            await until_sandboxes(0)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(sleep)
                await until_sandboxes(1)
                await client.aclose()
            await until_sandboxes(0)

    anyio.run(main, backend=backend)


def test_tasks_that_share_a_client_get_their_own_answers():
    async def main():
        async with emberd.AsyncClient(**SOCKET) as client:
            results = await asyncio.gather(*(client.run(f"print({n})") for n in range(20)))
        return [int(result.stdout) for result in results]

    assert asyncio.run(main()) == list(range(20))


def echo(number):
    return int(emberd.run(f"print({number})").stdout)


def test_forked_workers_do_not_share_their_parents_connection():
    assert echo(-1) == -1
    with multiprocessing.get_context("fork").Pool(4) as workers:
        assert workers.map(echo, range(20), chunksize=1) == list(range(20))
    assert echo(-2) == -2


def test_a_person_who_waits_for_a_build_sees_each_step(capsys):
    answers = iter([False, False, False, False, True])
    steps = iter([[], ["resolving"], ["resolving"], ["unpacking"]])
    _progress.show(lambda _: next(answers), lambda: next(steps))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[-1] for line in lines] == ["resolving", "unpacking"]


def test_a_slow_run_shows_no_progress(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "is_watched", lambda: True)
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.01)
    with emberd.Client(**SOCKET) as client:
        assert client.run("import time; time.sleep(0.2); print(1)").stdout == "1\n"
    assert capsys.readouterr().err == ""
