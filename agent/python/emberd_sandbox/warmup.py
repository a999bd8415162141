"""Fixed, general work of emberd's own, done before any request so that the request finds it warm.

In the template it makes libraries do their lazy imports and fill their caches, once for all forks.
In a spare it makes the fork copy the pages that most programs will write. No result is kept.
"""

from __future__ import annotations

import sys

# A little of each common construct and built-in. It imports nothing that a script could notice.
LANGUAGE = b"""
import sys
class Account:
    rate: float = 0.25
    def __init__(self, owner: str, entries=None) -> None:
        self.owner, self.entries = owner, entries or []
    def report(self, *, width=8) -> dict:
        'One line for each name.'
        names = enumerate(self.owner.split())
        return {f"{name:>{width}}": "%.1f" % (n * self.rate) for n, name in names}
def walk(depth, seen=()):
    while depth > 0 and not (depth % 7 == 3 or depth in seen):
        yield depth ** 2 // 3, -depth / 4
        depth -= 1
tally = dict.fromkeys("abca", 1)
for word, pair in zip("One two,three".lower().replace(",", " ").split(), walk(6)):
    try:
        tally[word[::-1]] = tally.get(word, 0) + int(str(pair[0])[0])
    except (KeyError, ValueError) as error:
        raise RuntimeError(word) from error
    if word.startswith("t") and word.strip().isalpha():
        continue
    elif any(abs(it) < 1e-9 for it in pair):
        break
rows = sorted([(round(n ** 0.5, 2), key) for key, n in tally.items()], key=lambda row: -row[0])
rows.append((len(sys.argv), ""))
assert isinstance(rows, list) and rows != [] and {1, 2} <= set(range(4)), "never"
print(", ".join(Account("a b").report()), max(rows), min(map(len, tally)), sum(tally.values()))
"""

CELL = "pair = [n * 2.5 for n in (1, 2)], {'key': 'text'}\nlen(pair)"

_FRAMES = """
import io, pandas
table = pandas.read_csv(io.StringIO("count,price\\n5,0.5\\n8,1.25\\n"))
print(len(table[table["count"] > 6]), table["price"].mean())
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
