"""Times what is driven from Python: one JSON line in, one out.

Usage: peers.py RUNNER [ARGUMENT], with a name from `RUNNERS`. Each runner imports only its own
packages, as its users' programs would.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import Any, Awaitable, Callable, TypeVar

T = TypeVar("T")

Runner = Callable[[str, ExitStack], str]
"""Runs code, and gives what it printed. What it leaves on the stack is not timed."""


class ProgramError(Exception):
    """The message begins with the kind of error, up to a colon."""


def open_kernel(cleanup: ExitStack, **address: str) -> Any:
    from jupyter_client.manager import KernelManager

    manager = KernelManager(**address)
    manager.start_kernel()
    cleanup.callback(manager.shutdown_kernel, now=True)
    client = manager.client()
    client.start_channels()
    cleanup.callback(client.stop_channels)
    client.wait_for_ready(timeout=60)
    return client


def execute(client: Any, code: str) -> str:
    printed = []
    client.execute_interactive(
        code, output_hook=lambda message: printed.append(message["content"].get("text", ""))
    )
    return "".join(printed)


def new_kernel(lifetime: ExitStack) -> Runner:
    # Kernels that start at once on TCP can pick the same port.
    sockets = lifetime.enter_context(tempfile.TemporaryDirectory()) + "/kernel"
    return lambda code, untimed: execute(open_kernel(untimed, transport="ipc", ip=sockets), code)


def warm_kernel(lifetime: ExitStack) -> Runner:
    client = open_kernel(lifetime)
    return lambda code, _untimed: execute(client, code)


def llm_sandbox(lifetime: ExitStack, image: str) -> Runner:
    from llm_sandbox import SandboxSession
    from llm_sandbox.pool import PoolConfig, create_pool_manager

    config = PoolConfig(min_pool_size=1, max_pool_size=1)
    options = {"network_mode": "none", "stop_signal": "SIGKILL"}
    pool = create_pool_manager(
        config=config, image=image, skip_environment_setup=True, runtime_configs=options
    )
    lifetime.callback(pool.close)
    # Its own set-up would need the network, to upgrade pip.
    with SandboxSession(pool=pool) as session:
        session.execute_command("python3 -m venv --without-pip /sandbox/.sandbox-venv")

    def run(code: str, _untimed: ExitStack) -> str:
        with SandboxSession(pool=pool) as session:
            return str(session.run(code).stdout)

    return run


def monty(lifetime: ExitStack) -> Runner:
    from pydantic_monty import CollectString, Monty, MontyError

    pool = lifetime.enter_context(Monty())

    def run(code: str, untimed: ExitStack) -> str:
        printed = CollectString()
        try:
            untimed.enter_context(pool.checkout()).feed_run(code, print_callback=printed)
        except MontyError as error:
            cause = error.exception()
            raise ProgramError(f"{type(cause).__name__}: {cause}") from error
        return str(printed.output)

    return run


def sandlock(_lifetime: ExitStack, python: str) -> Runner:
    from sandlock import Sandbox

    readable = ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev", sys.base_prefix]

    def run(code: str, untimed: ExitStack) -> str:
        sandbox = untimed.enter_context(Sandbox(fs_readable=readable, clean_env=True))
        result = sandbox.run([python, "-c", code])
        if not result.success:
            complaint = result.error or result.stderr.decode().strip() or str(result.reason)
            raise ProgramError(complaint.splitlines()[-1])
        return str(result.stdout.decode())

    return run


def sdk_run(lifetime: ExitStack, socket: str) -> Runner:
    import emberd

    client = lifetime.enter_context(emberd.Client(socket=socket))
    return lambda code, _untimed: client.run(code).stdout


def sdk_cell(lifetime: ExitStack, socket: str) -> Runner:
    import emberd

    client = lifetime.enter_context(emberd.Client(socket=socket))
    session = lifetime.enter_context(client.create_session())
    return lambda code, _untimed: session.execute(code).stdout


def e2b(_lifetime: ExitStack, address: str) -> Runner:
    from e2b_code_interpreter import Sandbox

    url = f"http://{address}"

    def run(code: str, untimed: ExitStack) -> str:
        sandbox = untimed.enter_context(
            Sandbox.create(api_url=url, sandbox_url=url, api_key="e2b_0")
        )
        return "".join(sandbox.run_code(code).logs.stdout)

    return run


def e2b_requests(lifetime: ExitStack, address: str) -> Runner:
    """The two requests that E2B's client makes, without the client."""
    import http.client

    connection = http.client.HTTPConnection(address)
    lifetime.callback(connection.close)

    def ask(method: str, path: str, body: object = None, token: str = "") -> list[Any]:
        connection.request(method, path, json.dumps(body or {}).encode(), {"X-Access-Token": token})
        return [json.loads(line) for line in connection.getresponse().read().splitlines()]

    def run(code: str, untimed: ExitStack) -> str:
        (made,) = ask("POST", "/v2/sandboxes", {"templateID": "code-interpreter-v1"})
        untimed.callback(ask, "DELETE", f"/sandboxes/{made['sandboxID']}")
        lines = ask("POST", "/execute", {"code": code}, made["envdAccessToken"])
        return "".join(line["text"] for line in lines if line["type"] == "stdout")

    return run


def event_loop(lifetime: ExitStack) -> Callable[[Awaitable[T]], T]:
    """Entering the loop for each call is timed, though a real program would already be in it."""
    import asyncio

    loop = asyncio.new_event_loop()
    lifetime.callback(loop.close)
    return loop.run_until_complete


def async_sdk_run(lifetime: ExitStack, socket: str) -> Runner:
    import emberd

    client, wait = emberd.AsyncClient(socket=socket), event_loop(lifetime)
    lifetime.callback(lambda: wait(client.aclose()))
    return lambda code, _untimed: wait(client.run(code)).stdout


def async_sdk_cell(lifetime: ExitStack, socket: str) -> Runner:
    import emberd

    client, wait = emberd.AsyncClient(socket=socket), event_loop(lifetime)
    lifetime.callback(lambda: wait(client.aclose()))
    session = wait(client.create_session())
    lifetime.callback(lambda: wait(session.aclose()))
    return lambda code, _untimed: wait(session.execute(code)).stdout


RUNNERS: dict[str, Callable[..., Runner]] = {
    "new-kernel": new_kernel,
    "warm-kernel": warm_kernel,
    "llm-sandbox": llm_sandbox,
    "monty": monty,
    "sandlock": sandlock,
    "e2b": e2b,
    "e2b-requests": e2b_requests,
    "sdk-run": sdk_run,
    "sdk-cell": sdk_cell,
    "async-sdk-run": async_sdk_run,
    "async-sdk-cell": async_sdk_cell,
}


def answer(run: Runner, code: str) -> dict[str, object]:
    with ExitStack() as untimed:
        started = time.perf_counter()
        try:
            stdout = run(code, untimed)
        except ProgramError as error:
            return {"error": str(error)}
        return {"seconds": time.perf_counter() - started, "stdout": stdout}


def main() -> None:
    with ExitStack() as lifetime:
        run = RUNNERS[sys.argv[1]](lifetime, *sys.argv[2:])
        for line in sys.stdin:
            print(json.dumps(answer(run, json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
