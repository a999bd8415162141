"""Web servers on the host's loopback, until stdin closes.

Prints three ports: plain, TLS, and plain again. Each request is noted in `heard`.
"""

import hashlib
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def note(line):
    with open("heard", "a") as heard:
        print(line, file=heard)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        note(f"{self.server.name} {self.path}")
        if self.path == "/hold":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            self.rfile.read()
            note("released")
        elif self.path == "/away":
            self.answer(b"", 302, Location=f"http://localhost:{servers[2].server_port}/")
        elif self.path == "/headers":
            self.answer(str(self.headers).encode())
        elif self.path == "/big":
            self.answer(bytes(range(256)) * 8192)
        else:
            self.answer(f"hello {self.path}".encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(hashlib.sha256(body).hexdigest().encode())

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


ThreadingHTTPServer.request_queue_size = 128
servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(3)]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("cert.pem", "key.pem")
servers[1].socket = tls.wrap_socket(servers[1].socket, server_side=True)
for server, name in zip(servers, ["plain", "tls", "unlisted"]):
    server.name = name
    threading.Thread(target=server.serve_forever, daemon=True).start()
print(*(server.server_port for server in servers), flush=True)
sys.stdin.read()
