import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import SLEEP, SOCKET, TCP, eventually, sandboxes

import emberd


def test_a_run_gets_all_of_its_input(client):
    result = client.run(
        "import os, sys\n"
        "print(input(), sys.argv[1:], os.environ['A'], open('in/é.txt').read())\n"
        "open('copy', 'wb').write(open('raw', 'rb').read()); open('empty', 'w')",
        stdin="hi\n",
        args=("-v", "a b"),
        env={"A": "1"},
        files={"in/é.txt": "語", "raw": b"\xff\x00"},
    )
    assert (result.ok, result.exit_code, result.stdout) == (True, 0, "hi ['-v', 'a b'] 1 語\n")
    assert set(result.files) == {emberd.File("copy", 2, b"\xff\x00"), emberd.File("empty", 0, b"")}
    assert result.usage.wall_ms > 0


def test_what_a_program_does_is_a_result(client):
    result = client.run("import os; os.write(1, b'\\xff'); 1 / 0")
    assert (result.ok, result.status, result.error.name) == (False, "error", "ZeroDivisionError")
    assert (result.stdout, result.stdout_bytes) == ("\ufffd", b"\xff")

    result = client.run("while True: pass", timeout=0.05)
    assert (result.status, [hit.limit for hit in result.limits_hit]) == ("timeout", ["time"])


def test_a_refusal_has_the_daemons_code_and_message(client):
    with pytest.raises(emberd.InvalidRequestError, match="`timeout` must be more than 0") as caught:
        client.run("pass", timeout=-1)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.http_status, str(error)) == (
        "invalid_request",
        400,
        str(caught.value),
    )
    with pytest.raises(emberd.InvalidRequestError, match="timout"):
        client.run("pass", timout=1)


def test_one_bad_run_does_not_lose_a_batch(client):
    runs = [
        "print(1)",
        {"code": "pass", "timeout": -1},
        {"code": "import a", "files": {"a.py": "x"}},
    ]
    items = {item.index: item for item in client.batch(runs)}
    assert (items[0].result.stdout, items[2].result.error.name) == ("1\n", "NameError")
    with pytest.raises(emberd.InvalidRequestError, match="timeout"):
        _ = items[1].result


def test_a_batch_is_split_only_at_newlines(client):
    inputs = ["a\u2028b\x85c\n", "語" * 100_000, ""]
    items = client.batch_inputs("import sys; sys.stdout.write(sys.stdin.read())", iter(inputs))
    assert {item.index: item.result.stdout for item in items} == dict(enumerate(inputs))
    with pytest.raises(TypeError, match="one string"):
        client.batch("print(1)")


def test_a_batch_can_stop_at_its_first_failure(client):
    items = client.batch(["1 / 0", SLEEP], stop_on_failure=True)
    assert [(item.index, item.result.status) for item in items] == [(0, "error")]


def test_closing_a_batch_cancels_the_rest(client):
    with client.batch(["pass", SLEEP]) as items:
        assert next(items).index == 0
        eventually(lambda: sandboxes() == 1)
    # An event loop closes a socket only when it next turns.
    client.sessions()
    eventually(lambda: sandboxes() == 0)


def test_cancelling_a_task_cancels_its_run():
    async def main():
        async with emberd.AsyncClient(**SOCKET) as client:
            task = asyncio.ensure_future(client.run(**SLEEP))
            in_thread = asyncio.get_running_loop().run_in_executor
            await in_thread(None, eventually, lambda: sandboxes() == 1)
            task.cancel()
            await in_thread(None, eventually, lambda: sandboxes() == 0)

    asyncio.run(main())


def test_a_silent_run_outlasts_the_five_seconds_of_an_idle_connection():
    code = "import time; time.sleep(5.2)"

    async def awaited():
        async with emberd.AsyncClient(**TCP) as client:
            return await client.run(code)

    with emberd.Client(**SOCKET) as client, ThreadPoolExecutor() as threads:
        blocking = threads.submit(client.run, code)
        assert asyncio.run(awaited()).ok
        assert blocking.result().ok
