"""Line-buffered output that turns to full buffering during a flood. `output.rs` says when."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import io
import os
import sys

_BUFFER = _signal.SIGURG
_FLUSH = _signal.SIGWINCH


def end_flood() -> None:
    """Goes back to line buffering without being told to."""
    flush = _signal.getsignal(_FLUSH)
    is_ours = getattr(flush, "__module__", None) == __name__
    if is_ours and not getattr(sys.__stdout__, "line_buffering", True):
        flush(_FLUSH, None)


def _try_to_flush(stream: io.TextIOWrapper) -> None:
    try:
        stream.flush()
    except (OSError, RuntimeError, ValueError):
        # It is closed, or the signal came in the middle of a write, which is a flush itself.
        return


def install() -> None:
    stdout, stderr = sys.stdout, sys.stderr
    assert isinstance(stdout, io.TextIOWrapper)
    assert isinstance(stderr, io.TextIOWrapper)
    if stdout.write_through:
        return
    stdout.reconfigure(line_buffering=True)
    stderr.reconfigure(line_buffering=True)

    def set_buffering(by_line: bool) -> None:
        # `reconfigure` begins with a flush, which fails in the middle of a write. That is where
        # the signal nearly always comes during a flood.
        attributes = vars(stdout)
        own = dict(attributes)
        attributes["flush"] = lambda: None
        try:
            stdout.reconfigure(line_buffering=by_line)
        except ValueError:
            # It is detached.
            return
        finally:
            del attributes["flush"]
            attributes.update(own)
        if by_line:
            _try_to_flush(stdout)

    def buffer(_number: int, _frame: object) -> None:
        # A program that has taken the other signal for itself would never be flushed.
        if _signal.getsignal(_FLUSH) is flush:
            set_buffering(by_line=False)

    def flush(_number: int, _frame: object) -> None:
        set_buffering(by_line=True)
        _try_to_flush(stderr)

    def before_fork() -> None:
        # The child would otherwise print the buffer again, and hears no signal to flush.
        if not stdout.line_buffering:
            set_buffering(by_line=True)

    _signal.signal(_BUFFER, buffer)
    _signal.signal(_FLUSH, flush)
    os.register_at_fork(before=before_fork)
