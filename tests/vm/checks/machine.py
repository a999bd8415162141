"""Users, daemons and AppArmor in the virtual machine. The checks run there as root."""

import itertools
import json
import pwd
import shlex
import subprocess
import time
from pathlib import Path

EMBERD = "/usr/local/bin/emberd"
HAS_APPARMOR_4 = Path("/etc/apparmor.d/abi/4.0").exists()
# Software emulation is slow.
PATIENCE = 240

CONFIG = """
memory = "96m"

[profiles.tight]
preload = []
processes = 16
disk = "4m"
cpus = 0.25
"""

_serial = itertools.count()


def attempt(*command, stdin=""):
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE)


def sh(*command):
    """The output of a command that must succeed."""
    done = attempt(*command)
    assert done.returncode == 0, f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def eventually(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.5)


class User:
    """Root, an `existing` user or a new one, who runs commands in a login session or not."""

    def __init__(self, *, root=False, existing=None, session=True, groups=""):
        self.name = "root" if root else existing or f"user{next(_serial)}"
        self.session = session
        if not root and not existing:
            sh("useradd", "--create-home", "--groups", groups, self.name)
        self.home = Path(pwd.getpwnam(self.name).pw_dir)

    def command(self, *command):
        """`command`, wrapped to run as this user."""
        if self.session:
            return ["runuser", "--login", self.name, "--command", shlex.join(command)]
        identity = ["--reuid", self.name, "--regid", self.name, "--init-groups", "--reset-env"]
        return ["setpriv", *identity, *command]


class Daemon:
    """`emberd serve` for one user, with its own socket and state."""

    def __init__(self, user, runtime, config=""):
        self.user = user
        self.runtime = runtime
        if runtime == "docker":
            sh("systemctl", "start", "docker")
        elif runtime == "podman" and user.name == "root":
            sh("systemctl", "start", "podman.socket")
        elif runtime == "podman":
            sh("loginctl", "enable-linger", user.name)
            sh(*user.command("systemctl", "--user", "start", "podman.socket"))
        folder = user.home / f"daemon{next(_serial)}"
        sh("install", "--directory", "--owner", user.name, folder)
        (folder / "emberd.toml").write_text(config + CONFIG)
        self._env = [
            "env",
            f"EMBERD_CONFIG={folder}/emberd.toml",
            f"EMBERD_SOCKET={folder}/emberd.sock",
            f"EMBERD_STATE_DIR={folder}/state",
            f"EMBERD_RUNTIME={runtime}",
            "EMBERD_POOL_SIZE=1",
            "EMBERD_POOL_THAWED=1",
            "EMBERD_MAX_SANDBOXES=1",
            "EMBERD_TIMEOUT=120",
        ]
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command("serve"), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        eventually("the daemon answers", self._answers)

    def _command(self, *arguments):
        return self.user.command(*self._env, EMBERD, *arguments)

    def _answers(self):
        assert self._process.poll() is None, f"the daemon exited:\n{self.log()}"
        return attempt(*self._command("status")).returncode == 0

    def log(self):
        return self._log.read_text()

    def command(self, *arguments):
        """What a command that must succeed prints."""
        return sh(*self._command(*arguments))

    def repl(self):
        command, pipe = self._command("repl", "--profile=default"), subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def cells(self, script, *options, profile="default"):
        """How the REPL ends, with `script` piped into it."""
        return attempt(*self._command("repl", f"--profile={profile}", *options), stdin=script)

    def finding(self, check):
        findings = json.loads(self.command("doctor", "--json"))["findings"]
        (found,) = (finding for finding in findings if finding["check"] == check)
        return found

    def status(self):
        return json.loads(self.command("status", "--json"))

    def run(self, code, *options):
        done = attempt(*self._command("run", "--json", *options, "-c", code))
        assert done.returncode != 125, f"emberd failed:\n{done.stderr}\n{self.log()}"
        return json.loads(done.stdout)

    def output(self, code, *options):
        """What a program that must succeed prints."""
        result = self.run(code, *options)
        assert result["status"] == "ok", f"{result}\n{self.log()}"
        return result["stdout"]

    def stop(self):
        """Stops the daemon, which must leave nothing behind."""
        sh(*self._command("stop"))
        assert self._process.wait(PATIENCE) == 0, self.log()
        if self.runtime != "embedded":
            listing = self.user.command(self.runtime, "ps", "--all", "--quiet")
            assert sh(*listing) == "", "a container is left"
        assert agents() == [], "an agent is left"
        # systemd removes an empty scope in its own time.
        eventually("no cgroup is left", lambda: not any(Path("/sys/fs/cgroup").rglob("emberd*")))


def agents():
    return attempt("pgrep", "--exact", "emberd-agent").stdout.split()


def label_of(pid):
    """The AppArmor profile of a process, and its mode."""
    return Path(f"/proc/{pid}/attr/current").read_text().strip()


def remove_profiles():
    for profile in Path("/etc/apparmor.d").glob("emberd*"):
        sh("apparmor_parser", "--remove", profile)
        profile.unlink()


def install_profiles(case):
    """Installs the AppArmor profiles for as long as the class `case` runs."""
    case.addClassCleanup(remove_profiles)
    sh(EMBERD, "apparmor", "install")
