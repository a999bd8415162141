"""What this interpreter has loaded, and so what a fork of it can and cannot honour."""

from __future__ import annotations

import os
import sys

from . import warmup
from .packages import Packages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Read while Python or its C library starts.
_STARTUP_VARIABLES = ("PYTHON", "LANG", "LC_", "LOCPATH", "LD_", "GLIBC_", "MALLOC_", "HOME")
# Read by native code in packages as it loads, where we cannot watch.
_NATIVE_VARIABLES = (
    "OMP_",
    "OPENBLAS_",
    "MKL_",
    "NPY_",
    "GOTO",
    "KMP_",
    "BLIS_",
    "OPENSSL_",
    "SSL_",
)
# The files that a package looks for in the working directory as it loads.
_SETTINGS_FILES = {"matplotlib": "matplotlibrc"}


class Interpreter:
    def __init__(self, started_with: set[str]) -> None:
        """Hides emberd's own modules, given those that Python had loaded before them."""
        self._started_with = started_with
        # Built-in modules stay: some keep their state in the module object.
        ours = set(sys.modules) - started_with - set(sys.builtin_module_names)
        self._hidden = [sys.modules.pop(name) for name in ours]
        self._hidden.append(sys.modules["__main__"])
        self.packages = Packages()
        self._preloaded: set[str] = set()
        self._variables_read: set[str] = set()
        # The same in one string. Touching each name would have a fork copy the page that it is in.
        self._variable_names = ""
        self._settings_files: list[str] = []
        self._variable_prefixes: tuple[str, ...] = _STARTUP_VARIABLES
        # With PYTHONSAFEPATH the script's folder is not on the path, and neither was ours.
        self.puts_script_on_path = not getattr(sys.flags, "safe_path", False)
        if self.puts_script_on_path:
            sys.path_importer_cache.pop(sys.path.pop(0), None)
        self.modules = set(sys.modules)

    def preload(self, names: list[str]) -> None:
        """Imports modules, and notes which environment variables they read as they load."""
        environ = type(os.environ)
        look_up: Any = environ.__getitem__

        def watch(mapping: os._Environ[str], key: str) -> str:
            self._variables_read.add(os.fsdecode(key))
            value: str = look_up(mapping, key)
            return value

        environ.__getitem__ = watch  # type: ignore[assignment, method-assign]
        sys.meta_path.append(self.packages)
        try:
            for name in names:
                _import(name)
            warmup.warm_template()
        finally:
            sys.meta_path.remove(self.packages)
            environ.__getitem__ = look_up  # type: ignore[method-assign]
        self.modules = set(sys.modules)
        self._preloaded = {name.partition(".")[0] for name in self.modules - self._started_with}
        self._variable_names = "\0".join(self._variables_read)
        self._variable_prefixes += _NATIVE_VARIABLES
        self._settings_files = [_SETTINGS_FILES[it] for it in self._preloaded & {*_SETTINGS_FILES}]

    def can_honour(self, code: bytes, env: dict[str, str], paths: list[str]) -> bool:
        """Whether a run with these variables and files behaves here as in a new interpreter."""
        for name in env:
            if name in self._variables_read or name.startswith(self._variable_prefixes):
                return False
        for path in paths:
            top = os.path.normpath(path).partition("/")[0]
            module, _, suffix = top.partition(".")
            is_importable = suffix in ("", "py", "pyc") or suffix.endswith("so")
            if is_importable and module in self._preloaded:
                return False
        return not (
            self.may_configure_preloads(code, paths) or self.packages.need_new_interpreter()
        )

    def may_configure_preloads(self, code: bytes, paths: list[str]) -> bool:
        """Whether `code`, or a file at `paths`, may set what a preload has already read.

        It goes by the names in their text. A name that is there for another reason costs only time.
        """
        if not (self._variables_read or self._settings_files):
            return False
        for path in paths:
            if path.endswith((".py", ".env")):
                with open(path, "rb") as file:
                    if self._names_a_setting(file.read()):
                        return True
        return self._names_a_setting(code) or any(map(os.path.exists, self._settings_files))

    def _names_a_setting(self, source: bytes) -> bool:
        text = source.decode("latin-1")
        named = [name for name in self._variable_names.split("\0") if name and name in text]
        spellings = [it for name in named for it in (f"'{name}'", f'"{name}"', f"{name}=")]
        return any(spelling in text for spelling in spellings + self._settings_files)


def _import(name: str) -> None:
    try:
        __import__(name)
    except BaseException as error:
        raise RuntimeError(f"cannot preload {name}: {type(error).__name__}: {error}") from error
