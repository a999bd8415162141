"""The server image, started as the README starts it."""

import os
import re
import shlex
import unittest

from kit import ROOT, Api, docker, eventually, state, wait_until_healthy


def readme_flags():
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    flags = re.search(r"^docker run -p 16010:16010 (.*) emberd$", readme, re.MULTILINE)[1]
    return shlex.split(flags)


class Image(unittest.TestCase):
    def start(self, *flags):
        image = os.environ["SERVER_IMAGE"]
        container = docker("create", "-p", "127.0.0.1::16010", *flags, image).split()[-1]
        self.addCleanup(docker, "rm", "--force", "--volumes", container)
        docker("start", container)
        return container

    def serve(self, *flags):
        container = self.start(*readme_flags(), *flags)
        wait_until_healthy(container)
        return container

    def test_it_makes_a_key_and_fits_in_one_gibibyte(self):
        container = self.serve("--memory", "1g", "--memory-swap", "1g")
        key = re.search(r"EMBERD_API_KEY=(\w+)", docker("logs", container))[1]
        api = Api(container, key)
        self.assertEqual(api.run("print(6 * 7)")["stdout"], "42\n")
        self.assertEqual(Api(container, "wrong").ask("POST", "runs", {"code": ""})[0], 401)
        self.assertRegex(docker("exec", container, "emberd", "config"), r"max_sandboxes\W+4\b")

        hog = "held = [b'x' * 2**20 for _ in range(700)]; import time; time.sleep(20)"
        self.assertEqual(api.run(hog)["status"], "memory_limit")
        self.assertEqual(api.run("print(len(b'x' * 400 * 2**20))")["status"], "ok")
        docker("stop", "--time", "60", container)
        self.assertEqual(state(container)["ExitCode"], 0)

    def test_a_sandbox_has_nothing_of_the_daemons(self):
        # As a pod's empty volume is.
        open_to_all = "volume-opt=type=tmpfs,volume-opt=device=tmpfs,volume-opt=o=mode=0777"
        as_in_a_pod = f"--mount=type=volume,dst=/var/lib/emberd,volume-nocopy,{open_to_all}"
        container = self.serve("--env", "API_KEY=given-key", as_in_a_pod)
        self.assertNotIn("EMBERD_API_KEY=", docker("logs", container))
        probe = """
import os, socket
print([os.path.exists(path) for path in ("/var/lib/emberd", "/etc/emberd", "/usr/bin")])
print("given-key" in str(os.environ), socket.socket().connect_ex(("127.0.0.1", 16010)) == 0)
"""
        seen = Api(container, "given-key").run(probe)["stdout"]
        self.assertEqual(seen, "[False, False, True]\nFalse False\n")

    def test_uv_and_ruff_are_inside(self):
        wheel = next(name for name in os.listdir(os.environ["WHEELS"]) if name.startswith("six"))
        mount = f"--volume={os.environ['WHEELS']}/{wheel}:/wheels/{wheel}:ro"
        container = self.serve("--network=none", "--env=EMBERD_PACKAGES_INDEX=/wheels", mount)
        script = ["--with", "six", "--lint", "-c", "import os, six; print(six.PY3)"]
        said = docker("exec", container, "emberd", "run", *script)
        self.assertIn("True", said)
        self.assertIn("F401", said)

    def test_without_its_flags_it_exits_and_prints_them(self):
        flags = readme_flags()
        options = [option for option in flags if option != "--security-opt"]
        for lacking in ("seccomp", "systempaths"):
            with self.subTest(lacking):
                kept = [f"--security-opt={it}" for it in options if not it.startswith(lacking)]
                container = self.start(*kept)
                eventually("it exits", lambda it=container: not state(it)["Running"])
                self.assertEqual(state(container)["ExitCode"], 125)
                self.assertIn(" ".join(flags), docker("logs", container))
