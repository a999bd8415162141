"""A session: runs cell after cell in one interpreter, as a notebook's kernel does."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import os
import sys

from . import (
    cells,
    checkpoint,
    display,
    ending,
    figures,
    hooks,
    installer,
    lazy,
    native,
    snapshot,
    stdio,
    warmup,
)
from .messages import CONTROL, Control, decode, encode, text, unpack_env
from .packages import Packages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import CodeType, TracebackType
    from typing import Any, NoReturn

_CO_COROUTINE = 0x80
_OUR_FOLDER = os.path.dirname(__file__)


def _configure_pandas(pandas: Any) -> None:
    """Left to itself, pandas takes this for a terminal and drops the columns that do not fit."""
    if hasattr(pandas, "set_option"):
        for name, value in display.PANDAS_IN_A_NOTEBOOK.items():
            pandas.set_option(name, value)


def _attach_ipython(_module: object) -> None:
    try:
        lazy.load("ipython")
    except Exception as error:
        # It may be older than 8.3, or a module of the user's. Its import must still work.
        print(f"emberd: this IPython cannot display anything: {error}", file=sys.stderr)


# What to do as each of these modules is imported.
_ADJUSTMENTS: dict[str, Callable[[Any], None]] = {
    "IPython": _attach_ipython,
    "altair": lambda module: lazy.load("libraries").configure_altair(module),
    "asyncio": lambda _: lazy.load("loop"),
    "pandas": _configure_pandas,
    "plotly.io._renderers": lambda module: lazy.load("libraries").configure_plotly(module),
    "tqdm.std": lambda module: lazy.load("libraries").configure_tqdm(module),
}


def _finish_cell(_source: str) -> None:
    try:
        figures.show_open_figures()
    finally:
        figures.close(*figures.open_figures())
    if display.shell is not None:
        display.shell.after_cell()


def rehearse() -> None:
    """Goes through a cell's motions."""
    try:
        order = decode(encode(b"cell", text(warmup.CELL, display.MAX_TEXT)))
        source = cells.add_percent(cells.normalize(order[1].decode()), ())
        for code in filter(None, cells.Compiler().compile(source, "<warm-up>")):
            eval(code, {})
    except Exception:
        # A cell may have replaced a built-in function. The next one is then only slower.
        return


def _set_variables(wanted: Mapping[str, str | None]) -> dict[str, str | None]:
    """`None` stands for a variable that is not set. Returns the values that they had."""
    earlier = {name: os.environ.pop(name, None) for name in wanted}
    os.environ.update({name: value for name, value in wanted.items() if value is not None})
    return earlier


def _ignore_interrupt(_number: int, _frame: object) -> None:
    """Between cells, where it has come too late. Children would inherit SIG_IGN."""


class Notebook:
    def __init__(self, control: Control, packages: Packages) -> None:
        self._control = control
        self._packages = packages
        self._compiler = cells.Compiler()
        self._namespace = vars(sys.modules["__main__"])
        self._sources: dict[str, Any] = __import__("linecache").cache
        self._count = 0
        self._source = ""
        self._cwd = b""
        # For the interpreters of other contexts, whatever this one's cells do to it.
        self._env: dict[bytes, bytes] = dict(vars(os.environ)["_data"])
        self._is_value_plain = False
        self._on_interrupt = _signal.signal(_signal.SIGINT, _ignore_interrupt)
        for name in ("__file__", "__cached__"):
            self._namespace.pop(name, None)
        self._namespace["__loader__"] = None
        vars(builtins).update({"display": display.display, cells.MAGIC: self._run_magic})
        sys.argv[:] = [""]
        # Imports follow the working directory.
        sys.path.insert(0, "")
        installer.connect(control, self._adopt_packages)
        for name, adjust in _ADJUSTMENTS.items():
            hooks.when_imported(name, adjust)

    def serve(self, order: list[bytes]) -> NoReturn:
        while True:
            if order[0] == b"complete":
                self._control.send(b"completions", self._complete(order[1].decode()))
            elif order[0] == b"check":
                snapshot.check(self._control)
            elif order[0] == b"save":
                if snapshot.save(self._control, order, self._loop_sockets()):
                    checkpoint.take(self._control, self._descriptors())
            else:
                self._serve_cell(*order[1:])
            order = self._control.receive()

    def _serve_cell(self, source: bytes, wants_copy: bytes, context: bytes, *rest: bytes) -> None:
        if context:
            answer = lazy.load("contexts").run(self._control, context, [source, *rest], self._env)
        else:
            answer = self.run_cell(source, *rest)
        if wants_copy:
            checkpoint.warn(self._control, self._descriptors())
        # A child that the cell forked ends here, and so does a runner that cannot be heard.
        if not self._control.send(b"exit", *answer):
            os._exit(int(answer[0]))
        if wants_copy:
            checkpoint.take(self._control, self._descriptors())
            # After a fork each page is copied as it is written, which is slow.
            rehearse()

    def run_cell(
        self,
        source: bytes,
        cwd: bytes,
        env: bytes,
        outputs_only: bytes,
        extracts_data: bytes,
        stdin: bytes,
    ) -> list[bytes]:
        """Returns the cell's exit code and, if it has one, its value."""
        display.begin(self._control, not outputs_only, bool(extracts_data))
        if outputs_only:
            self._control.send(b"number", b"%d" % (self._count + 1))
        if stdin:
            stdio.read_bytes(stdin)
        self._cwd = cwd
        earlier = _set_variables(unpack_env(env)) if env else None
        tools = self._control.take_attached()
        if tools is not None:
            lazy.load("tools").begin(tools, self._namespace)
        answer = self._answer(source.decode())
        if tools is not None:
            lazy.load("tools").end()
        if stdin:
            stdio.read_bytes(b"")
        if earlier:
            _set_variables(earlier)
        display.end()
        return answer

    def _descriptors(self) -> set[int]:
        """Those that are emberd's own."""
        return {0, 1, 2, CONTROL, *self._loop_sockets()}

    def _loop_sockets(self) -> set[int]:
        loop = lazy.loaded("loop")
        return loop.descriptors() if loop else set()

    def _complete(self, typed: str) -> bytes:
        def names(typed: str) -> str:
            return "\n".join(lazy.load("completion").complete(typed, self._namespace))

        return text(self._interruptibly(names, typed, report=False)[1] or "", display.MAX_TEXT)

    def _run_magic(self, line: str, body: str | None = None) -> object:
        if line == "%restart":
            code = [
                it.strip() for it in self._source.split("\n") if it.strip()[:1] not in ("", "#")
            ]
            if code[-1] != line:
                raise cells.UsageError("%restart ends the cell, so it has to be the last line")
            ending.flush_stdio()
            self._control.send(b"restart")
            os._exit(0)
        if line.split()[0] == "%matplotlib":
            return None
        return lazy.load("magics").run(line, body, sys._getframe(1), self._evaluate_part)

    def _answer(self, source: str) -> list[bytes]:
        """Runs a cell, and returns its exit code and, if it has one, its value."""
        code, value = self._interruptibly(self._evaluate, source)
        if "matplotlib._pylab_helpers" in sys.modules or display.shell is not None:
            self._interruptibly(_finish_cell, "", report=code == 0)
        ending.flush_stdio()
        native.flush_c_streams()
        if value is None:
            return [b"%d" % code]
        return [b"%d" % code, text(value, display.MAX_TEXT), b"plain" * self._is_value_plain]

    def _interruptibly(self, work: Any, source: str, report: bool = True) -> tuple[int, str | None]:
        try:
            try:
                _signal.signal(_signal.SIGINT, self._on_interrupt)
                return 0, work(source)
            finally:
                self._mute_interrupts()
        except BaseException as error:
            # The interrupt may have struck in the line above.
            self._mute_interrupts()
            code = _exit_code(error)
            if code and report:
                ending.report(self._control, error, _format(error))
            return code, None

    def _mute_interrupts(self) -> None:
        previous = _signal.signal(_signal.SIGINT, _ignore_interrupt)
        if previous is not _ignore_interrupt and previous is not None:
            self._on_interrupt = previous

    def _adopt_packages(self) -> None:
        if self._packages.adopt():
            figures.install()

    def _evaluate(self, source: str) -> str | None:
        self._adopt_packages()
        if self._cwd and not self._count:
            os.chdir(self._cwd)
        self._count += 1
        name = f"<cell {self._count}>"
        self._source = source = cells.add_percent(cells.normalize(source), self._namespace)
        # With no time stamp the entry is never dropped, so tracebacks and `inspect` find it.
        lines = [line + "\n" for line in source.split("\n")]
        self._sources[name] = (len(source), None, lines, name)
        # It is not always defined, because libraries call it to see whether they are in a notebook.
        if "get_ipython" in source and hooks.is_installed("IPython"):
            lazy.load("ipython")
        if "asyncio" in source:
            lazy.load("loop").make_current()
        if display.shell is not None:
            display.shell.before_cell(source)
        value = self._evaluate_part(source, 0, self._namespace)
        if value is None:
            return None
        self._namespace["_"] = value
        described, self._is_value_plain = display.show_result(value)
        return described

    def _evaluate_part(self, source: str, lines_above: int, local_names: Any) -> object:
        """Runs code that stands in the current cell, and returns its last expression."""
        body, last = self._compiler.compile("\n" * lines_above + source, f"<cell {self._count}>")
        if body:
            self._run(body, local_names)
        return self._run(last, local_names) if last else None

    def _run(self, code: CodeType, local_names: Any) -> object:
        result = eval(code, self._namespace, local_names)
        return lazy.load("loop").run(result) if code.co_flags & _CO_COROUTINE else result


def _exit_code(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 1
    if error.code is None:
        return 0
    return error.code & 0xFF if isinstance(error.code, int) else 1


def _format(error: BaseException) -> str:
    """The traceback from the user's first frame on, without emberd's own at its end."""
    frames: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        filename = entry.tb_frame.f_code.co_filename
        if filename.startswith("<cell ") or (frames and not filename.startswith(_OUR_FOLDER)):
            frames.append(entry)
        entry = entry.tb_next
    for above, below in zip(frames, [*frames[1:], None]):
        above.tb_next = below
    first = frames[0] if frames else None
    try:
        import traceback

        return "".join(traceback.format_exception(type(error), error.with_traceback(first), first))
    except BaseException:
        return type(error).__name__
