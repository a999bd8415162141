"""Writes the program from a tool's musllinux wheel to stdout. The daemon checks its hash.

Arguments: the tool's name, its version and the processor. INDEX is a simple index or a folder.
"""

from __future__ import annotations

import html
import io
import os
import re
import sys
import zipfile
from pathlib import Path
from urllib import request
from urllib.parse import unquote, urljoin, urlsplit

TIMEOUT = 60


def download(index: str, name: str, wheel: re.Pattern[str]) -> bytes | None:
    parts = urlsplit(index)
    parts_without_password = parts._replace(netloc=parts.netloc.rpartition("@")[2])
    passwords = request.HTTPPasswordMgrWithPriorAuth()
    if parts.username:
        site = parts_without_password._replace(path="/").geturl()
        user, password = unquote(parts.username), unquote(parts.password or "")
        passwords.add_password(None, site, user, password, is_authenticated=True)
    opener = request.build_opener(request.HTTPBasicAuthHandler(passwords))
    with opener.open(f"{parts_without_password.geturl()}/{name}/", timeout=TIMEOUT) as page:
        links = re.findall(r"""href=["']([^"'#]+)""", page.read().decode())
    for link in filter(wheel.search, links):
        with opener.open(urljoin(page.url, html.unescape(link)), timeout=TIMEOUT) as file:
            return bytes(file.read())
    return None


def main(name: str, version: str, processor: str) -> None:
    index = os.environ["INDEX"]
    wheel = re.compile(rf"{name}-{re.escape(version)}-[^/]*musllinux_1_\d_{processor}[^/]*\.whl")
    if "://" in index:
        contents = download(index, name, wheel)
    else:
        found = (path for path in Path(index).iterdir() if wheel.search(path.name))
        contents = next(map(Path.read_bytes, found), None)
    if contents is None:
        sys.exit(f"the index has no musllinux wheel of it for {processor}")
    program = zipfile.ZipFile(io.BytesIO(contents)).read(f"{name}-{version}.data/scripts/{name}")
    sys.stdout.buffer.write(program)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        sys.exit(str(error))
