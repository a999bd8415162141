"""The engine, and a daemon's HTTP API, as the tests use them."""

import http.client
import json
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 120


def run(*command, check=True, **options):
    """What the command printed, on both streams."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options
    )
    assert done.returncode == 0 or not check, f"{command}: {done.stdout}"
    return done.stdout.strip()


def docker(*arguments, **options):
    return run("docker", *arguments, cwd=ROOT, **options)


def state(container):
    return json.loads(docker("inspect", "--format", "{{json .State}}", container))


def eventually(what, condition, interval=0.2):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(interval)


def wait_until_healthy(container):
    def is_healthy():
        now = state(container)
        assert now["Running"], docker("logs", container)
        return now["Health"]["Status"] == "healthy"

    eventually(f"{container} is healthy", is_healthy)


class Api:
    def __init__(self, container, key):
        self.address = docker("port", container, "16010")
        self.key = key

    def open(self, method, path, body=None, accept="application/json"):
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE)
        headers = {"Authorization": f"Bearer {self.key}", "Accept": accept, "Connection": "close"}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, f"/api/v1/{path}", body, headers)
        return connection.getresponse()

    def ask(self, method, path, body=None):
        with self.open(method, path, body) as response:
            return response.status, json.load(response)

    def ok(self, method, path, body=None):
        status, answer = self.ask(method, path, body)
        assert status == 200, (status, answer)
        return answer

    def run(self, code, **fields):
        return self.ok("POST", "runs", {"code": code, **fields})

    def cell(self, session, code):
        return self.ask("POST", "execute", {"session_id": session, "code": code})
