"""Runs each program on stdin as `python main.py` in a folder of its own, and prints what it did."""

import base64
import json
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

SANDBOX = "/sandbox"


def behaviour(program, base_env, folder):
    given = {name: text.encode() for name, text in program["files"].items()}
    given["main.py"] = base64.b64decode(program["code"])
    for name, data in given.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    env = {**base_env, **program["env"]}
    ended = subprocess.run(
        [sys.executable, "main.py", *program["args"]],
        input=program["stdin"].encode(),
        env={name: value.replace(SANDBOX, str(folder)) for name, value in env.items()},
        cwd=folder,
        capture_output=True,
        start_new_session=True,
        timeout=80,
        check=False,
    )

    def text(data):
        return data.decode("latin-1").replace(str(folder), SANDBOX)

    paths = (path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return {
        "exit": ended.returncode,
        "stdout": text(ended.stdout),
        "stderr": text(ended.stderr),
        "files": {
            name: text(data)
            for name, data in files.items()
            if data != given.get(name) and "__pycache__" not in name
        },
    }


def main():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A shell's background jobs ignore these, and would pass that on.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    job = json.load(sys.stdin)
    results = {}
    for name, program in job["programs"].items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = behaviour(program, job["env"], Path(folder).resolve())
    json.dump(results, sys.stdout)


main()
