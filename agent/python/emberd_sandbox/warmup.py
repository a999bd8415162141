"""Fixed, general work of emberd's own, done before any request so that the request finds it warm.

In the template it makes libraries do their lazy imports and fill their caches, once for all forks.
In a spare it makes the fork copy the pages that most programs will write. No result is kept.
"""

from __future__ import annotations

import sys

LANGUAGE = b"""
import sys
def describe(items, *, scale=2.5):
    return {f"{key}!": [len(key) * scale, n + 1] for n, key in enumerate(sorted(items)) if key}
class Row:
    pass
for word in "one two".split():
    print(word, 3 + 4, describe([word]), str(Row)[:2], sum(map(int, "12")))
assert sys.argv is not None
print(len(sys.argv))
"""

CELL = "pair = [n * 2.5 for n in (1, 2)], {'key': 'text'}\nlen(pair)"

_FRAMES = """
import pandas
table = pandas.DataFrame({"count": [5, 8], "price": [0.5, 1.25]})
print(table["price"].mean(), table.price.max(), (table["count"] * 2).sum())
"""

_TABLES = """
import io, pandas
table = pandas.read_csv(io.StringIO("city,day,n\\nx,2020-01-02,1\\ny,2020-01-03,2\\n"))
print(table, table.describe(), table.groupby("city")["n"].mean(), table.sort_values("n").to_csv())
"""

_CHARTS = """
import io, matplotlib.font_manager, matplotlib.pyplot
figure, axes = matplotlib.pyplot.subplots()
axes.bar(["p", "q"], [3, 1], label="bars")
axes.plot([0.5, 2.5])
axes.set_title("title")
axes.legend()
figure.savefig(io.BytesIO(), format="png", bbox_inches="tight")
matplotlib.pyplot.close(figure)
# An open font would be a descriptor that no fork may keep.
matplotlib.font_manager._get_font.cache_clear()
"""

# By the module that has to be among the preloads.
_IN_TEMPLATE = (("pandas", _TABLES), ("matplotlib.pyplot", _CHARTS))
_IN_SPARE = [("pandas", compile(_FRAMES, "<warm-up>", "exec"))]


def warm_template() -> None:
    for module, source in _IN_TEMPLATE:
        _attempt(module, source)


def warm_spare() -> None:
    for module, code in _IN_SPARE:
        _attempt(module, code)


def _attempt(module: str, code: object) -> None:
    if module in sys.modules:
        try:
            exec(code, {})  # type: ignore[arg-type]
        except Exception:
            # A version that lacks something used here is only slower.
            return
