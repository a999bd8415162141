"""The data behind a display, as JSON, under the MIME types that E2B's clients know."""

from __future__ import annotations

import json
import sys
from typing import Any

from . import lazy

# The copy would otherwise take many times the memory of a large table.
_MAX_CELLS = 200_000

_modules: dict[str, Any] = sys.modules


def extract(thing: Any) -> dict[str, object]:
    """Nothing for an object of another kind, or one that JSON cannot hold."""
    try:
        if isinstance(thing, (dict, list)) and len(thing) <= _MAX_CELLS:
            return {"application/json": json.loads(json.dumps(thing, default=_from_numpy))}
        if _is(thing, "pandas", "DataFrame") and thing.size <= _MAX_CELLS:
            return {"e2b/data": {str(name): column.tolist() for name, column in _columns(thing)}}
        if _is(thing, "matplotlib.figure", "Figure") and thing.axes:
            return {"e2b/chart": lazy.load("charts").describe(thing)}
    except Exception:
        # The display's other forms are still right.
        return {}
    return {}


def _is(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(_modules.get(module), name, ()))


def _from_numpy(thing: Any) -> object:
    if not (_is(thing, "numpy", "generic") or _is(thing, "numpy", "ndarray")):
        raise TypeError
    if thing.size > _MAX_CELLS:
        raise ValueError
    return thing.tolist()


def _columns(table: Any) -> Any:
    """Whatever pandas takes for missing becomes `None`."""
    return table.astype(object).where(table.notna(), None).items()
