import os
import socket
import threading
from pathlib import Path

import pytest
from conftest import SOCKET, TCP

import emberd


@pytest.fixture
def answering(tmp_path):
    """Makes a socket that gives one answer, of a kind that a sound daemon would not."""

    def serve(listener, answer):
        with listener, listener.accept()[0] as peer:
            peer.sendall(answer)
            peer.shutdown(socket.SHUT_WR)
            while peer.recv(4096):
                pass

    def start(answer):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        threading.Thread(target=serve, args=(listener, answer), daemon=True).start()
        return tmp_path / "s"

    return start


def test_this_is_the_installed_package_with_its_types():
    assert "site-packages" in Path(emberd.__file__).parts
    assert Path(emberd.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize(
    "variables",
    [
        {"XDG_RUNTIME_DIR": os.environ["XDG_RUNTIME_DIR"]},
        {"EMBERD_SOCKET": SOCKET["socket"], "EMBERD_URL": ""},
        {"EMBERD_URL": TCP["url"] + "/", "EMBERD_API_KEY": TCP["api_key"] + "\r\n"},
    ],
)
def test_the_environment_says_where_the_daemon_is(variables, monkeypatch, tmp_path):
    for name, value in {"XDG_RUNTIME_DIR": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    with emberd.Client() as client:
        assert client.run("print(1)").stdout == "1\n"


def test_a_default_folder_that_others_may_write_is_refused(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    folder = tmp_path / f"emberd-{os.geteuid()}"
    with emberd.Client() as client:
        with pytest.raises(emberd.TransportError, match=f"{folder}/emberd.sock.*emberd serve"):
            client.sessions()
        folder.mkdir(0o700)
        (folder / "emberd.sock").symlink_to(SOCKET["socket"])
        assert client.sessions() == []
        folder.chmod(0o777)
        with pytest.raises(emberd.ForbiddenError, match="another user"):
            client.sessions()


def test_a_bad_key_is_refused_and_never_shown(connect):
    with connect(url=TCP["url"], api_key="wrong") as client, pytest.raises(
        emberd.UnauthorizedError
    ):
        client.run("pass")
    with pytest.raises(ValueError, match="API key") as caught:
        connect(url=TCP["url"], api_key="sec\nret")
    assert "sec" not in str(caught.value)


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (b"502 Bad Gateway\r\n\r\n<html>", "transport"),
        (b"200 OK\r\n\r\n<html>\n", "transport"),
        (b'200 OK\r\n\r\n{"text": "cut', "transport"),
        (b"200 OK\r\ntransfer-encoding: chunked\r\n\r\n3\r\n{}\n\r\n", "transport"),
        (b'200 OK\r\n\r\n{"error": "it broke", "traceback": [], "code": "internal"}\n', "internal"),
    ],
)
def test_a_stream_that_goes_wrong_raises(connect, answering, answer, code):
    client = connect(socket=answering(b"HTTP/1.1 " + answer))
    with client, pytest.raises(emberd.EmberdError) as caught:
        list(client.session("a").stream("pass"))
    assert caught.value.code == code


def test_a_streamed_image_is_decoded(connect, answering):
    answer = b'HTTP/1.1 200 OK\r\n\r\n{"image": "iVBORw==", "format": "png"}\n'
    with connect(socket=answering(answer)) as client:
        assert list(client.session("a").stream("pass")) == [emberd.Image("png", b"\x89PNG")]
