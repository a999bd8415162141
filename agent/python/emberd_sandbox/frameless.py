"""Calls the user's script with no Python frame below it, and still catches what it raises.

Under `python main.py` the script's frame is the first: stack traces start there, and the whole
recursion limit is the script's. A plain `exec` would show emberd's frames to both.

Releasing a generator closes it. If it is suspended in `yield from`, Python first calls `close` on
the inner iterator, from C and before it enters the generator's frame, and then throws whatever that
raised into the generator. So the script is made the `close` of an iterator.
"""

from __future__ import annotations

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator

# A script may replace built-in functions. This module goes on seeing the real ones.
__builtins__ = vars(builtins).copy()  # type: ignore[assignment]


class _Closing:
    """An endless iterator whose `close` is a given function."""

    def __init__(self, close: Callable[[], object]) -> None:
        self.close = close

    def __iter__(self) -> _Closing:
        return self

    def __next__(self) -> None:
        return None


class _Prologue:
    def __init__(self, prepare: Callable[[], object], prepared: list[object]) -> None:
        self._prepare, self._prepared = prepare, prepared

    def __del__(self) -> None:
        try:
            self._prepared.append(self._prepare())
        except BaseException:
            # Python would ignore it here, and exit as if the script had succeeded.
            sys.__excepthook__(*sys.exc_info())
            os._exit(1)


def prepared_on_release(prepare: Callable[[], object]) -> object:
    """Returns an object whose release calls `prepare`, and then releases what that returned.

    Waiting for a request in `prepare` leaves nothing of the boot script's own ending for later.
    """
    prepared: list[object] = []
    # A list releases its items from the last to the first.
    return [prepared, _Prologue(prepare, prepared)]


def on_release(call: Callable[[], object], then: Callable[[list[BaseException]], object]) -> object:
    """Returns an object whose release runs `call`, and passes whatever that raised to `then`.

    `then` is left with the only references, so that it decides when the script's objects die.
    """

    def wait(inner: list[_Closing]) -> Generator[None, None, None]:
        raised = []
        try:
            yield from inner.pop()
        except BaseException as error:
            below = error.__traceback__.tb_next if error.__traceback__ else None
            # Where `close` returned, this is a GeneratorExit that has passed through no frame.
            if below is not None or not isinstance(error, GeneratorExit):
                raised.append(error.with_traceback(below))
            del below
        then(raised)

    waiting = wait([_Closing(call)])
    next(waiting)
    return waiting
