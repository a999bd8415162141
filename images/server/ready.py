"""The image's health check: succeeds while the daemon is ready. The socket needs no port or key."""

import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as daemon:
    daemon.connect(os.environ.get("EMBERD_SOCKET", "/var/lib/emberd/run/emberd.sock"))
    daemon.sendall(b"GET /api/v1/ready HTTP/1.0\r\n\r\n")
    answer = daemon.makefile().read()
sys.exit(None if answer.split()[1] == "200" else answer)
