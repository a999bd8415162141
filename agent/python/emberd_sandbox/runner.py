"""The runner: runs one script exactly as `python main.py` would."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import os
import sys
import time

from . import ending, figures, lazy, native, snapshot, stdio, warmup
from .confine import WORKDIR
from .interpreter import Interpreter
from .messages import ATTACHED, CONTROL, Control, decode, encode, unpack_env, unpack_strings
from .notebook import Notebook
from .packages import ENVIRONMENT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FunctionType, ModuleType
    from typing import Callable, List, NoReturn, Tuple

    # The script, and what ends the process given whatever the script raised.
    Launch = Tuple[Callable[[], object], Callable[[List[BaseException]], None]]
else:
    FunctionType, ModuleType = type(lambda: None), type(sys)

_USUAL_NAME = "main.py"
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
    interpreter.can_honour(code, {}, unpack_strings(b""))
    _is_plain_text(code)
    _make_main(_USUAL_NAME)
    _compile(code, _USUAL_NAME)()
    ending.rehearse(interpreter)


def await_job(interpreter: Interpreter) -> Launch:
    """Waits for a run. Never returns where a session's first cell, or an image, comes instead."""
    control = Control()
    _make_main(_USUAL_NAME)
    _put_script_on_path(interpreter)
    order, stdin = control.receive_first()
    if order[0] == b"load":
        snapshot.load(order)
    session_env = b""
    if order[0] == b"env":
        _, session_env, *order = order
        os.environ.update(unpack_env(session_env))
    if order[0] == b"cell":
        is_too_late = interpreter.may_configure_preloads(session_env + order[1], [])
        if is_too_late or interpreter.packages.need_new_interpreter():
            _hand_over_cell(order)
        Notebook(control, interpreter.packages).serve(order)
    _, code, packed_argv, packed_env, packed_paths, language, stack_size = order
    argv = unpack_strings(packed_argv)
    env = unpack_env(packed_env)
    if stdin is not None:
        stdio.read_from(stdin)
    if language == b"bash":
        _become_bash(argv, env)
    if language == b"pytest":
        _become("-m", "pytest", *argv, env=env)
    has_its_stack = not stack_size or native.enlarge_stack(int(stack_size))
    if not (has_its_stack and interpreter.can_honour(code, env, unpack_strings(packed_paths))):
        os.set_inheritable(CONTROL, True)
        _become(_BOOT, "fresh", *argv, env=env)
    if env:
        os.environ.update(env)
        time.tzset()
    if interpreter.packages.adopt():
        figures.install()
    if argv[0] != _USUAL_NAME:
        _make_main(argv[0])
    return _launch(interpreter, control, code, argv)


def resume(interpreter: Interpreter) -> Launch:
    """Takes over a run in a new interpreter, from a fork that could not honour it."""
    os.set_inheritable(CONTROL, False)
    stdio.buffer_by_line()
    figures.install()
    _put_script_on_path(interpreter)
    control = Control()
    control.attached = ATTACHED if os.path.exists(f"/proc/self/fd/{ATTACHED}") else None
    if sys.argv[1] == "session":
        _make_main(_USUAL_NAME)
        with open(int(sys.argv[2]), "rb") as cell:
            order = decode(cell.read())
        Notebook(control, interpreter.packages).serve(order)
    if sys.argv[1] == "context":
        _make_main(_USUAL_NAME)
        lazy.load("contexts").serve(Notebook(control, interpreter.packages).run_cell)
    argv = sys.argv[2:]
    _make_main(argv[0])
    with open(argv[0], "rb") as script:
        code = script.read()
    return _launch(interpreter, control, code, argv)


def _hand_over_cell(order: list[bytes]) -> NoReturn:
    """Has a new interpreter run a session's first cell, and so all the others."""
    with open(os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR), "r+b") as cell:
        cell.write(encode(*order))
        cell.seek(0)
        for descriptor in (CONTROL, cell.fileno()):
            os.set_inheritable(descriptor, True)
        _become(_BOOT, "session", str(cell.fileno()), env={"PYTHONUSERBASE": ENVIRONMENT})


def _launch(interpreter: Interpreter, control: Control, code: bytes, argv: list[str]) -> Launch:
    sys.argv[:] = argv
    if sys.version_info >= (3, 10):
        sys.orig_argv[1:] = argv
    figures.begin(control)
    if control.attached is not None:
        lazy.load("tools").begin(control.attached, vars(sys.modules["__main__"]))
    finish = ending.Ending(interpreter, control).finish
    is_plain_text = _is_plain_text(code)
    try:
        script = _compile(code, argv[0])
    except BaseException as error:
        raised = [error.with_traceback(None)]
        # A fault in no line is a fault in the declared encoding.
        is_plain_text &= getattr(error, "lineno", None) != 0
    else:
        if is_plain_text:
            return script, finish
        raised = []
    if not is_plain_text:
        # Python's file reader judges NUL bytes and encodings by rules that `compile` does not have.
        for problem in raised:
            ending.report(control, problem, "")
        _become(*argv, env={})
    if sys.version_info < (3, 10):
        # The old tokenizer places some errors differently in a file than in a string.
        ending.report(control, raised[0], ending.format_error(raised[0]))
        _become(*argv, env={})
    return finish(raised)


def _compile(code: bytes, name: str) -> Callable[[], object]:
    """The script as a function, which unlike `exec` takes nothing from the recursion limit."""
    compiled = compile(code, _path_of(name), "exec", dont_inherit=True)
    return FunctionType(compiled, vars(sys.modules["__main__"]))


def _path_of(name: str) -> str:
    # Python made the script's path absolute in 3.9.
    return f"{WORKDIR}/{name}" if sys.version_info >= (3, 9) else name


def _make_main(name: str) -> None:
    main, path = ModuleType("__main__"), _path_of(name)
    vars(main).update(_PRISTINE_MAIN, __builtins__=builtins, __file__=path)
    main.__loader__ = type(_PRISTINE_MAIN["__loader__"])("__main__", path)
    if "__annotations__" in _PRISTINE_MAIN:
        main.__annotations__ = {}
    sys.modules["__main__"] = main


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


def _become(*args: str, env: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, [sys.executable, *args], {**os.environ, **env})


def _become_bash(argv: list[str], env: dict[str, str]) -> NoReturn:
    # Python ignores these, and a program inherits that.
    for number in _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execve("/bin/bash", ["/bin/bash", *argv], {**os.environ, **env})
    except OSError as error:
        print(f"emberd: cannot start /bin/bash: {error.strerror}", file=sys.stderr)
        os._exit(127)
