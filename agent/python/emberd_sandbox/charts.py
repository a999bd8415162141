"""Reads a matplotlib figure back into its titles, axes and points, in the form of E2B's charts.

A chart that mixes kinds of marks, or has too many, is of the type `unknown`.
"""

from __future__ import annotations

import re
from typing import Any, Dict

import numpy
from matplotlib import category, dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import PathPatch, Wedge

Chart = Dict[str, Any]

_MAX_POINTS = 100_000
# As in "Time (s)" and "Time [s]".
_UNIT = re.compile(r"\s\((.+)\)$|\[(.+)\]$")


def describe(figure: Any) -> Chart:
    charts = [_describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return charts[0]
    title = figure._suptitle.get_text() if figure._suptitle else None
    return {"type": "superchart", "title": title, "elements": charts}


def _describe_axes(axes: Any) -> Chart:
    lines, patches, collections = list(axes.lines), list(axes.patches), list(axes.collections)
    bars = [it for it in axes.containers if isinstance(it, BarContainer)]
    chart: Chart | None = None
    if _are_all(patches, Wedge):
        chart = {"type": "pie", "elements": [_wedge(it) for it in patches]}
    elif _are_all(patches, PathPatch) and len(lines) == 6 * len(patches):
        chart = _boxes(axes, lines, patches)
    elif bars:
        chart = _bars(axes, bars)
    elif lines and not (patches or collections):
        # Lines across the whole plot, such as `axhline` makes, hold no data.
        drawn = [it for it in lines if it.get_transform() == axes.transData]
        chart = _points(axes, "line", [(it, it.get_xydata()) for it in drawn])
    elif _are_all(collections, PathCollection) and not (lines or patches):
        chart = _points(axes, "scatter", [(it, it.get_offsets()) for it in collections])
    return {"title": axes.get_title() or None, **(chart or {"type": "unknown", "elements": []})}


def _are_all(artists: list[Any], kind: type) -> bool:
    return bool(artists) and all(isinstance(it, kind) for it in artists)


def _name(artist: Any, otherwise: str) -> str:
    """matplotlib starts the labels that it makes up with an underscore."""
    label = artist.get_label() or "_"
    return otherwise if label.startswith("_") else label


def _labels(x_axis: Any, y_axis: Any) -> Chart:
    described: Chart = {}
    for letter, axis in ("x", x_axis), ("y", y_axis):
        label = axis.get_label_text()
        unit = _UNIT.search(label)
        described[f"{letter}_label"] = label or None
        described[f"{letter}_unit"] = unit and (unit[1] or unit[2])
    return described


def _scale(axis: Any) -> str:
    if isinstance(axis.units, category.UnitData):
        return "categorical"
    is_time = isinstance(axis.get_major_locator(), dates.DateLocator)
    return "datetime" if is_time else str(axis.get_scale())


def _values(axis: Any, positions: Any) -> list[Any]:
    """Positions on an axis, as the times, names or numbers that they stand for."""
    numbers, scale = numpy.ma.filled(positions, numpy.nan).astype(float).tolist(), _scale(axis)
    if scale == "datetime":
        return [dates.num2date(it).isoformat() if it == it else None for it in numbers]
    names = {at: name for name, at in axis.units._mapping.items()} if scale == "categorical" else {}
    return [names.get(number, number) for number in numbers]


def _points(axes: Any, kind: str, series: list[tuple[Any, Any]]) -> Chart | None:
    if sum(len(points) for _, points in series) > _MAX_POINTS:
        return None
    elements = [
        {
            "label": _name(artist, f"{kind.title()} {number}"),
            "points": list(zip(_values(axes.xaxis, at[:, 0]), _values(axes.yaxis, at[:, 1]))),
        }
        for number, (artist, at) in enumerate(series)
    ]
    chart = {"type": kind, "elements": elements, **_labels(axes.xaxis, axes.yaxis)}
    for letter, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        chart[f"{letter}_scale"] = _scale(axis)
        chart[f"{letter}_ticks"] = _values(axis, numpy.asarray(axis.get_majorticklocs()))
        chart[f"{letter}_tick_labels"] = [it.get_text() for it in axis.get_majorticklabels()]
    return chart


def _name_at(axis: Any, position: float) -> str:
    """The label of the nearest tick, where ticks name groups. On a number line, the position."""
    ticks = [abs(tick - position) for tick in axis.get_majorticklocs()]
    is_named = type(axis.get_major_locator()).__name__ in ("FixedLocator", "StrCategoryLocator")
    if is_named and ticks and min(ticks) <= 0.5:
        return str(axis.get_majorticklabels()[ticks.index(min(ticks))].get_text())
    value = _values(axis, numpy.array([position]))[0]
    return value if isinstance(value, str) else f"{value:g}"


def _bars(axes: Any, groups: list[Any]) -> Chart | None:
    """`x` is the axis of the names, whichever way the bars lie."""
    if sum(map(len, groups)) > _MAX_POINTS // 100:
        return None
    across = int(groups[0].orientation == "horizontal")
    names, values = (axes.yaxis, axes.xaxis) if across else (axes.xaxis, axes.yaxis)
    elements = [
        {
            "label": _name_at(names, bar.get_bbox().get_points().mean(axis=0)[across]),
            "group": _name(group, f"Group {number}"),
            "value": float(bar.get_width() if across else bar.get_height()),
        }
        for number, group in enumerate(groups)
        for bar in group
    ]
    return {"type": "bar", "elements": elements, **_labels(names, values)}


def _wedge(wedge: Any) -> Chart:
    # matplotlib may work out the angles in single precision.
    angle = round(abs(float(wedge.theta2 - wedge.theta1)), 4)
    return {"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)}


def _boxes(axes: Any, lines: list[Any], patches: list[Any]) -> Chart:
    """Beside its patch each box has six lines: two whiskers, two caps, the median and outliers."""
    whisker = lines[0].get_xydata()
    along = int(whisker[0][0] == whisker[1][0])
    names, values = (axes.xaxis, axes.yaxis) if along else (axes.yaxis, axes.xaxis)
    elements = []
    for first in range(0, 6 * len(patches), 6):
        low, high, _, _, median, outliers = (it.get_xydata() for it in lines[first : first + 6])
        elements.append(
            {
                "label": _name_at(names, low[0][1 - along]),
                "min": low[1][along],
                "first_quartile": low[0][along],
                "median": median[0][along],
                "third_quartile": high[0][along],
                "max": high[1][along],
                "outliers": outliers[:, along].tolist(),
            }
        )
    return {"type": "box_and_whisker", "elements": elements, **_labels(names, values)}
