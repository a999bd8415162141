"""A run and the limits, for each kind of user on each runtime."""

import json
import unittest
from pathlib import Path

from machine import (
    EMBERD,
    HAS_APPARMOR_4,
    Daemon,
    User,
    agents,
    eventually,
    install_profiles,
    label_of,
    sh,
)

HOLD_MEMORY = "import time; held = b'x' * ({} << 20); time.sleep(2)"

COUNT_FORKS = """
import os, signal
for count in range(20):
    try:
        if os.fork() == 0:
            signal.pause()
    except BlockingIOError:
        break
print(count)
"""

SHARE_OF_CPU = """
import time
wall, cpu = time.monotonic(), time.process_time()
while time.monotonic() < wall + 4:
    pass
print((time.process_time() - cpu) / (time.monotonic() - wall))
"""

END_A_CHILD = """
import subprocess
child = subprocess.Popen(["sleep", "100"])
child.terminate()
print(child.wait())
"""

WRITE_8_MB = "open('/tmp/big', 'wb').write(bytes(8 << 20))"


class Runs:
    """What must hold everywhere. A subclass says where, and what the daemon should find there."""

    runtime: str
    user: dict
    apparmor_profiles = False
    reuse = "recycle"
    limits = "cgroup v2"
    config = ""

    @classmethod
    def setUpClass(cls):
        if cls.apparmor_profiles:
            install_profiles(cls)
        cls.daemon = Daemon(User(**cls.user), cls.runtime, cls.config)
        cls.addClassCleanup(cls.daemon.stop)

    def test_status_tells_what_the_host_allows(self):
        status = self.daemon.status()
        self.assertEqual(
            (status["runtime"], status["reuse"], status["limits"]),
            (self.runtime, self.reuse, self.limits),
            self.daemon.log(),
        )

    def test_each_run_gets_a_fresh_sandbox(self):
        code = "import os; print(os.path.exists('/tmp/mark')); open('/tmp/mark', 'w')"
        self.assertEqual([self.daemon.output(code) for _ in range(2)], ["False\n"] * 2)


class Limits:
    """Apart from `Runs`, since an emulated engine takes many seconds over each container."""

    def test_time_is_limited(self):
        self.assertEqual(self.daemon.run("while True: pass", "--timeout=1")["status"], "timeout")

    def test_memory_is_limited(self):
        self.daemon.output(HOLD_MEMORY.format(8), "--memory=32")
        beyond_request = self.daemon.run(HOLD_MEMORY.format(48), "--memory=32")
        self.assertEqual(beyond_request["status"], "memory_limit", beyond_request)
        beyond_profile = self.daemon.run(HOLD_MEMORY.format(176))
        self.assertEqual(beyond_profile["status"], "memory_limit", beyond_profile)
        self.daemon.output(HOLD_MEMORY.format(176), "--memory=256")

    def test_processes_are_limited(self):
        self.assertEqual(self.daemon.output(COUNT_FORKS), "19\n")
        self.assertIn(int(self.daemon.output(COUNT_FORKS, "--profile=tight")), range(12, 16))

    def test_cpu_is_limited(self):
        self.assertGreater(self.share_of_cpu("default"), 0.5)
        self.assertLess(self.share_of_cpu("tight"), 0.4)

    def share_of_cpu(self, profile):
        """Measured once the pool has grown, since starting a container takes the one processor."""
        self.daemon.output("import time; time.sleep(1)", f"--profile={profile}")
        pools = lambda: self.daemon.status()["pools"]  # noqa: E731
        eventually("the pools rest", lambda: not any(pool["starting"] for pool in pools()))
        return float(self.daemon.output(SHARE_OF_CPU, f"--profile={profile}"))

    def test_disk_is_limited(self):
        self.daemon.output(WRITE_8_MB)
        self.assertIn("No space left", self.daemon.run(WRITE_8_MB, "--profile=tight")["stderr"])


class EmbeddedAsRoot(Limits, Runs, unittest.TestCase):
    runtime = "embedded"
    user = {"root": True}


class EmbeddedInASession(Limits, Runs, unittest.TestCase):
    runtime = "embedded"
    user = {"session": True}
    apparmor_profiles = True

    @unittest.skipUnless(HAS_APPARMOR_4, "older versions get no profile for the binary")
    def test_agents_inherit_the_profile_that_allows_namespaces(self):
        self.daemon.output("pass")
        self.assertEqual({label_of(pid) for pid in agents()}, {"emberd (unconfined)"})


class EmbeddedWithoutASession(Limits, Runs, unittest.TestCase):
    runtime = "embedded"
    user = {"session": False}
    limits = "watchdog"


class DockerWithoutTheProfile(Runs):
    runtime = "docker"
    reuse = "never"

    def test_the_log_says_how_to_recycle(self):
        self.assertIn(f"sudo {EMBERD} apparmor install", self.daemon.log())


class Confined:
    apparmor_profiles = True
    label = "emberd-container (enforce)"

    def test_containers_are_confined_by_the_profile(self):
        self.daemon.output("pass")
        self.assertEqual({label_of(pid) for pid in agents()}, {self.label})

    def test_the_profile_refuses_nothing_that_a_run_does(self):
        sh("dmesg", "--clear")
        self.daemon.output("import os; os.system('true')")
        self.daemon.run("while True: pass", "--timeout=1")
        self.assertNotIn('apparmor="DENIED"', sh("dmesg"))


class DockerWithTheProfile(Confined, Runs):
    runtime = "docker"


class DockerAsRootWithoutTheProfile(DockerWithoutTheProfile, unittest.TestCase):
    user = {"root": True}


class DockerAsRootWithTheProfile(DockerWithTheProfile, unittest.TestCase):
    user = {"root": True}


class DockerInTheGroupWithoutTheProfile(DockerWithoutTheProfile, unittest.TestCase):
    user = {"groups": "docker"}


class DockerInTheGroupWithTheProfile(Limits, DockerWithTheProfile, unittest.TestCase):
    user = {"groups": "docker"}


class Shared(Limits, Runs):
    reuse = "share"
    config = 'reuse = "share"\n'
    apparmor_profiles = True

    def test_an_idle_session_is_frozen_alone(self):
        def frozen():
            states = Path("/sys/fs/cgroup").rglob("shared-*/*/cgroup.freeze")
            return sum(state.read_text() == "1\n" for state in states)

        with self.daemon.repl() as repl:
            print("x = 42", file=repl.stdin, flush=True)
            eventually("its cgroup is frozen", lambda: frozen() == 1)
            self.assertEqual(repl.communicate("x\n")[0], "42\n")


class SharedEmbedded(Shared, unittest.TestCase):
    runtime = "embedded"
    user = {"session": True}


class SharedInDocker(Shared, unittest.TestCase):
    runtime = "docker"
    user = {"root": True}


class Podman(Runs):
    runtime = "podman"
    apparmor_profiles = True

    def test_the_doctor_finds_every_guard(self):
        self.daemon.command("doctor")
        self.daemon.command("doctor", "--compliance")

    def test_a_program_can_end_its_child(self):
        self.assertEqual(self.daemon.output(END_A_CHILD), "-15\n")

    def test_a_request_can_raise_its_memory(self):
        self.daemon.output(HOLD_MEMORY.format(176), "--memory=256")


class PodmanAsRoot(Confined, Podman, unittest.TestCase):
    user = {"root": True}
    label = "crun//&emberd-container (mixed)" if HAS_APPARMOR_4 else Confined.label

    def test_the_doctor_finds_the_profile(self):
        self.assertEqual(self.daemon.finding("apparmor")["status"], "ok")


class PodmanAsRootWithoutTheProfile(Podman, unittest.TestCase):
    user = {"root": True}
    apparmor_profiles = False
    reuse = "never"

    def test_a_program_can_end_its_child(self):
        """Or, where Podman's stock profile refuses that, the doctor names the fix."""
        signals = self.daemon.finding("signals")
        if self.daemon.run(END_A_CHILD)["stdout"] == "-15\n":
            self.assertEqual(signals["status"], "ok")
        else:
            self.assertIn("apparmor install", signals["fix"])

    def test_a_program_that_cannot_be_signalled_still_ends(self):
        code = "import os; os.system('echo started; exec sleep 987')"
        result = self.daemon.run(code, "--timeout=10")
        self.assertEqual((result["status"], result["stdout"]), ("timeout", "started\n"))
        eventually("it is gone", lambda: "sleep 987" not in sh("ps", "-eo", "args").splitlines())

    def test_a_cell_is_never_said_to_have_ended_while_it_runs(self):
        can_signal = self.daemon.run(END_A_CHILD)["stdout"] == "-15\n"
        for script in ("import time; time.sleep(600)\n", "x = 1\n%undo\n"):
            with self.subTest(script):
                done = self.daemon.cells(script + "print('next')\n", "--timeout=10")
                if can_signal:
                    self.assertEqual(done.stdout, "next\n", done)
                else:
                    self.assertIn("the interpreter cannot be killed", done.stderr)


class PodmanRootless(Podman, unittest.TestCase):
    user = {"existing": "rootless"}

    def test_the_doctor_does_not_count_a_profile_that_is_not_applied(self):
        self.assertEqual(self.daemon.finding("apparmor")["status"], "skip")


class Gvisor(unittest.TestCase):
    def test_a_profile_runs_under_it_beside_one_that_does_not(self):
        runsc = {"path": "/usr/bin/runsc", "runtimeArgs": ["--host-uds=open", "--network=none"]}
        Path("/etc/docker").mkdir(exist_ok=True)
        Path("/etc/docker/daemon.json").write_text(json.dumps({"runtimes": {"runsc": runsc}}))
        sh("systemctl", "restart", "docker")
        config = 'reuse = "never"\nprofiles.walled = {oci_runtime = "runsc", preload = []}\n'
        daemon = Daemon(User(root=True), "docker", config)
        self.addCleanup(daemon.stop)
        kernel, ours = "import os; print(os.uname().release)", sh("uname", "-r")
        self.assertNotEqual(daemon.output(kernel, "--profile=walled"), ours)
        self.assertEqual(daemon.output(kernel), ours)
        undone = daemon.cells("x = 1\nx = 2\n%undo\nprint(x)\n", profile="walled")
        self.assertEqual(undone.stdout, "1\n", undone)


class FirstUse(unittest.TestCase):
    def test_a_run_with_no_settings_starts_a_daemon_that_has_cgroups(self):
        user = User()
        script = f"{EMBERD} run -c 'print(1 + 1)' && {EMBERD} status --json && {EMBERD} stop >&2"
        printed, status = sh(*user.command("sh", "-c", script)).split("\n", 1)
        self.assertEqual(printed, "2")
        status = json.loads(status)
        self.assertEqual((status["runtime"], status["limits"]), ("embedded", "cgroup v2"))
