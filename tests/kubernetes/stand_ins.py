"""What a cluster would have around it, served from the node."""

import json
import ssl
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

from pods import NODE, kubectl

METRICS_PORT = 4443


def serve(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def serve_index(folder, port):
    serve(ThreadingHTTPServer((NODE, port), partial(Files, directory=folder)))


class Metrics(BaseHTTPRequestHandler):
    """The part of metrics-server that the autoscaler asks, with the kubelet's own figures."""

    def do_GET(self):
        answer = {"kind": "APIResourceList", "apiVersion": "v1", "resources": []}
        if "/pods" in self.path:
            summary = "/api/v1/nodes/node/proxy/stats/summary?only_cpu_and_memory=true"
            pods = json.loads(kubectl("get", "--raw", summary))["pods"]
            items = [
                {
                    "metadata": {key: pod["podRef"][key] for key in ("name", "namespace")},
                    "timestamp": it["cpu"]["time"],
                    "window": "15s",
                    "containers": [
                        {"name": it["name"], "usage": {"cpu": f"{it['cpu']['usageNanoCores']}n"}}
                    ],
                }
                for pod in pods
                for it in pod["containers"] or []
                if "usageNanoCores" in it.get("cpu", {})
            ]
            answer = {"kind": "PodMetricsList", "apiVersion": "metrics.k8s.io/v1beta1"}
            answer["items"] = items
        self.send_response(200 if self.path.startswith("/apis/metrics.k8s.io/") else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def serve_metrics(test):
    """Until the `test` ends."""
    server = test.enterContext(ThreadingHTTPServer((NODE, METRICS_PORT), Metrics))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/run/apiserver.crt", "/run/apiserver.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    serve(server)
    test.addCleanup(server.shutdown)
    registration = f"""
apiVersion: v1
kind: Service
metadata: {{ name: metrics, namespace: default }}
spec: {{ type: ExternalName, externalName: {NODE} }}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {{ name: v1beta1.metrics.k8s.io }}
spec:
  group: metrics.k8s.io
  version: v1beta1
  groupPriorityMinimum: 100
  versionPriority: 100
  insecureSkipTLSVerify: true
  service: {{ name: metrics, namespace: default, port: {METRICS_PORT} }}
"""
    kubectl("create", "--filename=-", input=registration)
    test.addCleanup(kubectl, "delete", "--filename=-", input=registration)
