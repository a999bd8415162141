"""Sessions outlast the service's restarts, crashes and upgrades."""

import http.client
import json
import os
import signal
import socket
import threading
import unittest
from pathlib import Path

from machine import PATIENCE, agents, attempt, eventually, sh
from test_install import FIRST, SECOND, SETTINGS, SOCKET, service

SESSIONS = 100
RESTARTS = 20
# A container for each session would not fit in the machine.
DENSE = """
reuse = "share"
profile = "default"
max_sandboxes = 110
memory = "64m"
disk = "4m"
timeout = 120
idle_timeout = 3600
"""


def cell(session: str, code: str) -> dict:
    connection = http.client.HTTPConnection("emberd")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(PATIENCE)
        connection.sock.connect(SOCKET)
        headers = {"Content-Type": "application/json", "Accept": "application/json"}
        body = json.dumps({"session_id": session, "code": code})
        connection.request("POST", "/api/v1/execute", body, headers)
        return json.load(connection.getresponse())


def create(session: str) -> None:
    sh(
        "env",
        f"EMBERD_SOCKET={SOCKET}",
        "/usr/bin/emberd",
        "exec",
        "--create",
        session,
        "--",
        "true",
    )


def kill() -> None:
    before = service("MainPID")
    os.kill(int(before), signal.SIGKILL)
    eventually("it is back", lambda: service("MainPID") not in ("0", before))


class Restart(unittest.TestCase):
    def setUp(self) -> None:
        self.addCleanup(attempt, "dpkg", "--purge", "emberd")
        sh("dpkg", "--install", FIRST)
        SETTINGS.write_text(DENSE + SETTINGS.read_text() + "\n[pool]\nsize = 1\n")
        self.names = [f"s{number}" for number in range(SESSIONS)]
        self.done: dict[str, list[int]] = {name: [] for name in self.names}
        self.is_over = False

    def send_cells(self) -> None:
        number = 0
        while not self.is_over:
            number += 1
            name = self.names[number % SESSIONS]
            try:
                if cell(name, f"cells.append({number})").get("status") == "ok":
                    self.done[name].append(number)
            except (OSError, http.client.HTTPException, ValueError):
                pass

    def answered(self) -> int:
        return sum(map(len, self.done.values()))

    def test_no_session_is_lost_and_nothing_is_left(self) -> None:
        ways = [lambda: sh("env", f"EMBERD_SOCKET={SOCKET}", "/usr/bin/emberd", "restart")]
        if int(sh("systemctl", "--version").split()[1]) >= 254:
            ways += [
                kill,
                lambda: sh("systemctl", "restart", "emberd"),
                lambda: sh("dpkg", "--install", SECOND),
            ]
        for name in self.names:
            create(name)
            cell(
                name,
                f"cells = []; name = {name!r}; print(name, file=open('kept', 'w'), flush=True)",
            )

        load = threading.Thread(target=self.send_cells)
        load.start()
        try:
            for restart in range(RESTARTS):
                enough = self.answered() + 3
                eventually("the load gets through", lambda enough=enough: self.answered() > enough)
                ways[restart % len(ways)]()
        finally:
            self.is_over = True
            load.join()

        for name in self.names:
            found = cell(name, "print(name, open('kept').read().strip(), *cells)")["stdout"].split()
            ran = [int(number) for number in found[2:]]
            self.assertEqual(found[:2], [name, name])
            self.assertEqual(ran, sorted({*ran, *self.done[name]}))
        # The limits still hold in a cgroup that an earlier daemon made.
        self.assertEqual(cell("s0", "x = b'x' * (200 << 20)")["status"], "memory_limit")

        sh("systemctl", "stop", "emberd.service")
        self.assertEqual(agents() + attempt("pgrep", "--exact", "emberd-keeper").stdout.split(), [])
        self.assertEqual([*Path("/sys/fs/cgroup").rglob("emberd-" + "[0-9a-f]" * 12)], [])
