"""Times the alternatives that are driven from Python: one JSON line in, one out.

Usage: peers.py new-kernel | warm-kernel | llm-sandbox IMAGE
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from jupyter_client.manager import KernelManager
from llm_sandbox import SandboxSession
from llm_sandbox.pool import PoolConfig, create_pool_manager

Runner = Callable[[str, ExitStack], str]


def open_kernel(cleanup: ExitStack, **address: str) -> Any:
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


def llm_sandbox(image: str, lifetime: ExitStack) -> Runner:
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


def runner(lifetime: ExitStack) -> Runner:
    if sys.argv[1] == "new-kernel":
        # Kernels that start at once on TCP can pick the same port.
        sockets = lifetime.enter_context(tempfile.TemporaryDirectory()) + "/kernel"
        return lambda code, untimed: execute(
            open_kernel(untimed, transport="ipc", ip=sockets), code
        )
    if sys.argv[1] == "warm-kernel":
        client = open_kernel(lifetime)
        return lambda code, _untimed: execute(client, code)
    return llm_sandbox(sys.argv[2], lifetime)


def main() -> None:
    with ExitStack() as lifetime:
        run = runner(lifetime)
        for line in sys.stdin:
            with ExitStack() as untimed:
                started = time.perf_counter()
                stdout = run(json.loads(line), untimed)
                seconds = time.perf_counter() - started
            print(json.dumps({"seconds": seconds, "stdout": stdout}), flush=True)


if __name__ == "__main__":
    main()
