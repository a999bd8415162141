import asyncio
import hashlib
import io
import os
from datetime import datetime, timedelta, timezone

import pytest
from conftest import SLEEP, SOCKET, eventually

import emberd

WAIT = "print('waiting'); import time; time.sleep(300)"


def test_a_session_from_start_to_end(client):
    with client.create_session(session_id="a:b@c", idle_timeout=90, memory_mb=128) as session:
        session.execute("x = 21")
        result = session.execute("x * 2")
        assert (result.value, result.state, result.session_created) == ("42", "kept", False)
        [info] = client.sessions()
        assert (info.session_id, info.execution_count) == ("a:b@c", 2)
        assert (info.idle_timeout, info.memory_mb) == (90, 128)
        assert abs(datetime.now(timezone.utc) - session.info().created_at) < timedelta(minutes=5)
        with pytest.raises(emberd.ConflictError):
            client.create_session(session_id=session.id)
    assert client.sessions() == []
    session.close()
    with pytest.raises(emberd.NotFoundError):
        client.session("never-made").info()


def test_a_cell_streams_its_text_and_then_its_result(session):
    *texts, result = session.stream("import sys; print('é\\u2028'); print(2, file=sys.stderr); y")
    assert "".join(it.text for it in texts if it.stream == "stdout") == "é\u2028\n"
    assert "".join(it.text for it in texts if it.stream == "stderr").startswith("2\n")
    assert (result.stdout, result.error.name) == ("é\u2028\n", "NameError")


def test_an_interrupt_ends_a_streaming_cell(session):
    with session.stream(WAIT, timeout=300) as events:
        assert next(events).text.startswith("waiting")
        session.interrupt()
        assert list(events)[-1].status == "cancelled"


def test_closing_a_stream_cancels_its_cell_and_keeps_the_session(session):
    with session.stream(f"x = 1; {WAIT}", timeout=300) as events:
        next(events)
        assert session.info().is_busy
    eventually(lambda: not session.info().is_busy)
    assert session.execute("x").value == "1"


def test_packages_are_installed_or_refused(session):
    assert "six" in session.install("six==1.16.0", timeout=300)
    assert session.execute("import six; six.__version__").value == "'1.16.0'"
    with pytest.raises(emberd.InvalidRequestError, match="--no-such-option"):
        session.install("--no-such-option")


@pytest.mark.parametrize("client", [SOCKET], indirect=True)
def test_odd_names_are_kept(session):
    names = ["a b/c?d#e%41+&.txt", '語\n"\\', "...", "latin-\udce9"]
    for name in names:
        assert session.write_file(name, ascii(name)).path == name
    assert sorted(file.path for file in session.list_files().files) == sorted(names)
    assert session.execute("open(b'latin-\\xe9').read()").ok
    for name in names:
        assert session.read_file(name) == ascii(name).encode()
        session.delete_file(name)
    with pytest.raises(emberd.NotFoundError):
        session.read_file(names[0])


def test_a_name_cannot_lead_to_another_route(client, session):
    for name in ["", ".", "..", "../..", "a/../b"]:
        with pytest.raises(emberd.InvalidRequestError):
            session.delete_file(name)
    with pytest.raises(emberd.EmberdError):
        client.session(f"{session.id}/files").info()
    assert session.info().session_id == session.id


def test_a_large_file_is_streamed_both_ways(session):
    data = os.urandom(3 << 20)
    source = io.BytesIO(b"skipped" + data)
    source.seek(7)
    assert session.write_file("big", source).size == len(data)
    digest = session.execute("import hashlib; hashlib.sha256(open('big', 'rb').read()).hexdigest()")
    assert digest.value == repr(hashlib.sha256(data).hexdigest())
    chunks = list(session.stream_file("big"))
    assert len(chunks) > 1
    assert b"".join(chunks) == data
    assert (session.write_file("empty", b"").size, session.read_file("empty")) == (0, b"")


def test_an_upload_that_fails_says_why_and_changes_nothing(client, session):
    def broken():
        yield b"new"
        raise KeyError("the source broke")

    session.write_file("a", [b"o", b"ld"])
    with pytest.raises(KeyError):
        session.write_file("a", broken())
    assert session.read_file("a") == b"old"
    with pytest.raises(emberd.NotFoundError):
        client.session("never-made").write_file("a", bytes(8 << 20))


def test_a_cell_is_undone(client):
    session = client.create_session(checkpoint=True)
    session.execute("x = 1")
    session.execute("x = 2")
    assert session.undo().state == "rolled_back"
    assert session.execute("x").value == "1"
    session.close()


def test_a_session_is_saved_forked_and_restored(client, session):
    session.execute("x = 1")
    saved = session.snapshot("one")
    assert session.snapshots() == client.snapshots() == [saved]
    assert (saved.session_id, saved.name, saved.keep) == (session.id, "one", False)
    session.execute("x = 2")
    forks = session.fork(2) + session.fork(snapshot="one")
    branches = [client.session(each.id) for each in forks]
    session.restore("one")
    assert [each.execute("x").value for each in [*branches, session]] == ["2", "2", "1", "1"]
    session.delete_snapshot("one")
    with pytest.raises(emberd.NotFoundError):
        session.restore("one")
    for branch in branches:
        branch.close()


def test_tasks_share_an_async_client():
    async def source():
        yield b"a"
        yield b"b"

    async def main():
        async with emberd.AsyncClient() as client, await client.create_session() as session:
            await session.write_file("a", source())
            assert await session.read_file("a") == b"ab"
            cell = asyncio.ensure_future(session.execute(**SLEEP))
            while not cell.done():
                await asyncio.sleep(0.05)
                await session.interrupt()
            assert cell.result().status == "cancelled"

    asyncio.run(main())


def test_a_cell_reads_its_stdin_and_displays(session):
    code = "display({'text/html': input()}, raw=True); display(1); 2"
    result = session.execute(code, stdin="<p>\n")
    shown = [
        ({"text/html": "<p>"}, False),
        ({"text/plain": "1"}, False),
        ({"text/plain": "2"}, True),
    ]
    assert ([(it.data, it.is_result) for it in result.outputs], result.stdout) == (shown, "1\n")
    *displays, last = session.stream(code, stdin="<p>", outputs_only=True)
    assert (displays, last.stdout) == (result.outputs, "")
