"""deploy/kubernetes under a kubelet. The tests share one deployment, and each leaves it ready."""

import json
import os
import shutil
import threading
import time
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pods
import stand_ins
from kit import eventually, run
from pods import KEY, REPLICAS, SERVICE, apply, get, kubectl, overlay, ready_pods

import emberd

GIB = 1 << 30
# Most of a sandbox's 512 MiB.
FILL = "held = bytearray(b'a') * (450 << 20)"


def setUpModule():
    index = Path(os.environ["STATE"], "index")
    (index / "six").mkdir(parents=True)
    shutil.copy(next(Path(os.environ["WHEELS"]).glob("six-*")), index / "six")
    stand_ins.serve_index(index, pods.INDEX_PORT)
    pods.deploy()


def note(text):
    print(f"[{text}]", end=" ", flush=True)


class Load:
    """Clients that each send a run ten times a second at most, and keep every failure."""

    def __init__(self, *clients):
        self.passed, self.failed = [], []
        self.over = threading.Event()
        self.threads = [threading.Thread(target=self.drive, args=[it]) for it in clients]

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.over.set()
        for thread in self.threads:
            thread.join()

    def drive(self, stdout_of):
        while not self.over.wait(0.1):
            mark = time.monotonic()
            try:
                stdout = stdout_of(f"import time; time.sleep(0.05); print({mark})")
                assert stdout == f"{mark}\n", stdout
                self.passed.append(mark)
            except Exception as error:
                self.failed.append(error)


def on_a_new_connection(code):
    return SERVICE.run(code)["stdout"]


class Case(unittest.TestCase):
    def setUp(self):
        self.pods = ready_pods()
        self.pod = self.pods[0]

    def session(self, pod, **fields):
        session = pod.ok("POST", "sessions", fields)["session_id"]
        self.addCleanup(pod.ask, "DELETE", f"sessions/{session}")
        return session

    def status(self):
        return json.loads(self.pod.execute("emberd", "status", "--json"))


class Admission(unittest.TestCase):
    def test_the_apparmor_component_names_the_profile(self):
        folder = overlay("apparmor", components=["manifests/apparmor"])
        profile = "{..appArmorProfile.localhostProfile}"
        said = apply(folder, "--dry-run=server", f"--output=jsonpath={profile}")
        self.assertEqual(said, "emberd-container")

    def test_an_unmasked_proc_needs_the_user_namespace(self):
        change = '{"spec": {"template": {"spec": {"hostUsers": true}}}}'
        patch = ["patch", "deployment/emberd", "--dry-run=server", "--patch", change]
        self.assertIn("procMount", kubectl(*patch, check=False))


class Serving(Case):
    def test_a_run_goes_through_the_service(self):
        self.assertEqual(on_a_new_connection("print(6 * 7)"), "42\n")
        stranger = pods.Api("emberd.emberd")
        stranger.key = "wrong"
        self.assertEqual(stranger.ask("POST", "runs", {"code": ""})[0], 401)

    def test_a_session_is_reached_through_either_pod(self):
        sessions = [self.session(pod) for pod in self.pods]
        self.assertEqual(len({it.split(".")[1] for it in sessions}), REPLICAS)
        sessions.append(self.session(SERVICE, session_id="chosen"))
        for session in sessions:
            SERVICE.cell(session, "seen = []")
            for count, api in enumerate([*self.pods, SERVICE], 1):
                answer = api.cell(session, "seen.append(1); len(seen)")[1]
                self.assertEqual(answer.get("value"), str(count), answer)
        for pod in self.pods:
            self.assertCountEqual(pod.ok("GET", "sessions")["sessions"], sessions)

    def test_a_package_is_installed(self):
        script = ["--with", "six", "--lint", "-c", "import os, six; print(six.PY3)"]
        said = self.pod.execute("emberd", "run", *script)
        self.assertIn("True", said)
        self.assertIn("F401", said)

    def test_the_doctor_finds_every_guard_but_cgroups(self):
        findings = json.loads(self.pod.execute("emberd", "doctor", "--json"))["findings"]
        troubled = [it["check"] for it in findings if it["status"] not in ("ok", "skip")]
        self.assertEqual(troubled, ["cgroups"], findings)

    def test_the_budget_lets_one_pod_go_at_a_time(self):
        def allowed():
            return get("poddisruptionbudget/emberd")["status"]["disruptionsAllowed"]

        def evict(pod):
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
            eviction["metadata"] = {"name": pod.name}
            path = f"/api/v1/namespaces/emberd/pods/{pod.name}/eviction"
            return kubectl("create", "--raw", path, "-f-", input=json.dumps(eviction), check=False)

        eventually("a disruption is allowed", allowed)
        self.assertIn("Success", evict(self.pods[0]))
        self.assertIn("disruption budget", evict(self.pods[1]))


class Limits(Case):
    def test_the_watchdog_holds_a_sandbox(self):
        self.assertEqual(self.status()["limits"], "watchdog")
        self.assertRegex(kubectl("logs", self.pod.name), "WARN.*NO HARD LIMIT.*all 8 GiB")
        self.assertEqual(int(self.pod.memory("limit_in_bytes")), 8 * GIB)
        self.assertRegex(
            self.pod.execute("cat", "/proc/mounts"), "/sys/fs/cgroup/memory cgroup ro,"
        )

        kills = self.pod.kernel_kills()
        self.assertEqual(self.pod.run(FILL)["status"], "ok")
        hog = "held = [b'x' * 2**20 for _ in range(2000)]; import time; time.sleep(20)"
        result = self.pod.run(hog)
        note(f"ended at {result['usage']['peak_memory_bytes'] >> 20} MiB")
        self.assertEqual(result["status"], "memory_limit")
        self.assertEqual(self.pod.kernel_kills(), kills)

    def test_every_sandbox_fits_at_once(self):
        count, kills = int(self.status()["settings"]["max_sandboxes"]), self.pod.kernel_kills()
        sessions = [self.session(self.pod, checkpoint=True) for _ in range(count)]
        # While the cell lasts, its checkpoint holds the old pages and the interpreter the new.
        rewrite = """
import os, time
for at in range(0, len(held), 4096): held[at] = 0
open('rewritten', 'w').close()
while not os.path.exists('go'): time.sleep(0.1)"""
        with ThreadPoolExecutor(count) as background:
            cells = []
            for session in sessions:
                self.pod.cell(session, FILL)
                cell = {"session_id": session, "code": rewrite, "timeout": 300}
                cells.append(background.submit(self.pod.ok, "POST", "execute", cell))
                eventually(
                    "the pages are rewritten",
                    lambda it=session: cells[-1].done() or self.has_file(it, "rewritten"),
                )
            extra = self.pod.run(FILL)
            note(f"{count} sessions take {int(self.pod.memory('usage_in_bytes')) >> 20} MiB")
            for session in sessions:
                self.pod.ok("PUT", f"sessions/{session}/files/go", b"")
        results = [extra, *(it.result() for it in cells)]
        self.assertEqual({it["status"] for it in results}, {"ok"})
        self.assertEqual(self.pod.kernel_kills(), kills)

    def has_file(self, session, name):
        files = self.pod.ok("GET", f"sessions/{session}/files")["files"]
        return name in [it["path"] for it in files]

    def test_at_the_pods_limit_the_kernel_kills_a_sandbox(self):
        self.addCleanup(self.resize, 8)
        self.resize(1)
        kills, restarts = self.pod.kernel_kills(), self.pod.restarts()
        with ThreadPoolExecutor() as background:
            results = background.map(self.pod.run, [f"{FILL}; import time; time.sleep(15)"] * 3)
        statuses = Counter(it["status"] for it in results)
        note(dict(statuses))
        self.assertCountEqual(statuses, ["ok", "killed"])
        self.assertGreater(self.pod.kernel_kills(), kills)
        self.assertEqual(self.pod.restarts(), restarts)
        self.assertEqual(self.pod.run("print(6 * 7)")["stdout"], "42\n")

    def resize(self, gib):
        container = {"name": "emberd", "resources": {"limits": {"memory": f"{gib}Gi"}}}
        change = json.dumps({"spec": {"containers": [container]}})
        kubectl("patch", "pod", self.pod.name, "--subresource=resize", "--patch", change)
        eventually("it is resized", lambda: int(self.pod.memory("limit_in_bytes")) == gib * GIB)

    def test_the_stores_fit_in_the_pods_disk(self):
        settings = self.status()["settings"]
        stores = [settings[it] for it in ("snapshot_space", "packages.store_size")]
        (container,) = get("pod", self.pod.name)["spec"]["containers"]
        limit = container["resources"]["limits"]["ephemeral-storage"]
        total = sum(int(it.removesuffix(" GiB")) for it in stores)
        self.assertLess(total, int(limit.removesuffix("Gi")))


class Restarts(Case):
    def test_a_rolling_restart_loses_no_run(self):
        def connect():
            return self.enterContext(emberd.Client(url=f"http://{SERVICE.address}", api_key=KEY))

        def on_a_kept_connection(repeats):
            client = connect()

            def stdout_of(code):
                nonlocal client
                try:
                    return client.run(code).stdout
                except emberd.UnavailableError:
                    if not repeats:
                        raise
                    client = connect()
                    return client.run(code).stdout

            return stdout_of

        def outlast(pod):
            """Has a run under way from before the pod's SIGTERM until well after it."""
            eventually(
                "the pod is told to go",
                lambda: "deletionTimestamp" in get("pod", pod.name)["metadata"],
                interval=1,
            )
            return pod.run("import time; time.sleep(15); print('finished')")["stdout"]

        new = Load(*[on_a_new_connection] * 3)
        kept = Load(*[on_a_kept_connection(repeats=False) for _ in range(3)])
        repeating = Load(*[on_a_kept_connection(repeats=True) for _ in range(3)])
        with new, kept, repeating, ThreadPoolExecutor() as background:
            long_runs = background.map(outlast, self.pods)
            kubectl("rollout", "restart", "deployment/emberd")
            successors, over = ready_pods(), time.monotonic()
            eventually("more runs pass", lambda: sum(it > over for it in new.passed) > 20)
        note(f"new connections: {len(new.passed)} passed, {len(new.failed)} failed")
        note(f"kept connections: {len(kept.passed)} passed, {len(kept.failed)} refused")
        note(f"repeated once: {len(repeating.passed)} passed, {len(repeating.failed)} failed")
        self.assertFalse({it.name for it in successors} & {it.name for it in self.pods})
        self.assertEqual(list(long_runs), ["finished\n"] * REPLICAS)
        self.assertEqual(new.failed + repeating.failed, [])
        # A Service cannot move a connection, so a stopping pod refuses what still comes on one.
        self.assertEqual([it for it in kept.failed if type(it) is not emberd.UnavailableError], [])
        self.assertGreater(max(kept.passed), over)

    def test_a_daemon_that_hangs_is_taken_out_and_restarted(self):
        def signal(name):
            run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal", name, container)

        def is_taken_out():
            ours = f"--field-selector=involvedObject.name={self.pod.name},reason=Killing"
            return not pods.Pod(get("pod", self.pod.name)).is_ready and get("events", ours)["items"]

        (status,) = get("pod", self.pod.name)["status"]["containerStatuses"]
        container = status["containerID"].removeprefix("containerd://")
        session, began = self.session(self.pod), time.monotonic()
        signal("STOP")
        eventually("both probes have failed", is_taken_out, interval=1)
        note(f"taken out after {time.monotonic() - began:.0f} s")
        # The kubelet would, at the end of the grace period.
        signal("KILL")
        eventually("it restarts", lambda: self.pod.restarts() > status["restartCount"], interval=1)
        for pod in ready_pods():
            self.assertEqual(pod.run("print(6 * 7)")["stdout"], "42\n")
            self.assertEqual(pod.cell(session, "1")[0], 410)


class Scaling(Case):
    def test_the_autoscaler_adds_a_pod_under_load(self):
        def has_measured():
            metrics = get("horizontalpodautoscaler/emberd")["status"].get("currentMetrics")
            return metrics and metrics[0].get("resource")

        def wanted():
            return get("deployment/emberd")["spec"]["replicas"]

        # Until the pods' figures no longer show their start, or the last test.
        time.sleep(30)
        stand_ins.serve_metrics(self)
        self.addCleanup(kubectl, "scale", "deployment/emberd", f"--replicas={REPLICAS}")
        eventually("the idle pods are measured", has_measured, interval=1)
        note(f"an idle pod uses {has_measured()['current']['averageValue']} CPU")
        self.assertEqual(wanted(), REPLICAS)
        spin = "import time\nwhile time.process_time() < 0.3: pass\n"
        with Load(lambda code: on_a_new_connection(spin + code)) as load:
            eventually("another pod is wanted", lambda: wanted() > REPLICAS, interval=1)
        self.assertEqual(load.failed, [])
        session = self.session(self.pod)
        for pod in ready_pods(REPLICAS + 1):
            self.assertEqual(pod.cell(session, "6 * 7")[1]["value"], "42")
