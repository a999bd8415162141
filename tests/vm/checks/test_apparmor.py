"""`emberd apparmor`, and what the profiles do once the kernel has them."""

import subprocess
import unittest
from pathlib import Path

from machine import EMBERD, User, attempt, install_profiles, label_of, remove_profiles, sh

HAS_APPARMOR_4 = Path("/etc/apparmor.d/abi/4.0").exists()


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
    @classmethod
    def setUpClass(cls):
        install_profiles(cls)

    def succeeds(self, profile, script):
        options = [f"apparmor={profile}", "seccomp=unconfined", "systempaths=unconfined"]
        command = ["docker", "run", "--rm", "--user=1000", "--cap-drop=all", "--network=none"]
        command += [f"--security-opt={option}" for option in options]
        return attempt(*command, "emberd-sandbox", "sh", "-c", script).returncode == 0

    def test_it_allows_the_mounts_that_the_stock_profile_refuses(self):
        script = "unshare -rmpf sh -ec 'mount -t tmpfs none /mnt; mount -t proc none /proc'"
        self.assertTrue(self.succeeds("emberd-container", script))
        self.assertFalse(self.succeeds("docker-default", script))

    def test_it_refuses_other_file_systems_masked_files_and_settings(self):
        for script in (
            "unshare -rm mount -t ramfs none /mnt",
            "unshare -rmn mount -t sysfs none /mnt",
            "cat /proc/keys",
            "ls /sys/firmware/acpi",
            "unshare -rn sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'",
        ):
            with self.subTest(script):
                self.assertTrue(self.succeeds("unconfined", script))
                self.assertFalse(self.succeeds("emberd-container", script))
