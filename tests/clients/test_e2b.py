"""E2B's own packages, in the current version and in the one that openai-agents pins."""

import asyncio
import io
import time
import uuid

import e2b
import httpx
import pytest
from e2b import CommandExitException, FileType, PtySize, SandboxException, SandboxQuery
from e2b_code_interpreter import AsyncSandbox, Sandbox


@pytest.fixture
def sandbox():
    with Sandbox.create(envs={"GREETING": "hello"}) as made:
        yield made


@pytest.fixture(scope="module")
def shared():
    with Sandbox.create() as made:
        yield made


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_cell_has_its_output_result_error_and_variables(sandbox):
    streamed = []
    code = (
        "import os, sys\nprint('é'); print('bad', file=sys.stderr); x = os.environ['GREETING']; x"
    )
    first = sandbox.run_code(code, on_stdout=lambda it: streamed.append(it.line))
    assert (first.text, first.logs.stderr, streamed) == ("hello", ["bad\n"], ["é\n"])
    failed = sandbox.run_code("x + 1")
    assert (failed.error.name, failed.execution_count) == ("TypeError", 2)
    assert "x + 1" in failed.error.traceback
    assert sandbox.run_code("{'a': [x]}").results[0].json == {"a": ["hello"]}
    variable = "os.environ['GREETING']"
    assert sandbox.run_code(variable, envs={"GREETING": "it's"}).text == "it's"
    assert sandbox.run_code(variable).text == "hello"


def test_a_dead_interpreter_is_an_error_that_says_what_was_lost(sandbox):
    assert "variables are gone" in sandbox.run_code("import os; os.abort()").error.value
    assert sandbox.run_code("import os; os.getcwd()").text == "/home/user"


def test_a_client_that_gives_up_interrupts_its_cell(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("import time; x = 1; time.sleep(200)", timeout=1)
    assert sandbox.run_code("x", timeout=30).text == "1"


def test_contexts_share_files_and_nothing_else(sandbox):
    sandbox.run_code("import json, os; json.mark = x = 1; os.environ['A'] = 'b'; os.mkdir('sub')")
    context = sandbox.create_code_context(cwd="sub")
    look = (
        "import json, os; y = 2; [os.getcwd(), 'x' in dir(), hasattr(json, 'mark'), os.getenv('A')]"
    )
    seen = sandbox.run_code(look, context=context)
    assert seen.results[0].json == ["/home/user/sub", False, False, None]
    assert sandbox.run_code("y, os.environ['GREETING']", context=context).text == "(2, 'hello')"
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("while True: pass", context=context, timeout=1)
    assert sandbox.run_code("y", context=context).text == "2"

    sandbox.restart_code_context(context)
    assert sandbox.run_code("y", context=context).error.name == "NameError"
    assert (
        sandbox.run_code("import os; os.abort()", context=context).error.name == "InterpreterEnded"
    )
    assert sandbox.run_code("x").text == "1"
    assert [it.id for it in sandbox.list_code_contexts()] == ["default", context.id]
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)


def test_tables_and_charts_have_their_data():
    with Sandbox.create("data", request_timeout=600) as sandbox:
        table = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1.5, None]})").results[0]
        assert table.data == {"a": [1.5, None]}
        assert "<table" in table.html

        def chart(drawing):
            code = f"import matplotlib.pyplot as plt\n{drawing}\nplt.show()"
            (result,) = sandbox.run_code(code).results
            assert result.png
            return result.chart

        bars = chart("plt.barh(['p', 'q'], [3, 4], label='n'); plt.xlabel('Mass (kg)')")
        assert [(it.label, it.group, it.value) for it in bars.elements] == [
            ("p", "n", 3),
            ("q", "n", 4),
        ]
        assert bars.y_unit == "kg"
        line = chart("plt.plot(['a', 'b'], [1, 2]); plt.axhline(0); plt.savefig('a.png')")
        assert [it.points for it in line.elements] == [[("a", 1), ("b", 2)]]
        (box,) = chart("plt.boxplot([1, 2, 3, 4, 50], patch_artist=True)").elements
        assert (box.min, box.median, box.max, box.outliers) == (1, 3, 4, [50])
        assert [it.angle for it in chart("plt.pie([1, 3])").elements] == [90, 270]
        assert chart("plt.imshow([[1]])").type == "unknown"


def test_commands(shared):
    done = shared.commands.run("pwd; echo ~ $A; python -c 'print(1)' >&2", envs={"A": "b"})
    assert (done.stdout, done.stderr) == ("/home/user\n/home/user b\n", "1\n")
    with pytest.raises(CommandExitException) as failed:
        shared.commands.run("exit 3")
    assert failed.value.exit_code == 3
    with pytest.raises(e2b.TimeoutException):
        shared.commands.run("sleep 100", timeout=1)
    assert len(shared.commands.run("head -c 5000000 /dev/zero").stdout) == 5_000_000


def test_a_background_command_takes_input_and_can_be_found_again(shared):
    cat = shared.commands.run("cat", background=True, stdin=True)
    cat.disconnect()
    again = shared.commands.connect(cat.pid)
    shared.commands.send_stdin(cat.pid, "a\n")
    if hasattr(shared.commands, "stream_input"):
        shared.commands.stream_input(cat.pid, ["b", b"\n"])
    else:
        shared.commands.send_stdin(cat.pid, "b\n")
    shared.commands.close_stdin(cat.pid)
    assert again.wait().stdout == "a\nb\n"

    sleep = shared.commands.run("sleep 100", background=True)
    assert sleep.pid in [it.pid for it in shared.commands.list()]
    assert [shared.commands.kill(sleep.pid) for _ in range(2)] == [True, False]


def test_pip_in_a_command_installs_for_cells_too(sandbox):
    sandbox.commands.run("pip install -q six", timeout=300)
    assert sandbox.run_code("import six; six.PY3").text == "True"


def test_a_terminal(shared):
    terminal, shown = shared.pty.create(PtySize(rows=24, cols=80)), []
    shared.pty.resize(terminal.pid, PtySize(rows=33, cols=111))
    shared.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"33 111" in b"".join(shown)


def test_files(shared):
    files, data = shared.files, bytes(range(256)) * 4000
    assert files.write("a/b é.bin", io.BytesIO(data), gzip=True).path == "/home/user/a/b é.bin"
    files.write_files([{"path": "a/c", "data": "c"}, {"path": "/tmp/d", "data": b"d"}])
    assert files.read("~/a/b é.bin", format="bytes") == data
    assert shared.run_code("open('a/c').read() + open('/tmp/d').read()").text == "cd"
    assert [files.make_dir("a/e/f") for _ in range(2)] == [True, False]
    listed = [(it.name, it.type) for it in files.list("a")]
    assert listed == [("b é.bin", FileType.FILE), ("c", FileType.FILE), ("e", FileType.DIR)]
    moved = files.rename("a/c", "/tmp/c")
    assert (moved.size, moved.permissions, moved.owner) == (1, "-rw-r--r--", "user")
    with pytest.raises(e2b.InvalidArgumentException):
        files.remove("")
    files.remove("a")
    assert not files.exists("a")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("a/c")
    with pytest.raises(SandboxException, match="permission denied"):
        files.write("/etc/x", "")


def test_the_home_is_as_confined_as_the_working_directory(shared):
    shared.commands.run("echo 1 > ~/both && test -f /sandbox/both && ! mkdir /home/other")
    with Sandbox.create() as other:
        assert other.files.list("/home/user") == []


def test_a_watch_sees_uploads_and_new_folders(shared):
    shared.files.make_dir("watched")
    watch = shared.files.watch_dir("watched", recursive=True)

    def seen():
        return [(it.type.value, it.name) for it in watch.get_new_events()]

    shared.files.write("watched/a", "1")
    assert seen() == [("create", "a"), ("chmod", "a"), ("write", "a")]
    shared.files.write("watched/a", "2")
    assert seen() == [("write", "a")]
    shared.commands.run("cd watched; mkdir -p b/c; echo > b/c/d; mv a e; rm e")
    assert {("write", "b/c/d"), ("rename", "a"), ("create", "e"), ("remove", "e")} <= set(seen())
    watch.stop()
    with pytest.raises(e2b.FileNotFoundException):
        shared.files.watch_dir("missing")


def test_a_signed_url_gives_one_file_and_never_as_a_page(shared):
    shared.files.write("page.html", "<script>")
    url = shared.download_url("page.html", use_signature_expiration=60)
    page = httpx.get(url)
    assert (page.text, page.headers["content-type"]) == ("<script>", "application/octet-stream")
    assert httpx.get(url.replace("page.html", "other")).status_code == 401
    assert httpx.post(url, content=b"changed").status_code == 401
    expired = shared.download_url("page.html", use_signature_expiration=-9)
    assert httpx.get(expired).status_code == 401
    httpx.post(shared.upload_url("up"), files={"file": ("elsewhere", b"1")}).raise_for_status()
    assert (shared.files.read("up"), shared.files.exists("elsewhere")) == ("1", False)


def test_a_token_opens_its_own_sandbox_and_nothing_else(shared, url):
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_00")
    token = shared._envd_access_token
    with Sandbox.create() as other:
        forged = token.replace(shared.sandbox_id, other.sandbox_id)
        for offered, status in (token, 200), (forged, 401), ("", 401):
            assert (
                httpx.get(f"{url}/contexts", headers={"X-Access-Token": offered}).status_code
                == status
            )
    for route in "/v2/sandboxes", "/api/v1/sessions":
        headers = {"X-Access-Token": token, "X-API-Key": token}
        assert httpx.get(url + route, headers=headers).status_code == 401


def test_a_pause_freezes_its_processes_and_keeps_its_variables(sandbox):
    sandbox.run_code("x = 1")
    sandbox.commands.run("while sleep 0.05; do date +%s.%N >> ticks; done", background=True)
    eventually(lambda: sandbox.files.exists("ticks"))
    sandbox.pause()
    paused_at = time.time()
    assert (sandbox.is_running(), sandbox.get_info().state) == (False, "paused")
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("x")
    time.sleep(1)
    resumed_at = time.time()
    again = Sandbox.connect(sandbox.sandbox_id)
    assert again.run_code("x").text == "1"
    eventually(lambda: float(again.files.read("ticks").split()[-1]) > resumed_at)
    assert not [
        it for it in again.files.read("ticks").split() if paused_at < float(it) < resumed_at
    ]


def test_at_its_timeout_it_ends_or_pauses_however_busy_it_is(sandbox):
    sandbox.set_timeout(1)
    with pytest.raises(e2b.TimeoutException, match="killed"):
        sandbox.run_code("while True: pass")
    assert (sandbox.is_running(), sandbox.kill()) == (False, False)
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as lasting:
        lasting.run_code("x = 1")
        lasting.set_timeout(0)
        eventually(lambda: lasting.get_info().state == "paused")
        assert lasting.run_code("x").text == "1"


def test_an_open_watch_does_not_resume_a_paused_sandbox():
    async def main():
        lifecycle = {"on_timeout": "pause", "auto_resume": True}
        async with await AsyncSandbox.create(lifecycle=lifecycle) as sandbox:
            ended = asyncio.Queue()
            await sandbox.files.watch_dir("/tmp", print, on_exit=ended.put_nowait)
            await sandbox.commands.run("true")
            await sandbox.pause()
            assert "paused" in str(await asyncio.wait_for(ended.get(), 20))
            assert (await sandbox.get_info()).state == "paused"

    asyncio.run(main())


def test_listing_by_metadata_a_page_at_a_time():
    metadata = {"a b&c": f"=%é{uuid.uuid4()}"}
    with Sandbox.create(metadata=metadata) as older, Sandbox.create(metadata=metadata) as newer:
        pages = Sandbox.list(SandboxQuery(metadata=metadata), limit=1)
        found = pages.next_items() + pages.next_items()
        assert [it.sandbox_id for it in found] == [newer.sandbox_id, older.sandbox_id]
        assert (found[0].metadata, pages.has_next) == (metadata, False)
        (now,) = older.get_metrics()
        assert 0 <= now.mem_used < now.mem_total


def test_a_snapshot_outlives_its_sandbox_and_is_a_template():
    name = uuid.uuid4().hex
    with Sandbox.create(metadata={"of": "parent"}) as parent:
        parent.run_code("x = 1")
        parent.files.write("kept.txt", "a")
        snapshot = parent.create_snapshot(name=name)
        unnamed = parent.create_snapshot()
    assert (snapshot.names, unnamed.names) == ([name], [])
    pages = Sandbox.list_snapshots(sandbox_id=parent.sandbox_id, limit=1)
    assert [pages.next_items(), pages.next_items()] == [[unnamed], [snapshot]]
    assert not pages.has_next
    for template in snapshot.snapshot_id, name:
        with Sandbox.create(template, metadata={"own": "yes"}) as copy:
            assert copy.run_code("x += 1; x, open('/home/user/kept.txt').read()").text == "(2, 'a')"
            assert copy.get_info().metadata == {"own": "yes"}
    with pytest.raises(SandboxException, match="keeps its `envs`"):
        Sandbox.create(name, envs={"A": "1"})
    ids = [unnamed.snapshot_id, snapshot.snapshot_id, snapshot.snapshot_id]
    assert [Sandbox.delete_snapshot(it) for it in ids] == [True, True, False]


@pytest.mark.skipif(not hasattr(Sandbox, "fork"), reason="the older client has no forks")
def test_forks_go_their_own_ways(sandbox):
    sandbox.run_code("x = [0]")
    for number, fork in enumerate(sandbox.fork(count=2, timeout=60), 1):
        with fork:
            assert fork.run_code(f"x.append({number}); x").text == f"[0, {number}]"
    assert sandbox.run_code("x").text == "[0]"


def test_what_emberd_cannot_give_is_refused_with_the_cause(shared):
    for attempt, cause in [
        (lambda: shared.commands.run("id", user="root"), "no root"),
        (lambda: shared.files.read("/etc/passwd", user="root"), "no root"),
        (lambda: shared.files.list("/", user="root"), "no root"),
        (lambda: shared.run_code("1", language="js"), "only Python"),
        (lambda: Sandbox.create("no-such-template"), "no profile"),
        (lambda: Sandbox.create(network={"allow_out": ["127.0.0.1"]}), "its profile"),
    ]:
        with pytest.raises(SandboxException, match=cause):
            attempt()
    with pytest.raises(e2b.BuildException, match="builds no templates"):
        e2b.Template.build(e2b.Template().from_python_image("3"), "mine")


def test_the_async_client():
    async def main():
        async with await AsyncSandbox.create() as sandbox:
            changes, printed = asyncio.Queue(), []
            watch = await sandbox.files.watch_dir("/home/user", changes.put_nowait)
            await sandbox.files.write("a.txt", "text")
            assert (await asyncio.wait_for(changes.get(), 20)).name == "a.txt"
            await watch.stop()
            await sandbox.commands.run("cat a.txt", on_stdout=printed.append)
            assert printed == ["text"]
            assert (await sandbox.run_code("open('a.txt').read()")).text == "text"
            # More than a sandbox may have at once, so each has to end with its stream.
            for _ in range(20):
                await (await sandbox.files.watch_dir("/tmp", changes.put_nowait)).stop()
            sleeping = await sandbox.commands.run("sleep 100", background=True)
        with pytest.raises(e2b.TimeoutException, match="killed"):
            await sleeping.wait()

    asyncio.run(main())
