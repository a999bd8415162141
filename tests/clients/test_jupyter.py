"""Jupyter Server's gateway client, AutoGen's executor, and the raw WebSocket."""

import asyncio
import json
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest
import websocket
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock
from autogen_ext.code_executors.docker_jupyter import DockerJupyterCodeExecutor
from autogen_ext.code_executors.docker_jupyter._jupyter_server import JupyterConnectionInfo
from jupyter_server.gateway.gateway_client import GatewayClient
from jupyter_server.gateway.managers import GatewayKernelManager
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect


def test_autogen(url, key, tmp_path):
    async def main():
        address = urlsplit(url)
        server = JupyterConnectionInfo(address.hostname, False, address.port, key)
        async with DockerJupyterCodeExecutor(server, output_dir=tmp_path) as executor:

            async def run(code):
                blocks = [CodeBlock(code, "python")]
                return await executor.execute_code_blocks(blocks, CancellationToken())

            assert (await run("x = 6; print('hi'); x * 7")).output.split() == ["hi", "42"]
            page = await run("display({'text/html': '<b>'}, raw=True)")
            assert page.output_files[0].read_text() == "<b>"
            await executor.restart()
            failed = await run("x")
            assert (failed.exit_code, "NameError" in failed.output) == (1, True)

    asyncio.run(main())


def test_jupyter_servers_own_client(url, key, monkeypatch):
    # It sends its token with every request but this one.
    with_token = partial(websocket.create_connection, header=[f"Authorization: token {key}"])
    monkeypatch.setattr(websocket, "create_connection", with_token)

    async def main():
        GatewayClient.instance(url=url, auth_token=key)
        manager = GatewayKernelManager()
        await manager.start_kernel(kernel_name="python3")
        client = manager.client()
        await client.start_channels()

        async def reply():
            return (await client.get_shell_msg(timeout=30))["content"]

        client.kernel_info()
        assert (await reply())["language_info"]["name"] == "python"
        client.execute("import time; value = 1; print('asleep'); time.sleep(100)")
        client.execute("value = 2")
        while (await client.get_iopub_msg(timeout=30))["msg_type"] != "stream":
            pass
        await manager.interrupt_kernel()
        assert (await reply())["ename"] == "KeyboardInterrupt"
        assert (await reply())["status"] == "aborted"
        client.execute("assert value == 1")
        assert {"status": "ok", "execution_count": 2}.items() <= (await reply()).items()
        client.complete("1 + valu")
        assert {"matches": ["value"], "cursor_start": 4}.items() <= (await reply()).items()
        client.stop_channels()
        await manager.shutdown_kernel()

    asyncio.run(main())


@pytest.fixture
def channels(url, key):
    """With the token in the query, as Open WebUI sends it."""
    kernel = httpx.post(f"{url}/api/kernels", params={"token": key}).json()["id"]
    yield f"{url.replace('http', 'ws')}/api/kernels/{kernel}/channels"
    for status in 204, 404:
        assert httpx.delete(f"{url}/api/kernels/{kernel}?token={key}").status_code == status


def test_a_cells_messages_come_in_jupyters_order(channels, key):
    header = {"msg_id": "mine", "msg_type": "execute_request"}
    with connect(f"{channels}?token={key}") as socket:
        socket.send(json.dumps({"header": header, "content": {"code": "print(1); display(2); 3"}}))
        messages = [json.loads(socket.recv(30)) for _ in range(7)]
    assert {it["parent_header"]["msg_id"] for it in messages} == {"mine"}
    assert [it["msg_type"] for it in messages] == [
        *("status", "execute_input", "stream", "display_data", "execute_result"),
        *("execute_reply", "status"),
    ]
    assert messages[4]["content"] == {
        "data": {"text/plain": "3"},
        "metadata": {},
        "execution_count": 1,
    }


def test_the_socket_needs_the_token_and_says_why_it_closes(channels, url, key):
    with pytest.raises(InvalidStatus, match="401"):
        connect(f"{channels}?token=wrong")
    assert httpx.get(f"{url}/api/v1/sessions?token={key}").status_code == 401
    with connect(f"{channels}?token={key}") as socket:
        socket.send("{")
        with pytest.raises(ConnectionClosedError, match="malformed JSON"):
            socket.recv(30)
