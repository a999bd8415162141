"""Starts the template, or a fresh interpreter for a run that a fork cannot honour."""

import sys

started_with = set(sys.modules)

import emberd_sandbox  # noqa: E402

# A script sees no frame below its own, so it cannot be called from here. Python deletes a script's
# `__file__` after its last frame has returned, and that is what sets the runner off.
globals()["__file__"] = emberd_sandbox.start(started_with)
