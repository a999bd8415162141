"""The package, the install script and the units, under real systemd."""

import json
import os
import signal
import subprocess
import time
import unittest
import urllib.error
import urllib.request
from pathlib import Path

from machine import HAS_APPARMOR_4, PATIENCE, User, agents, attempt, eventually, label_of, sh

FIRST, SECOND = (f"/payload/revision-{number}.deb" for number in (1, 2))
INSTALL = "/payload/source/packaging/install"
SETTINGS = Path("/etc/emberd/service.toml")
SOCKET = "/run/emberd/emberd.sock"
# Starting a container takes the machine's one processor for seconds.
SMALL = "\nprocesses = 16\ntimeout = 120\n[pool]\nsize = 1\n"


def service(name):
    return sh("systemctl", "show", "--value", f"--property={name}", "emberd.service").strip()


def show_journal():
    print(attempt("journalctl", "--boot", "--lines=40", "--grep=emberd|INFO|WARN|rror").stdout)


class Story(unittest.TestCase):
    """Each step builds on those before it, so they are one test."""

    def tell(self, *steps):
        for step in steps:
            start = time.monotonic()
            try:
                step()
            except Exception:
                show_journal()
                raise
            print(
                f"\n  {step.__name__.replace('_', ' ')} ({time.monotonic() - start:.0f} s)", end=""
            )

    def assert_healthy(self, command):
        done = attempt(*command)
        findings = {it["check"]: it["status"] for it in json.loads(done.stdout)["findings"]}
        self.assertEqual(done.returncode, 0, done.stdout)
        for check in ("cgroups", "namespaces", "apparmor", "landlock", "memory limit"):
            self.assertEqual(findings[check], "ok", done.stdout)


class Package(Story):
    def client(self, *arguments, user=None):
        variable = f"EMBERD_SOCKET={SOCKET}"
        return (user or self.member).command("env", variable, "/usr/bin/emberd", *arguments)

    def assert_runs(self):
        self.assertEqual(sh(*self.client("run", "-c", "print(6 * 7)")), "42\n")

    def test_its_life(self):
        self.addCleanup(attempt, "dpkg", "--purge", "emberd")
        self.tell(
            self.installing_opens_the_socket_and_starts_nothing,
            self.a_member_runs_a_script_and_nobody_else,
            self.the_hardened_service_has_every_guard,
            self.a_reload_keeps_the_daemon,
            self.a_killed_daemon_returns,
            self.an_upgrade_keeps_the_settings_and_finishes_a_run,
            self.the_port_is_activated_too,
            self.a_hung_daemon_is_replaced,
            self.removing_leaves_only_settings_and_state,
            self.purging_leaves_nothing,
        )

    def installing_opens_the_socket_and_starts_nothing(self):
        sh("dpkg", "--install", FIRST)
        self.assertEqual(sh("stat", "--format=%a %G", SOCKET, SETTINGS), "660 emberd\n640 emberd\n")
        self.assertEqual(sh("systemctl", "is-enabled", "emberd.socket"), "enabled\n")
        self.assertEqual(service("ActiveState"), "inactive")
        SETTINGS.write_text(SETTINGS.read_text().replace('#api_key = ""', 'api_key = "k"') + SMALL)
        if "drain_timeout" in sh("/usr/bin/emberd", "config"):  # TMP
            SETTINGS.write_text("drain_timeout = 60\n" + SETTINGS.read_text())  # TMP
        self.member = User(session=False, groups="emberd")

    def a_member_runs_a_script_and_nobody_else(self):
        self.assert_runs()
        self.assertEqual(service("StatusText"), "embedded, reuse = recycle, cgroup v2")
        self.assertIsNone(json.loads(sh(*self.client("status", "--json")))["http_address"])
        refused = attempt(*self.client("run", "-c", "pass", user=User(session=False)))
        self.assertIn("Permission denied", refused.stderr)

    def the_hardened_service_has_every_guard(self):
        self.assert_healthy(self.client("doctor", "--json"))
        print("\n ", sh("systemd-analyze", "security", "emberd.service").splitlines()[-1], end="")
        if HAS_APPARMOR_4:
            self.assertEqual(label_of(service("MainPID")), "emberd (unconfined)")

    def a_reload_keeps_the_daemon(self):
        if "drain_timeout" not in sh("/usr/bin/emberd", "config"):  # TMP
            return  # TMP
        before = service("MainPID")
        SETTINGS.write_text(SETTINGS.read_text().replace("timeout = 120", "timeout = 121"))
        sh("systemctl", "reload", "emberd")
        status = lambda: json.loads(sh(*self.client("status", "--json")))  # noqa: E731
        eventually("it has reloaded", lambda: status()["settings"]["timeout"].startswith("121"))
        self.assertEqual(service("MainPID"), before)

    def a_killed_daemon_returns(self):
        before, old_agents = service("MainPID"), set(agents())
        os.kill(int(before), signal.SIGKILL)
        eventually("it is back", lambda: service("MainPID") not in ("0", before))
        self.assert_runs()
        self.assertFalse(old_agents & set(agents()))

    def an_upgrade_keeps_the_settings_and_finishes_a_run(self):
        before, settings, socket = service("MainPID"), SETTINGS.read_text(), os.stat(SOCKET)
        command = self.client("run", "-c", "print(flush=True); print(input())")
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
            run.stdout.readline()
            upgrade = subprocess.Popen(["dpkg", "--install", SECOND], stdout=subprocess.DEVNULL)
            eventually("it drains", lambda: service("ActiveState") == "deactivating")
            self.assertEqual(run.communicate(b"done\n", PATIENCE)[0], b"done\n")
        self.assert_runs()
        self.assertEqual(upgrade.wait(PATIENCE), 0)
        self.assertNotEqual(service("MainPID"), before)
        self.assertEqual((SETTINGS.read_text(), os.stat(SOCKET).st_ino), (settings, socket.st_ino))
        self.assertEqual(SETTINGS.group(), "emberd")

    def the_port_is_activated_too(self):
        sh("systemctl", "stop", "emberd.service")
        sh("systemctl", "enable", "--now", "emberd-http.socket")
        # For the next step.
        override = Path("/run/systemd/system/emberd.service.d/test.conf")
        override.parent.mkdir()
        override.write_text("[Service]\nWatchdogSec=9\nWatchdogSignal=SIGKILL\n")
        self.addCleanup(override.unlink)
        sh("systemctl", "daemon-reload")

        def post(key):
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
            url = "http://127.0.0.1:16010/api/v1/runs"
            request = urllib.request.Request(url, b'{"code": "print(1)"}', headers)
            return json.load(urllib.request.urlopen(request, timeout=PATIENCE))

        self.assertEqual(post("k")["stdout"], "1\n")
        self.assertRaisesRegex(urllib.error.HTTPError, "401", post, "wrong")

    def a_hung_daemon_is_replaced(self):
        before = service("MainPID")
        time.sleep(10)
        self.assertEqual(service("MainPID"), before)
        os.kill(int(before), signal.SIGSTOP)
        eventually("it is back", lambda: service("MainPID") not in ("0", before))
        self.assert_runs()

    def removing_leaves_only_settings_and_state(self):
        sh("dpkg", "--remove", "emberd")
        self.assertEqual((service("MainPID"), agents()), ("0", []))
        self.assertNotIn("emberd", Path("/sys/kernel/security/apparmor/profiles").read_text())
        self.assertEqual([*Path("/sys/fs/cgroup").rglob("emberd*")], [])
        self.assertEqual((Path(SOCKET).exists(), SETTINGS.exists()), (False, True))

    def purging_leaves_nothing(self):
        sh("dpkg", "--purge", "emberd")
        folders = ["/etc", "/usr/bin", "/usr/lib/systemd", "/var/log", "/var/lib/systemd"]
        self.assertEqual(sh("find", *folders, "-name", "*emberd*"), "")
        self.assertFalse(Path("/var/lib/emberd").exists())


class Script(Story):
    def test_for_one_user(self):
        self.user = User()
        self.emberd = str(self.user.home / ".local/bin/emberd")
        sh("loginctl", "enable-linger", self.user.name)
        self.addCleanup(sh, "loginctl", "disable-linger", self.user.name)
        self.tell(self.the_user_unit_serves_the_usual_socket, self.uninstalling_stops_it)

    def as_user(self, script):
        return sh(*self.user.command("sh", "-ec", script))

    def the_user_unit_serves_the_usual_socket(self):
        self.as_user(
            f"mkdir -p .config/emberd; echo '{SMALL}' > .config/emberd/emberd.toml;"
            f"{INSTALL} --user /payload/emberd; systemctl --user enable --now emberd.socket"
        )
        printed = self.as_user(f"{self.emberd} run -c 'print(1)'; {self.emberd} status --json")
        self.assertEqual(printed[:2], "1\n")
        status = json.loads(printed[2:])
        self.assertEqual((status["auto_started"], status["limits"]), (False, "cgroup v2"))
        self.assertIn("/emberd.service/", Path(f"/proc/{status['pid']}/cgroup").read_text())

    def uninstalling_stops_it(self):
        self.as_user(f"{INSTALL} --user --uninstall")
        self.assertEqual(agents(), [])
        self.assertEqual(sh("find", self.user.home / ".local", "-name", "*emberd*"), "")

    def test_for_the_system(self):
        # The other checks' copy is in the way.
        self.addCleanup(sh, "install", "/payload/emberd", "/usr/local/bin")
        self.addCleanup(sh, "rm", "-rf", SETTINGS.parent, "/var/lib/emberd", "/run/emberd")
        sh(INSTALL, "/payload/emberd")
        SETTINGS.write_text(SETTINGS.read_text() + SMALL)
        sh("systemctl", "enable", "--now", "emberd.socket")
        run = ["env", f"EMBERD_SOCKET={SOCKET}", "emberd", "run", "-c", "print(1)"]
        self.assertEqual((sh(*run), service("ActiveState")), ("1\n", "active"))
        sh(INSTALL, "--uninstall")
        self.assertEqual(agents(), [])
        self.assertEqual(sh("find", "/usr/local", "/etc/apparmor.d", "-name", "*emberd*"), "")


class WithoutDelegation(unittest.TestCase):
    def test_root_leaves_the_cgroup_of_its_service_to_systemd(self):
        unit = ["systemd-run", "--wait", "--pipe", "--collect", "--property=RuntimeMaxSec=120"]
        # With these, the unit's cgroup has every controller that emberd wants.
        unit += ["--property=CPUWeight=50", "--property=MemoryMax=2G"]
        settings = ["EMBERD_RUNTIME=embedded", "EMBERD_CGROUPS=required", "EMBERD_PORT=0"]
        done = attempt(*unit, "env", *settings, "/usr/local/bin/emberd", "serve")
        self.assertEqual(done.returncode, 125, done.stderr)
        self.assertIn("service does not have Delegate=yes", done.stderr)
