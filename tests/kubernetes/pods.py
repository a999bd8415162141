"""The manifests on the cluster, and their pods, as the tests use them."""

import json
import os
import shutil
from pathlib import Path

import kit
from kit import ROOT, eventually, run

KEY = "the-clients-key"
NODE = "10.244.0.1"
INDEX_PORT = 8000
REPLICAS = 2
# All that differs from deploy/kubernetes, to suit a small node that has no route out.
OVERLAY = {
    "resources": ["manifests"],
    "images": [{"name": "emberd", "newName": "emberd-test-pod"}],
    "patches": [
        {
            "target": {"kind": "HorizontalPodAutoscaler"},
            "patch": f"""
- {{ op: replace, path: /spec/minReplicas, value: {REPLICAS} }}
- {{ op: replace, path: /spec/maxReplicas, value: {REPLICAS + 1} }}""",
        },
        {
            "target": {"kind": "Deployment"},
            "patch": f"""
- {{ op: add, path: /spec/template/spec/containers/0/imagePullPolicy, value: Never }}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {{ name: EMBERD_PACKAGES_INDEX, value: "http://{NODE}:{INDEX_PORT}" }}
- op: replace
  path: /spec/template/spec/containers/0/resources/requests
  value: {{ cpu: 200m, memory: 1Gi }}""",
        },
    ],
}


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get(*arguments):
    return json.loads(kubectl("get", "--output=json", *arguments))


def overlay(name, **more):
    folder = Path(os.environ["STATE"], name)
    shutil.copytree(ROOT / "deploy/kubernetes", folder / "manifests", dirs_exist_ok=True)
    (folder / "kustomization.yaml").write_text(json.dumps({**OVERLAY, **more}))
    return folder


def apply(folder, *flags, **options):
    strictly = ["--validate=strict", "--warnings-as-errors"]
    return kubectl("apply", *strictly, "--kustomize", folder, *flags, **options)


def deploy():
    """As docs/deploy.md has it."""
    apply(overlay("deployed"))
    secrets = [f"--from-literal=api-key={KEY}", f"--from-literal=replicas-secret={'s' * 32}"]
    kubectl("create", "secret", "generic", "emberd", *secrets)


def ready_pods(count=REPLICAS):
    """Waits until a rollout is over, and its old pods have gone."""
    kubectl("rollout", "status", "deployment/emberd", "--timeout=180s")
    pods = []

    def have_settled():
        pods[:] = [Pod(it) for it in get("pods")["items"]]
        return len(pods) == count and all(pod.is_ready for pod in pods)

    eventually(f"{count} pods are ready", have_settled, interval=1)
    return pods


class Api(kit.Api):
    def __init__(self, host):
        self.address, self.key = f"{host}:16010", KEY


class Pod(Api):
    def __init__(self, described):
        status = described["status"]
        super().__init__(status.get("podIP"))
        self.name = described["metadata"]["name"]
        conditions = {it["type"]: it["status"] for it in status.get("conditions", [])}
        is_going = "deletionTimestamp" in described["metadata"]
        self.is_ready = conditions.get("Ready") == "True" and not is_going

    def execute(self, *command):
        return kubectl("exec", self.name, "--", *command)

    def memory(self, file):
        return self.execute("cat", f"/sys/fs/cgroup/memory/memory.{file}")

    def kernel_kills(self):
        return int(self.memory("oom_control").split("oom_kill ")[1])

    def restarts(self):
        return get("pod", self.name)["status"]["containerStatuses"][0]["restartCount"]


SERVICE = Api("emberd.emberd")
