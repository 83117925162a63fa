"""A comparison's figures, laid out from whichever coordinates its table has."""

import textwrap
from collections.abc import Sequence

from rlt.reporting import glossary
from rlt.reporting.sheet import Sheet
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import group
from rlt.studies.spread import drawn

MOST_PANELS = 24
LOG_SPAN = 8  # lengths that span this factor get a logarithmic axis
LABEL_WIDTH, TITLE_WIDTH = 56, 40  # characters in a line
AXES = {"length": "length of the input", "step": "steps run", "remaining": "steps after the swap"}


def rates(rows: Sequence[Row], sites: Sequence[str], label: str) -> tuple[Sheet, str]:
    """The figure of a spread, and its caption. Where a coordinate counts something, it gives curves."""
    free = _free(rows, sites)
    counting = [name for name in free if all(type(row[name]) is int for row in rows)]
    x = max(counting, key=lambda name: len({row[name] for row in rows}), default=None)
    points = [row | {"series": _series(row)} for row in drawn(rows)]
    if len({point["series"] for point in points}) > len(figures.PALETTE):
        x = None
    by = [name for name in free if name != x]
    panels = group(points, by) if by else [({}, points)]
    points = [point | {"panel": _title(key)} for key, members in panels[:MOST_PANELS] for point in members]
    caption = f"A {'band' if x else 'bar'} is the range over seeds, and not an interval."
    if len(panels) > MOST_PANELS:
        caption += f" The figure has the first {MOST_PANELS} of {len(panels)} panels."
    if x is None:
        return _dots(points, label), caption
    return _curves(points, x, label), caption


def _curves(points: list[Row], x: str, label: str) -> Sheet:
    curves = {key["series"]: sorted(curve, key=lambda point: point[x]) for key, curve in group(points, ["series"])}
    ordered, values = [point for curve in curves.values() for point in curve], [point[x] for point in points]
    log = "x" if x == "length" and max(values) >= LOG_SPAN * min(values) else ""
    panel = "panel" if any(point["panel"] for point in points) else None
    xlabel = AXES.get(x)
    if x == "step" and "site" in points[0]:  # it is then a place in the list of sites, from 0
        ordered, xlabel = [point | {x: point[x] + 1} for point in ordered], "site, in the order of the model's run"
    return figures.lines(ordered, x, series="series", panel=panel, xlabel=xlabel, ylabel=label, log=log)


def _free(rows: Sequence[Row], sites: Sequence[str]) -> list[str]:
    """The coordinates that it takes to tell one condition's rows apart. A step's name, say, follows from its number."""

    def distinct(names: list[str]) -> int:
        return len(group(rows, ["condition", *names]))

    free = [name for name in sites if len({row[name] for row in rows}) > 1]
    for name in reversed([name for name in free if name != "unit"]):  # steps of two units never share an axis
        if distinct(others := [other for other in free if other != name]) == distinct(free):
            free = others
    return free


def _series(row: Row) -> str:
    seeds = row["counts"].count("/")
    mark = "below the required accuracy"
    if row["below_gate"] != seeds:
        mark = f"{row['below_gate']} of {seeds} {mark}"
    return textwrap.fill(row["condition"] + (f" ({mark})" if row["below_gate"] else ""), LABEL_WIDTH)


def _title(site: Row) -> str:
    known = {name: value for name, value in site.items() if value is not None}
    known |= {name: glossary.words(known[name]) for name in known.keys() & set(glossary.ARM_COLUMNS)}
    parts = (
        value if isinstance(value, str) and len(site) == 1 else f"{name}: {value}" for name, value in known.items()
    )
    return textwrap.fill(", ".join(parts), TITLE_WIDTH)


def _dots(points: list[Row], label: str) -> Sheet:
    names, panels = list(dict.fromkeys(point["series"] for point in points)), group(points, ["panel"])
    lines = max(name.count("\n") + 1 for name in names)
    size = (2.4 if len(panels) > 1 else 4.0, (0.12 + 0.16 * lines) * len(names))
    with figures.canvas(len(panels), size) as (figure, axes):
        for index, (one, (key, members)) in enumerate(zip(axes, panels, strict=True)):
            for point in members:
                place = names.index(point["series"])
                colour = figures.PALETTE[place % len(figures.PALETTE)]
                one.plot([point["low"], point["high"]], [place, place], color=colour, linewidth=5, alpha=0.3)
                one.plot(point["rate"], place, "o", color=colour, markersize=4.5)
            first = index % figure.columns == 0
            one.set_yticks(range(len(names)), names if first else [""] * len(names))
            one.set(title=key["panel"], xlabel=label, xlim=(-0.03, 1.03), ylim=(len(names) - 0.5, -0.5))
            figures.as_shares(one.xaxis, 3)
    return figure


def losses(runs: Sequence[Row]) -> Sheet:
    """One curve for each run. Trainings end at different steps, so a mean would be over ever fewer of them."""
    with figures.canvas(size=(5.2, 2.8)) as (figure, (axes,)):
        for index, (key, members) in enumerate(group(runs, ["condition"])):
            colour = figures.PALETTE[index % len(figures.PALETTE)]
            style = ("-", "--", ":")[index // len(figures.PALETTE) % 3]
            for run in members:
                (curve,) = axes.plot(*zip(*run["losses"], strict=True), style, color=colour, linewidth=1, marker=".")
            curve.set_label(textwrap.fill(key["condition"], LABEL_WIDTH))
        axes.set(xlabel="training steps", ylabel="training loss")
        figures.add_legend(figure)
    return figure
