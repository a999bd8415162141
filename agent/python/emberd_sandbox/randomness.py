"""Gives each sandbox random numbers of its own.

Libraries that notice a fork by its process id miss these, since every runner has the same one.
`random` needs no help: it reseeds itself in `os.fork`.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def reseed() -> None:
    loaded: dict[str, Any] = sys.modules
    if "numpy.random" in loaded:
        # `seed` would do, but it takes a hundred pages to turn its argument into an array.
        loaded["numpy.random"].set_state(("MT19937", memoryview(os.urandom(2496)).cast("I"), 624))
    renew_secrets()
    if "multiprocessing.process" in loaded:
        loaded["multiprocessing.process"].current_process().authkey = os.urandom(32)
    if "sympy.core.random" in loaded:
        loaded["sympy.core.random"].seed()


def renew_secrets() -> None:
    """Those that no two processes may share, whatever the user has asked for."""
    loaded: dict[str, Any] = sys.modules
    if "tempfile" in loaded:
        loaded["tempfile"]._name_sequence = None
    if "_ssl" in loaded:
        loaded["_ssl"].RAND_add(os.urandom(48), 48)


def reseed_copy() -> None:
    """For a fork of a session."""
    for name in ("random", "numpy.random", "sympy.core.random"):
        # The name may be that of a module of the user's.
        getattr(sys.modules.get(name), "seed", int)()
