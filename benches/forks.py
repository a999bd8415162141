"""Times snapshots, restores and forks of a `data` session, each against a daemon of its own.

    cargo build --profile dist && python3 benches/forks.py target/dist/emberd

It checks every answer, and exits with 1 where a fork or a restore of 10 MB misses its target.
Shared containers need root.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

TARGET_MS = 50
BRANCHES = 100
# Lets the pool make its next spare, which a lone request does not wait for.
PAUSE = 0.3
POOL_FILLS = 8
FRAME = "import numpy, pandas; frame = pandas.DataFrame(numpy.arange({}.0).reshape(-1, 5))"
FIRST_CELL = "int(frame.iloc[-1, -1])"


class Api(http.client.HTTPConnection):
    """HTTP on the daemon's socket."""

    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self._path)

    def ask(self, method: str, route: str, **fields: object) -> Any:
        body = json.dumps(fields) if fields else None
        self.request(method, f"/api/v1/{route}", body, {"Accept": "application/json"})
        response = self.getresponse()
        answer = json.load(response)
        if response.status != 200:
            raise RuntimeError(f"{route}: {answer}")
        return answer


class Session:
    def __init__(self, api: Api, megabytes: int) -> None:
        self._api, self._values = api, megabytes * 1_000_000 // 8
        self._id = api.ask("POST", "sessions", profile="data")["session_id"]
        api.ask("POST", "execute", session_id=self._id, code=FRAME.format(self._values))
        # The pool's other containers would otherwise be importing pandas on the same cores.
        time.sleep(POOL_FILLS)
        self._branches: list[str] = []

    def _first_cell(self, session: str) -> None:
        result = self._api.ask("POST", "execute", session_id=session, code=FIRST_CELL)
        if result["value"] != str(self._values - 1):
            raise RuntimeError(f"a wrong answer: {result}")

    def snapshot(self) -> None:
        self._api.ask("POST", f"sessions/{self._id}/snapshots", name="loaded", replace=True)

    def restore(self) -> None:
        self._api.ask("POST", f"sessions/{self._id}/restore", name="loaded")
        self._first_cell(self._id)

    def fork(self, **options: object) -> None:
        self._branches = self._api.ask("POST", f"sessions/{self._id}/fork", **options)[
            "session_ids"
        ]
        for branch in self._branches:
            self._first_cell(branch)

    def remove_branches(self) -> None:
        while self._branches:
            self._api.ask("DELETE", f"sessions/{self._branches.pop()}")

    def close(self) -> None:
        self._api.ask("DELETE", f"sessions/{self._id}")

    def median_ms(self, work: Callable[[], None], samples: int) -> float:
        times = []
        for _ in range(samples):
            self.remove_branches()
            time.sleep(PAUSE)
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1000


@contextlib.contextmanager
def serve(binary: Path, runtime: str, reuse: str) -> Iterator[Api]:
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("EMBERD_")}
        env.update(
            XDG_CONFIG_HOME=folder,
            EMBERD_SOCKET=f"{folder}/socket",
            EMBERD_STATE_DIR=f"{folder}/state",
            EMBERD_PACKAGES_STORE=str(binary.parents[1] / "test-store"),
            EMBERD_PYTHON=os.environ.get("BENCH_PYTHON", "/usr/bin/python3"),
            EMBERD_RUNTIME=runtime,
            EMBERD_REUSE=reuse,
            EMBERD_MAX_SANDBOXES=str(BRANCHES + 8),
            EMBERD_PORT="0",
            EMBERD_LOG="warn",
        )
        with subprocess.Popen([binary, "serve"], env=env, cwd=folder) as daemon:
            try:
                while subprocess.run([binary, "status"], env=env, capture_output=True).returncode:
                    if daemon.poll() is not None:
                        raise RuntimeError("the daemon did not start")
                    time.sleep(0.1)
                yield Api(env["EMBERD_SOCKET"])
            finally:
                subprocess.run([binary, "stop"], env=env, capture_output=True)


def memory_in_use() -> int:
    """The whole machine's, in bytes, without caches that it would give up."""
    rows = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return (int(rows["MemTotal:"]) - int(rows["MemAvailable:"])) << 10


def measure(api: Api, megabytes: int, samples: int, with_many: bool) -> bool:
    """Prints a line for each case, and returns whether the targets were met."""
    session, is_met = Session(api, megabytes), True
    cases: list[tuple[str, Callable[[], None], bool]] = [
        ("a fork and its first cell", session.fork, True),
        ("a snapshot", session.snapshot, False),
        ("a restore and its first cell", session.restore, True),
        ("a fork of a snapshot and its first cell", lambda: session.fork(snapshot="loaded"), False),
    ]
    for name, work, has_target in cases:
        took = session.median_ms(work, samples)
        is_missed = has_target and megabytes == 10 and took > TARGET_MS
        is_met &= not is_missed
        print(f"  {megabytes} MB, {name}: {took:.0f} ms" + f", over {TARGET_MS}" * is_missed)
    session.remove_branches()
    if with_many:
        time.sleep(PAUSE)
        before = memory_in_use()
        took = session.median_ms(lambda: session.fork(count=BRANCHES), 1)
        each = (memory_in_use() - before) / BRANCHES / 1e6
        name = f"{BRANCHES} forks and their first cells"
        print(f"  {megabytes} MB, {name}: {took:.0f} ms, and {each:.0f} MB each")
        session.remove_branches()
    session.close()
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("emberd", type=lambda path: Path(path).resolve(strict=True))
    parser.add_argument("--runtime", nargs="+", default=["embedded", "docker"])
    parser.add_argument("--reuse", nargs="+", default=["share", "recycle"])
    parser.add_argument("--megabytes", nargs="+", type=int, default=[10, 100])
    parser.add_argument("--samples", type=int, default=11)
    options, verdicts = parser.parse_args(), []
    for runtime in options.runtime:
        for reuse in options.reuse:
            print(f"{runtime}, {reuse}", flush=True)
            with serve(options.emberd, runtime, reuse) as api:
                for megabytes in options.megabytes:
                    # Otherwise each branch is a container, and they would fill the machine.
                    with_many = reuse == "share" and megabytes == 10
                    verdicts.append(measure(api, megabytes, options.samples, with_many))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
