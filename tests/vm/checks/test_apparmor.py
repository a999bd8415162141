"""`emberd apparmor`, and what the profiles do once the kernel has them."""

import subprocess
import unittest
from pathlib import Path

from machine import (
    EMBERD,
    HAS_APPARMOR_4,
    User,
    attempt,
    install_profiles,
    label_of,
    remove_profiles,
    sh,
)


def label_when_run(binary):
    # Without its script, the client waits for standard input.
    with subprocess.Popen([binary, "run", "/dev/stdin"], stdin=subprocess.PIPE) as process:
        label = label_of(process.pid)
        process.kill()
    return label


class Install(unittest.TestCase):
    def setUp(self):
        self.addCleanup(remove_profiles)

    def test_what_is_printed_is_installed_and_loaded_at_boot(self):
        printed = sh(EMBERD, "apparmor", "print")
        sh(EMBERD, "apparmor", "install")
        files = sorted(Path("/etc/apparmor.d").glob("emberd*"), reverse=True)
        self.assertEqual(printed, "\n".join(file.read_text() for file in files))
        sh("apparmor_parser", "--remove", *files)
        sh("systemctl", "reload", "apparmor")
        loaded = Path("/sys/kernel/security/apparmor/profiles").read_text()
        self.assertIn("emberd-container (enforce)", loaded)

    def test_an_ordinary_user_is_told_the_command(self):
        done = attempt(*User().command(EMBERD, "apparmor", "install"))
        self.assertEqual(done.returncode, 125)
        self.assertIn(f"sudo {EMBERD} apparmor install", done.stderr)

    @unittest.skipUnless(HAS_APPARMOR_4, "older versions get no profile for the binary")
    def test_the_profile_attaches_to_the_real_path_and_no_other(self):
        awkward = '/opt/a "b" @{c},[d]\\ é#*/emberd'
        matching_as_a_glob = awkward.replace("*", "x")
        for copy in (awkward, matching_as_a_glob):
            sh("install", "-D", EMBERD, copy)
        Path("/opt/link").symlink_to(awkward)
        sh("/opt/link", "apparmor", "install")
        self.assertEqual(label_when_run(awkward), "emberd (unconfined)")
        self.assertEqual(label_when_run(matching_as_a_glob), "unconfined")


class ContainerProfile(unittest.TestCase):
    PROBES = {
        "mount tmpfs": "mount(b'tmpfs')",
        "mount proc": "mount(b'proc')",
        "mount ramfs": "mount(b'ramfs')",
        "mount sysfs": "mount(b'sysfs')",
        "read a masked file": "open('/proc/keys')",
        "list the firmware": "os.listdir('/sys/firmware/acpi')",
        "write a sysctl": "open('/proc/sys/net/ipv4/ip_forward', 'w')",
    }
    PROBER = """
import ctypes, os

def mount(kind):
    read_only = 1
    if ctypes.CDLL(None).mount(b'none', b'/mnt', kind, read_only, None):
        raise OSError

for name, probe in {probes!r}.items():
    try:
        exec(probe)
        print(name)
    except OSError:
        pass
"""

    @classmethod
    def setUpClass(cls):
        install_profiles(cls)

    def allowed_under(self, profile):
        """The probes that succeed in a container's nested namespaces."""
        options = [f"apparmor={profile}", "seccomp=unconfined", "systempaths=unconfined"]
        container = ["docker", "run", "--rm", "--user=1000", "--cap-drop=all", "--network=none"]
        container += [f"--security-opt={option}" for option in options]
        nest = ["unshare", "-rmnpf", "--propagation=unchanged"]
        prober = ["python3", "-c", self.PROBER.format(probes=self.PROBES)]
        return sh(*container, "emberd-sandbox", *nest, *prober).splitlines()

    def test_it_allows_only_the_mounts_of_a_sandbox(self):
        self.assertEqual(self.allowed_under("unconfined"), list(self.PROBES))
        self.assertEqual(self.allowed_under("emberd-container"), ["mount tmpfs", "mount proc"])
