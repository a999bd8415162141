"""Each profile of compose.yaml, with a copy of .env.example."""

import json
import os
import re
import shutil
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kit import ROOT, Api, docker, eventually, run, wait_until_healthy

KEY = "the-clients-key"
CLIENTS = 6


class Project:
    """A copy of the files that Compose reads, brought up until the `test` ends."""

    def __init__(self, test, *profile):
        self.folder = Path(test.enterContext(tempfile.TemporaryDirectory(prefix="emberd-test-")))
        self.options = ["--project-name", self.folder.name.strip("_-"), *profile]
        shutil.copy(ROOT / "compose.yaml", self.folder)
        shutil.copytree(ROOT / "deploy", self.folder / "deploy")
        settings = {
            "EMBERD_API_KEY": KEY,
            "EMBERD_REPLICAS_SECRET": os.urandom(32).hex(),
            "EMBERD_PROFILE": "default",
            "PUBLISH": "127.0.0.1:",
            "SIBLINGS_DIR": self.folder / "siblings",
        }
        lines = "".join(f"{name}={value}\n" for name, value in settings.items())
        (self.folder / ".env").write_text((ROOT / ".env.example").read_text() + lines)
        test.addCleanup(self.compose, "down", "--volumes")
        test.addCleanup(self.show_warnings)
        self.compose("up", "--no-build", "--pull", "never", "--wait")

    def compose(self, *arguments):
        return run(os.environ["COMPOSE"], *self.options, *arguments, cwd=self.folder)

    def show_warnings(self):
        lines = self.compose("logs").splitlines()
        usual = "INFO|without cgroups|while connecting to upstream|^[^|]*[|] *$"
        unusual = [line for line in lines if not re.search(usual, line)]
        print(*unusual[-12:], sep="\n", flush=True)

    def containers(self, *service):
        return self.compose("ps", "--quiet", *service).split()

    def api(self, service):
        (container,) = self.containers(service)
        api = Api(container, KEY)

        def is_ready():
            try:
                return api.ask("GET", "ready")[0] == 200
            except OSError:
                return False

        eventually("it is ready", is_ready)
        return api


class Load:
    """Clients that each send one run after another, and keep every answer that is wrong."""

    def __init__(self, api):
        self.api, self.passed, self.failed = api, [], []
        self.over = threading.Event()
        self.clients = [threading.Thread(target=self.drive) for _ in range(CLIENTS)]

    def __enter__(self):
        for client in self.clients:
            client.start()
        self.go_on()
        return self

    def __exit__(self, *_):
        self.over.set()
        for client in self.clients:
            client.join()
        print(f"{len(self.passed)} runs passed, {len(self.failed)} failed", end=" ", flush=True)

    def go_on(self):
        goal = len(self.passed) + 20 * CLIENTS
        eventually("more runs pass", lambda: len(self.passed) >= goal)

    def drive(self):
        while not self.over.is_set():
            began = time.monotonic()
            code = f"import time; time.sleep(0.05); print({began})"
            try:
                status, answer = self.api.ask("POST", "runs", {"code": code})
            except (OSError, ValueError) as error:
                status, answer = None, {"error": error}
            is_right = answer.get("stdout") == f"{began}\n"
            (self.passed if is_right else self.failed).append((began, status, answer))


class Alone(unittest.TestCase):
    def test_by_default_there_is_one_replica(self):
        project = Project(self)
        self.assertEqual(len(project.containers()), 1)
        self.assertEqual(project.api("emberd").run("print(6 * 7)")["stdout"], "42\n")

    def test_siblings_are_containers_of_the_engine(self):
        project = Project(self, "--profile", "siblings")
        api = project.api("siblings")
        probe = "import os; print(os.path.exists('/var/run/docker.sock'))"
        self.assertEqual(api.run(probe)["stdout"], "False\n")
        self.assertIs(api.ok("GET", "health")["docker_status"], True)
        (identity,) = project.folder.glob("siblings/daemons/*/id")
        ours = ["ps", "--all", "--quiet", f"--filter=label=emberd.daemon={identity.read_text()}"]
        self.assertTrue(docker(*ours))
        project.compose("stop")
        self.assertEqual(docker(*ours), "")


class Production(unittest.TestCase):
    def setUp(self):
        project = Project(self, "--profile", "production")
        self.api, self.replicas = project.api("nginx"), project.containers("replica")
        self.assertEqual(len(self.replicas), 3)

    def sessions_on_every_replica(self):
        """An id for each replica, by the replica's name."""
        sessions = {}

        def add():
            session = self.api.ok("POST", "sessions")["session_id"]
            if sessions.setdefault(session.split(".")[1], session) != session:
                self.api.ok("DELETE", f"sessions/{session}")
            return len(sessions) == len(self.replicas)

        eventually("each replica has a session", add)
        return sessions

    def test_streams_files_and_commands_pass_through(self):
        data = os.urandom(20 << 20)
        wait = "import os, time; os.write(1, b'a')\nwhile not os.path.exists('go'): time.sleep(.01)"
        for session in [*self.sessions_on_every_replica().values(), "chosen"]:
            cell = {"session_id": session, "code": wait}
            with self.api.open("POST", "execute", cell, "application/x-ndjson") as lines:
                self.assertEqual(json.loads(lines.readline())["text"], "a")
                self.api.ok("PUT", f"sessions/{session}/files/go", data)
                self.assertEqual(json.loads(lines.readline())["result"]["status"], "ok")
            with self.api.open("GET", f"sessions/{session}/files/go") as file:
                self.assertTrue(file.read() == data)
        self.assertEqual(self.api.ok("GET", "sessions")["total"], 4)

        repl = [os.environ["EMBERD"], "--url", f"http://{self.api.address}", "repl"]
        said = run(*repl, "--profile=default", input="x = 6\nx * 7\n", env={"EMBERD_API_KEY": KEY})
        self.assertEqual(said, "42")

    def test_with_no_replica_left_the_answer_says_so(self):
        docker("kill", *self.replicas)
        status, answer = self.api.ask("POST", "runs", {"code": "1"})
        self.assertEqual(status, 502)
        self.assertIn("no replica answered", answer["error"]["message"])

    def test_no_run_fails_in_a_rolling_restart(self):
        slow = "import time; time.sleep(8); print('finished')"
        with Load(self.api) as load, ThreadPoolExecutor() as background:
            for replica in self.replicas:
                direct = ["exec", replica, "emberd", "run", "-c", slow]
                long_run = background.submit(docker, *direct, check=False)
                time.sleep(1)
                docker("restart", "--time", "60", replica)
                self.assertEqual(long_run.result(), "finished")
                wait_until_healthy(replica)
                load.go_on()
        self.assertEqual(load.failed, [])
        self.sessions_on_every_replica()

    def test_a_killed_replica_takes_only_its_own_requests_and_sessions(self):
        victim = self.replicas[0]
        name = re.search(r"joining the replicas.*?replica=(\w+)", docker("logs", victim))[1]
        sessions = self.sessions_on_every_replica()
        chosen = [f"user-{number}" for number in range(9)]
        for session in [*sessions.values(), *chosen]:
            self.assertEqual(self.api.cell(session, "x = 1")[0], 200)
        health = "import json, urllib.request as r; print(json.load(r.urlopen('http://127.0.0.1:16010/health'))['sandboxes'])"
        chosen_there = int(docker("exec", victim, "python3", "-c", health)) - 1

        with Load(self.api) as load:
            docker("kill", victim)
            killed = time.monotonic()
            load.go_on()
        self.assertLessEqual(len(load.failed), CLIENTS)
        for began, status, answer in load.failed:
            self.assertLess(began, killed)
            self.assertEqual(status, 502)
            self.assertIn("may have died with this request", answer["error"]["message"])

        status, answer = self.api.cell(sessions.pop(name), "x")
        self.assertEqual(status, 410, answer)
        self.assertIn("its replica stopped", answer["error"]["message"])
        for session in sessions.values():
            self.assertEqual(self.api.cell(session, "x")[1]["value"], "1")
        results = [self.api.cell(session, "x")[1] for session in chosen]
        self.assertEqual(sum(result["session_created"] for result in results), chosen_there)
        self.assertEqual(sum(result["value"] == "1" for result in results), 9 - chosen_there)
