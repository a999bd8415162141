"""Compiles the modules that stdin lists, and prints their bytecode as a tar archive."""

from __future__ import annotations

import io
import json
import multiprocessing
import os
import py_compile
import sys
import tarfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.util import cache_from_source
from pathlib import Path


def bytecode(source: str) -> bytes | None:
    output = Path(f"/tmp/{os.getpid()}.pyc")
    # An environment never changes, so nothing need be checked at import.
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    try:
        staged, final = f"/.emberd/stage/{source}", f"/.emberd/env/{source}"
        py_compile.compile(staged, str(output), final, doraise=True, invalidation_mode=unchecked)
    except py_compile.PyCompileError:
        # Packages ship templates, and code for other Pythons.
        return None
    return output.read_bytes()


def main() -> None:
    warnings.simplefilter("ignore")
    sources = json.load(sys.stdin)
    workers = min(int(os.environ["OMP_NUM_THREADS"]), 1 + len(sources) // 100)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    with pool, tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for source, compiled in zip(sources, pool.map(bytecode, sources, chunksize=16)):
            if compiled is not None:
                member = tarfile.TarInfo(cache_from_source(source))
                member.size = len(compiled)
                archive.addfile(member, io.BytesIO(compiled))


if __name__ == "__main__":
    main()
