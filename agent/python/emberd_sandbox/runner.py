"""The runner: runs one script exactly as `python main.py` would."""

from __future__ import annotations

import builtins
import os
import sys
import time

from . import ending, figures, frameless, stdio, warmup
from .confine import WORKDIR
from .interpreter import Interpreter
from .messages import CONTROL, Control, decode, encode
from .notebook import Notebook
from .packages import ENVIRONMENT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FunctionType, ModuleType
else:
    FunctionType, ModuleType = type(lambda: None), type(sys)

_SCRIPT = "main.py"
# Python made the script's path absolute in 3.9.
_PATH = f"{WORKDIR}/{_SCRIPT}" if sys.version_info >= (3, 9) else _SCRIPT
_BOOT = sys.argv[0]
# What Python put in `__main__` before it ran our own script there.
_PRISTINE_MAIN = {
    name: value
    for name, value in vars(sys.modules["__main__"]).items()
    if name in ("__loader__", "__annotations__", "__builtins__", "__file__", "__cached__")
}


def rehearse(interpreter: Interpreter) -> None:
    """Goes through a run's motions, so that a fork takes its page faults before the request."""
    warmup.warm_spare()
    code = decode(encode(b"run", warmup.LANGUAGE, b"", b"", b""))[1]
    interpreter.can_honour({}, _strings(b""))
    _is_plain_text(code)
    sys.modules["__main__"] = _new_main()
    frameless.on_release(_compile(code), lambda raised: None)
    ending.rehearse(interpreter)


def await_job(interpreter: Interpreter) -> object:
    """Waits for a run, and returns the object whose release performs it."""
    control = Control()
    sys.modules["__main__"] = _new_main()
    _put_script_on_path(interpreter)
    control.send(b"ready")
    order = control.receive()
    if order[0] == b"cell":
        if interpreter.packages.need_new_interpreter():
            _hand_over_cell(order)
        Notebook(control, interpreter.packages).serve(order)
    _, code, packed_args, packed_env, packed_paths = order
    args = _strings(packed_args)
    env = dict(entry.split("=", 1) for entry in _strings(packed_env))
    if not interpreter.can_honour(env, _strings(packed_paths)):
        os.set_inheritable(CONTROL, True)
        _become(_BOOT, "fresh", *args, env=env)
    if env:
        os.environ.update(env)
        time.tzset()
    interpreter.packages.adopt()
    return _launch(interpreter, control, code, args)


def resume(interpreter: Interpreter) -> object:
    """Takes over a run in a new interpreter, from a fork that could not honour it."""
    os.set_inheritable(CONTROL, False)
    stdio.install()
    figures.install()
    sys.modules["__main__"] = _new_main()
    _put_script_on_path(interpreter)
    if sys.argv[1] == "session":
        with open(int(sys.argv[2]), "rb") as cell:
            order = decode(cell.read())
        Notebook(Control(), interpreter.packages).serve(order)
    with open(_SCRIPT, "rb") as script:
        code = script.read()
    return _launch(interpreter, Control(), code, sys.argv[2:])


def _hand_over_cell(order: list[bytes]) -> None:
    """Has a new interpreter run a session's first cell, and so all the others."""
    with open(os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR), "r+b") as cell:
        cell.write(encode(*order))
        cell.seek(0)
        for descriptor in (CONTROL, cell.fileno()):
            os.set_inheritable(descriptor, True)
        _become(_BOOT, "session", str(cell.fileno()), env={"PYTHONUSERBASE": ENVIRONMENT})


def _launch(interpreter: Interpreter, control: Control, code: bytes, args: list[str]) -> object:
    sys.argv[:] = [_SCRIPT, *args]
    if sys.version_info >= (3, 10):
        sys.orig_argv[1:] = sys.argv
    figures.begin(control)
    finish = ending.Ending(interpreter, control).finish
    is_plain_text = _is_plain_text(code)
    try:
        script = _compile(code)
    except BaseException as error:
        raised = [error.with_traceback(None)]
        # A fault in no line is a fault in the declared encoding.
        is_plain_text &= getattr(error, "lineno", None) != 0
    else:
        if is_plain_text:
            return frameless.on_release(script, finish)
        raised = []
    if not is_plain_text:
        # Python's file reader judges NUL bytes and encodings by rules that `compile` does not have.
        for problem in raised:
            ending.report(control, problem, "")
        _become(_SCRIPT, *args, env={})
    if sys.version_info < (3, 10):
        # The old tokenizer places some errors differently in a file than in a string.
        ending.report(control, raised[0], ending.format_error(raised[0]))
        _become(_SCRIPT, *args, env={})
    finish(raised)
    return None


def _compile(code: bytes) -> Callable[[], object]:
    """The script as a function, which unlike `exec` takes nothing from the recursion limit."""
    compiled = compile(code, _PATH, "exec", dont_inherit=True)
    return FunctionType(compiled, vars(sys.modules["__main__"]))


def _new_main() -> ModuleType:
    main = ModuleType("__main__")
    vars(main).update(_PRISTINE_MAIN, __builtins__=builtins, __file__=_PATH)
    main.__loader__ = type(_PRISTINE_MAIN["__loader__"])("__main__", _PATH)
    if "__annotations__" in _PRISTINE_MAIN:
        main.__annotations__ = {}
    return main


def _put_script_on_path(interpreter: Interpreter) -> None:
    if interpreter.puts_script_on_path:
        sys.path.insert(0, WORKDIR)


def _is_plain_text(code: bytes) -> bool:
    """Whether `code` is UTF-8 without NUL bytes, or says which other encoding it has."""
    try:
        code.decode()
    except UnicodeDecodeError:
        if not any(b"coding" in line for line in code.split(b"\n", 2)[:2]):
            return False
    return b"\0" not in code


def _become(*args: str, env: dict[str, str]) -> None:
    os.execve(sys.executable, [sys.executable, *args], {**os.environ, **env})


def _strings(packed: bytes) -> list[str]:
    return os.fsdecode(packed).split("\0")[:-1]
