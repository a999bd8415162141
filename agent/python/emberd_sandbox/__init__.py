"""The Python half of a sandbox: the template, and the runner that is forked from it.

This package runs on Python 3.8 and later, with the standard library alone. It imports as little as
it can, because whatever it loads makes every fork slower.
"""

from __future__ import annotations

import sys

from . import frameless, runner, template
from .interpreter import Interpreter


def start(started_with: set[str]) -> object:
    """Returns, in a runner only, the object whose release runs the user's code."""
    interpreter = Interpreter(started_with)
    if sys.argv[1] == "template":
        template.serve(interpreter)
        return frameless.prepared_on_release(lambda: runner.await_job(interpreter))
    return runner.resume(interpreter)
