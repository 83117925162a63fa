"""Figures drawn from table rows, in one style, and with no global matplotlib state.

Series differ in their markers, dashes or hatching as well as in colour, so that each figure also reads in grey.
"""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from rlt.reporting import glossary
from rlt.reporting.sheet import PALETTE, STYLE, Sheet
from rlt.runs.files import Row
from rlt.runs.results import group

MARKERS = "osD^vP<>"
DASHES: list[Any] = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))]
SHADES = ["#BBDDF2", "#56A5D8", "#0B5384"]  # light to dark
# The colour and the hatching of each outcome's bar. An outcome of a task's own takes one of the spare ones.
FILLS = {"donor": (SHADES[1], ""), "recipient": ("#E8E8E8", ""), "hybrid": ("#F5C28A", "///"), "other": ("white", "xx")}
SPARE_FILLS = [("#F5C28A", "///"), ("#8FD3BD", "..."), ("#E3B5D0", "\\\\\\")]
LABEL_LETTERS = 48  # in a line of a tick's or a legend's label
MOST_VECTOR_CELLS = 2000  # a larger heat map is a picture inside its SVG or PDF, which keeps those small


@contextmanager
def canvas(
    panels: int = 1, size: tuple[float, float] = (4.6, 2.6), columns: int = 3
) -> Iterator[tuple[Sheet, list[Axes]]]:
    """A figure of `panels` axes, each `size` inches without its labels. The style holds only inside the block."""
    with mpl.rc_context(STYLE):
        figure = Sheet(panels, size, min(panels, columns))
        yield figure, figure.panels


def add_legend(figure: Sheet, title: str | None = None) -> None:
    """One legend below the panels, for everything that has a label in any of them."""
    entries: dict[str, Any] = {}
    for axes in figure.panels:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        labels = [label_of(label) for label in entries]
        letters = max(len(line) for label in labels for line in label.split("\n"))
        fitting = int((figure.columns * figure.panel_size[0] + 1) / (0.6 + 0.068 * letters))
        figure.legend(
            entries.values(), labels, loc="lower center", ncols=max(1, fitting), title=title, handlelength=2.6
        )


def add_scale(figure: Sheet, label: str, limits: tuple[float, float] = (0, 1)) -> None:
    """The colour scale of the figure's heat maps, which hold shares."""
    figure.scale = scale = figure.add_axes((0, 0, 1, 1))
    edges = np.linspace(*limits, 33)
    _paint(scale, [0, 1], edges, (edges[:-1, None] + edges[1:, None]) / 2, limits)
    scale.yaxis.tick_right()
    scale.yaxis.set_label_position("right")
    ticks = np.linspace(*limits, 3)
    scale.set_yticks(ticks, [f"{tick:.0%}" for tick in ticks])
    scale.set(xticks=[], ylabel=label)


def label_of(value: object) -> str:
    """Anyone's text as a label: in lines of a readable length, and without the control codes that SVG forbids."""
    text = "".join(sign if sign.isprintable() or sign == "\n" else repr(sign)[1:-1] for sign in str(value))
    return text if len(text) <= LABEL_LETTERS or "\n" in text else textwrap.fill(text, LABEL_LETTERS)


def as_shares(axis: Axis, ticks: int = 5) -> None:
    places = np.linspace(0, 1, ticks)
    axis.set_ticks(places, [f"{place:.0%}" for place in places])


def lines(
    rows: Sequence[Row],
    x: str,
    y: str = "rate",
    series: str | None = None,
    panel: str | None = None,
    *,
    xlabel: str | None = None,
    ylabel: str | None = None,
    log: str = "",
    columns: int = 3,
) -> Sheet:
    """`y` against `x`, with a band from `low` to `high` where rows have them. `log` names axes: "x", "y"."""
    order = list(dict.fromkeys(row[series] for row in rows)) if series else []

    def draw(axes: Axes, members: list[Row], is_first: bool) -> None:
        for key, points in group(members, [series] if series else []):
            index = order.index(key[series]) if series else 0
            label = _named(series, key[series]) if series else None
            _curve(axes, [point[x] for point in points], points, y, index, len(order), label)
        axes.set_xlabel(xlabel or x.replace("_", " "))
        axes.set_ylabel((ylabel or y.replace("_", " ")) if is_first else "")
        ticks = sorted({row[x] for row in members})
        if "x" in log:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        if "x" in log or (len(ticks) <= 8 and all(isinstance(tick, int) and abs(tick) < 100 for tick in ticks)):
            axes.set_xticks(ticks, map(str, ticks))
        elif all(isinstance(tick, int) for tick in ticks):
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10]))
        if "y" in log:
            _logarithmic(axes)
        elif y == "rate":
            axes.set_ylim(-0.04, 1.04)
            as_shares(axes.yaxis, 3 if panel else 5)
            axes.tick_params(labelleft=is_first)
        else:
            axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))

    return _panels(rows, panel, draw, (4.6, 2.5) if panel is None else (2.4, 1.7), columns)


def _curve(axes: Axes, xs: list, points: list[Row], y: str, index: int, count: int, label: str | None) -> None:
    """Series often agree, at 0 or 100%, so each one's markers are hollow and fit around those of the next."""
    colour = PALETTE[index % len(PALETTE)]
    marker = MARKERS[index % len(MARKERS)] if len(xs) <= 40 else ""
    size = 3.5 + 3 * (count - 1 - index) / count if count else 3.5
    dashes = DASHES[index % len(DASHES)]
    axes.plot(xs, _column(points, y), color=colour, ls=dashes, marker=marker, ms=size, mfc="none", label=label)
    low, high = _column(points, "low"), _column(points, "high")
    if np.isnan(low).all():
        return
    if len(xs) == 1:
        axes.vlines(xs, low, high, color=colour, alpha=0.3, lw=5)
    else:
        axes.fill_between(xs, low, high, color=colour, alpha=0.18, lw=0)


def _logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 30 * low else (1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def rate_bars(rows: Sequence[Row], xlabel: str, label: str = "arm", series: str | None = None) -> Sheet:
    """A bar for each rate, with its interval and its counts. A label's bars stand together, in the legend's order."""
    names = list(dict.fromkeys(row[label] for row in rows))
    parts = group(rows, [series] if series else [])
    labels = [_named(label, name) for name in names]
    row_height = max(0.16 * len(parts) + 0.12, _line_height(labels))
    thickness = min(0.7, 0.16 / row_height) if series else 0.6
    shades = mpl.colors.LinearSegmentedColormap.from_list("shades", ["#DCEDF8", "#2B84BF"])
    with canvas(size=(3.6, row_height * len(names))) as (figure, (axes,)):
        for index, (key, members) in enumerate(parts):
            offset = thickness * (index - (len(parts) - 1) / 2)
            places = [names.index(row[label]) + offset for row in members]
            colour = shades(index / (len(parts) - 1)) if len(parts) > 1 else SHADES[1]
            name = _named(series, key[series]) if series and len(parts) > 1 else None
            _bars(axes, places, np.zeros(len(places)), _column(members, "rate"), thickness, (colour, ""), name)
            _intervals(axes, places, members)
        _bar_axes(axes, labels, xlabel)
        add_legend(figure)
    return figure


def outcome_bars(
    rows: Sequence[Row], label: str = "arm", panel: str | None = None, first: str | None = "donor"
) -> Sheet:
    """One stacked bar for each `label`, from one subset of an intervention table. `first` gets counts and intervals."""
    names = list(dict.fromkeys(row[label] for row in rows))
    labels = [_named(label, name) for name in names]
    outcomes = sorted(dict.fromkeys(row["outcome"] for row in rows), key=lambda name: (name != first, name == "other"))
    own = [name for name in outcomes if name not in FILLS]
    fills = FILLS | {name: SPARE_FILLS[index % len(SPARE_FILLS)] for index, name in enumerate(own)}

    def draw(axes: Axes, members: list[Row], is_first: bool) -> None:
        filled = np.zeros(len(names))
        for outcome in outcomes:
            parts = [row for row in members if row["outcome"] == outcome]
            places, shares = [names.index(row[label]) for row in parts], np.nan_to_num(_column(parts, "rate"))
            if shares.any() or outcome == first:
                _bars(axes, places, filled[places], shares, 0.7, fills[outcome], glossary.outcome_label(outcome))
            if outcome == first and "count" in parts[0]:
                _intervals(axes, places, parts)
            filled[places] += shares
        counted = f"; counts and 95% intervals are of {glossary.OUTCOMES[first]}" if first else ""
        _bar_axes(axes, labels if is_first else [""] * len(labels), f"share of pairs{counted}")

    return _panels(rows, panel, draw, (2.4 if panel else 3.8, max(0.28, _line_height(labels)) * len(names)))


def _line_height(labels: Sequence[str]) -> float:
    return 0.06 + 0.16 * max(label.count("\n") + 1 for label in labels)


def _bars(
    axes: Axes, places: Sequence[float], starts: Any, shares: Any, thickness: float, fill: tuple, label: str | None
) -> None:
    """As one collection, which is drawn much sooner than a patch for each bar."""
    outlines = []
    for place, start, end in zip(places, starts, starts + np.nan_to_num(shares), strict=True):
        top, bottom = place - thickness / 2, place + thickness / 2
        outlines += [[(start, top), (end, top), (end, bottom), (start, bottom)]] if end > start else []
    colour, hatch = fill
    style = {"facecolor": colour, "edgecolor": "#555555", "linewidth": 0.4, "hatch": hatch or None, "label": label}
    axes.add_collection(mpl.collections.PolyCollection(outlines, **style), autolim=False)


def _intervals(axes: Axes, places: Sequence[float], rows: Sequence[Row]) -> None:
    """A whisker for each rate, and its counts in the margin."""
    gaps = np.full(len(rows), np.nan)
    ends = np.stack([_column(rows, "low"), _column(rows, "high"), gaps], 1).ravel()
    axes.plot(ends, np.repeat(places, 3), color="black", lw=1, marker="|", ms=5, clip_on=False)
    for place, row in zip(places, rows, strict=True):
        axes.text(1.03, place, f"{row['count']}/{row['total']}", va="center", fontsize=8)


def _bar_axes(axes: Axes, labels: Sequence[str], xlabel: str) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(left=False)
    as_shares(axes.xaxis, 3)
    axes.set(xlim=(0, 1), ylim=(len(labels) - 0.5, -0.5), xlabel=xlabel)


def heat_map(
    rows: Sequence[Row],
    x: str,
    y: str,
    value: str = "rate",
    panel: str | None = None,
    *,
    label: str | None = None,
    limits: tuple[float, float] = (0, 1),
    axis_labels: Mapping[str, str] | None = None,
) -> Sheet:
    """A share on a grid, in order of first appearance. A cell with no value is hatched. `axis_labels` is by column."""
    words = {x: x.replace("_", " "), y: y.replace("_", " "), **(axis_labels or {})}

    def ticks(members: Sequence[Row], key: str) -> dict[Any, int]:
        return {tick: place for place, tick in enumerate(dict.fromkeys(row[key] for row in members))}

    def draw(axes: Axes, members: list[Row], is_first: bool) -> None:
        xs, ys = ticks(members, x), ticks(members, y)
        grid = np.full((len(ys), len(xs)), np.nan)
        for row, number in zip(members, _column(members, value), strict=True):
            grid[ys[row[y]], xs[row[x]]] = number
        paint_grid(axes, grid, limits)
        axes.set_xticks(range(len(xs)), [_named(x, tick) for tick in xs])
        axes.set_yticks(range(len(ys)), [_named(y, tick) for tick in ys])
        axes.set(xlabel=words[x], ylabel=words[y] if is_first else "")

    parts = [members for _, members in group(rows, [panel] if panel else [])]
    across, down = (max(len(ticks(members, key)) for members in parts) for key in (x, y))
    row_height = max(0.17, _line_height([_named(y, tick) for tick in ticks(rows, y)]) - 0.05)
    width = min(5.0 if len(parts) == 1 else 3.4, max(2.4, 0.62 * across))
    figure = _panels(rows, panel, draw, (width, min(11, max(1.5, row_height * down))), columns=2)
    with mpl.rc_context(STYLE):
        add_scale(figure, label or value, limits)
    return figure


def paint_grid(axes: Axes, grid: np.ndarray, limits: tuple[float, float] = (0, 1)) -> None:
    """Cell (0, 0) is at the top left, and each cell is centred on its whole numbers."""
    height, width = grid.shape
    _paint(axes, np.arange(width + 1) - 0.5, np.arange(height + 1) - 0.5, grid, limits)
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    if np.isnan(grid).any():
        axes.patch.set(hatch="////", edgecolor="#BBBBBB")


def _paint(axes: Axes, xs: Any, ys: Any, grid: np.ndarray, limits: tuple[float, float]) -> None:
    cells = axes.pcolormesh(xs, ys, grid, cmap="viridis", vmin=limits[0], vmax=limits[1])
    if grid.size > MOST_VECTOR_CELLS:
        cells.set_rasterized(True)
    else:
        cells.set(edgecolor="face", linewidth=0.4)  # or viewers of SVG and PDF show seams between the cells


def _named(column: str, value: object) -> str:
    """A value of a column, in words. Text in any other column than ours is the user's, and stays as it is."""
    if column == "outcome":
        return glossary.outcome_label(str(value))
    if column in glossary.ARM_COLUMNS:
        return label_of(glossary.words(str(value)))
    return label_of(value)


def _column(rows: Sequence[Row], key: str) -> np.ndarray:
    return np.array([row.get(key) for row in rows], dtype=float)


def _panels(
    rows: Sequence[Row],
    panel: str | None,
    draw: Callable[[Axes, list[Row], bool], None],
    size: tuple[float, float],
    columns: int = 3,
) -> Sheet:
    """`draw` is told whether its panel is the first of a line, which alone needs the labels that the line shares."""
    parts = group(rows, [panel] if panel else [])
    with canvas(len(parts), size, 2 if len(parts) == 4 else columns) as (figure, axes):
        for index, (one, (key, members)) in enumerate(zip(axes, parts, strict=True)):
            draw(one, members, index % figure.columns == 0)
            if panel:
                one.set_title(_named(panel, key[panel]) if isinstance(key[panel], str) else f"{panel} {key[panel]}")
        add_legend(figure)
    return figure
