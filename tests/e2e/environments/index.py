"""A package index for tests, in the folder `wheels`.

index.py wheel NAME-VERSION[-TAG] CODE [REQUIRES...]   publishes a wheel
index.py source NAME-VERSION BUILD_CODE                publishes a source archive
index.py serve                                         prints a plain and a TLS port
"""

import hashlib
import inspect
import io
import ssl
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path("wheels")


def write_wheel(folder, release, code, *requires):
    import zipfile

    name, version, *tag = release.split("-", 2)
    tag = tag[0] if tag else "py3-none-any"
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name}/__init__.py": f"version = {version!r}\ndef main(): print(version)\n{code}\n",
        f"{info}/METADATA": "\n".join(metadata + [f"Requires-Dist: {it}" for it in requires]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    if name == "eager":
        files["eager.pth"] = "import eager\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    filename = f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(f"{folder}/{filename}", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return filename


def write_source(release, build_code):
    """The build runs `build_code`, and the package has what that leaves in `found`."""
    backend = f"""{inspect.getsource(write_wheel)}
found = None
{build_code}
def build_wheel(folder, *args, **options):
    return write_wheel(folder, {release!r}, f"found = {{found!r}}")
"""
    project = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n"
    with tarfile.open(FOLDER / f"{release}.tar.gz", "w:gz") as archive:
        for name, text in {"backend.py": backend, "pyproject.toml": project}.items():
            member = tarfile.TarInfo(f"{release}/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))


class Handler(BaseHTTPRequestHandler):
    """Looks only at the end of the path, so it serves as a proxy too."""

    def do_HEAD(self):
        self.send_error(405)

    def do_GET(self):
        name = self.path.rstrip("/").rpartition("/")[2]
        if (FOLDER / name).is_file():
            body = (FOLDER / name).read_bytes()
        else:
            body = "".join(map(link, FOLDER.glob(f"{name}-*"))).encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def link(path):
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return f'<a href="/files/{path.name}#sha256={digest}">{path.name}</a>'


def serve():
    certify = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=index "
        "-keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1 "
        "-addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(certify.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    servers[1].socket = tls.wrap_socket(servers[1].socket, server_side=True)
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print(*(server.server_port for server in servers), flush=True)
    sys.stdin.read()


FOLDER.mkdir(exist_ok=True)
actions = {
    "wheel": lambda *args: write_wheel(FOLDER, *args),
    "source": write_source,
    "serve": serve,
}
actions[sys.argv[1]](*sys.argv[2:])
