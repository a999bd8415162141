"""A server on loopback for each certificate in this folder, and a plain one, until stdin closes.

Prints their ports by name. Each request is noted in `heard`.
"""

import base64
import gzip
import json
import os
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

next_event = threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = {"server": self.server.name, "path": self.path, "headers": headers}
        with open("heard", "a") as heard:
            heard.write(json.dumps({**request, "body": body[:4096].decode("latin-1")}) + "\n")
        route = self.path.split("/")[1].split("?")[0]
        getattr(self, f"answer_{route}", self.answer_hello)(body)

    do_GET = do_POST = do_HEAD = do_TRACE = serve

    @property
    def token(self):
        return self.headers.get("X-Token", "")

    def answer_hello(self, body):
        self.answer(body or b"hello")

    def answer_echo(self, _):
        token = self.token
        forms = [token.upper(), quote(token, safe=""), json.dumps(token).replace("/", r"\/")]
        forms += [
            base64.b64encode(f"{user}:{token}".encode()).decode() for user in ("a", "ab", "abc")
        ]
        echoes = {"X-Echo": token, "X-Forms": " ".join(forms)}
        self.answer(f"{self.headers}{' '.join(forms)}".encode(), 401, f"No {token}", **echoes)

    def answer_away(self, _):
        self.answer(b"", 302, Location=f"https://127.0.0.1:{ports['other']}/?token={self.token}")

    def answer_gzip(self, _):
        self.answer(gzip.compress(self.token.encode()), **{"Content-Encoding": "gzip"})

    def answer_close(self, _):
        """In pieces, and with nothing but the connection's end to say where it stops."""
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        for byte in f"<{self.token}>".encode():
            self.wfile.write(bytes([byte]))
        self.close_connection = True

    def answer_short(self, _):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\na\n\r\n")
        self.close_connection = True

    def answer_events(self, _):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\none\n")
        next_event.wait()
        self.wfile.write(b"two\n")

    def answer_next(self, _):
        next_event.set()
        self.answer(b"")

    def answer_git(self, body):
        if "Authorization" not in self.headers:
            self.answer(b"", 401, **{"WWW-Authenticate": "Basic"})
            return
        path, _, query = self.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": os.getcwd(),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "user",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        output = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        head, _, body = output.partition(b"\r\n\r\n")
        self.answer(body, **dict(line.split(": ", 1) for line in head.decode().splitlines()))

    def answer(self, body, status=200, reason=None, **headers):
        self.send_response(status, reason)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    def handle_error(self, request, address):
        """Some clients refuse the certificate, as they should."""


ports = {}
for file in [*Path().glob("*.pem"), None]:
    server = Server(("127.0.0.1", 0), Handler)
    server.name = file.stem if file else "plain"
    if file:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(file)
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    ports[server.name] = server.server_port
    threading.Thread(target=server.serve_forever, daemon=True).start()
print(json.dumps(ports), flush=True)
sys.stdin.read()
