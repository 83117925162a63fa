"""A model's loop, drawn from its declared channels, with each one marked by its measured effect.

A channel that a step writes leaves the step on the right, and comes back in on the left. One that is reread comes down
from the input. All lengths are in inches.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path

from rlt.reporting import glossary
from rlt.reporting.sheet import PALETTE, STYLE, Sheet
from rlt.runs.figures import label_of
from rlt.runs.files import Row
from rlt.runs.results import percent

CARD_WIDTH, CARD_HEIGHT, CARD_PITCH = 5.5, 0.62, 0.74
STEP_WIDTH, LANE, EDGE, CORNER = 3.3, 0.2, 0.12, 0.12
NAME_LETTERS, EFFECT_LETTERS = 30, 24  # that fit in a line
GREY, INK = "#8A939C", "#1B1F24"
STEPS = {
    "tokens": "reads the next token",
    "slots": "computes the next slot",
    "depth": "updates the state of the whole prompt",
}

Point = tuple[float, float]


class Effect(NamedTuple):
    """How often a swap of one channel alone gave some answer."""

    rate: Row
    outcome: str = "donor"


def loop_diagram(
    roles: Mapping[str, str], effects: Mapping[str, Effect], over: str = "tokens", step_name: str = "token"
) -> Sheet:
    """`roles` gives each channel's. A channel that is not among the `effects` is drawn as not measured."""
    reread = [name for name, role in roles.items() if role == "reread"]
    written = [name for name in roles if name not in reread]
    step_height = max(0.7, LANE * (len(roles) + 1))
    width = CARD_WIDTH + 2 * (EDGE + LANE * (max(len(written), len(reread)) + 0.5))
    step_bottom = EDGE + CARD_PITCH * len(written) + 0.05
    step_top, middle = step_bottom + step_height, width / 2
    with mpl.rc_context(STYLE):
        sheet = Sheet(size=(width, step_top + CARD_PITCH * len(reread) + EDGE + 0.05))
        left, right = middle - STEP_WIDTH / 2, middle + STEP_WIDTH / 2
        for index, name in enumerate(written):
            port, level = step_bottom + LANE * (index + 1), step_bottom - CARD_PITCH * (index + 0.65)
            reach = CARD_WIDTH / 2 + LANE * (index + 1)
            down = [(right, port), (middle + reach, port), (middle + reach, level)]
            _arrow(sheet, [*down, (middle - reach, level), (middle - reach, port), (left, port)], effects.get(name))
            _card(sheet, (middle, level), name, roles[name], effects.get(name), bool(effects))
        for index, name in enumerate(reread):
            port, level = step_top - LANE * (index + 1), step_top + CARD_PITCH * (index + 0.65)
            side = middle - CARD_WIDTH / 2 - LANE * (index + 1)
            _arrow(sheet, [(middle, level), (side, level), (side, port), (left, port)], effects.get(name))
            _card(sheet, (middle, level), name, roles[name], effects.get(name), bool(effects))
        centre = step_bottom + step_height / 2
        _box(sheet, (middle, centre), STEP_WIDTH, step_height, facecolor="#EEF1F4", edgecolor=INK)
        title = "One step of the model" if over == "tokens" else f"One {_cut(step_name, 20)} of the model"
        _text(sheet, (middle, centre + 0.11), title, "center", size=11, weight="bold")
        _text(sheet, (middle, centre - 0.12), STEPS[over], "center")
    return sheet


def _card(sheet: Sheet, centre: Point, name: str, role: str, effect: Effect | None, any_measured: bool) -> None:
    x, y = centre
    left, right = x - CARD_WIDTH / 2 + 0.12, x + CARD_WIDTH / 2 - 0.12
    colour, thickness = _stroke(effect)
    _box(sheet, centre, CARD_WIDTH, CARD_HEIGHT, facecolor="white", edgecolor=colour, linewidth=min(2, thickness))
    _text(sheet, (left, y + 0.17), _cut(glossary.words(name), NAME_LETTERS), "left", size=10, weight="bold")
    _text(sheet, (left, y - 0.1), glossary.channel_meaning(name, role), "left", size=8)
    if effect and effect.rate["total"]:
        rate = effect.rate
        _text(sheet, (right, y + 0.16), percent(rate["rate"]), "right", size=13, weight="bold")
        whose = _cut(glossary.outcome_label(effect.outcome), EFFECT_LETTERS)
        _text(sheet, (right, y - 0.12), f"{whose}\nin {rate['count']} of {rate['total']} swaps", "right", size=8)
    elif any_measured:
        _text(sheet, (right, y), "not swapped alone", "right", size=8, style="italic")


def _stroke(effect: Effect | None) -> tuple[str, float]:
    """The colour and the thickness in points. Thickness alone tells the effect, for print in grey."""
    share = (effect.rate["rate"] or 0) if effect else 0
    return PALETTE[0] if share > 0.5 else GREY, 1 + 5 * share


def _arrow(sheet: Sheet, corners: Sequence[Point], effect: Effect | None) -> None:
    """A line with round corners, whose last stretch runs to the right."""
    colour, thickness = _stroke(effect)
    (tip, level), head = corners[-1], 0.09 + 0.018 * thickness
    points, codes = [corners[0]], [Path.MOVETO]
    for before, corner, after in zip(corners, corners[1:], corners[2:], strict=False):
        points += [_towards(corner, before), corner, _towards(corner, after)]
        codes += [Path.LINETO, Path.CURVE3, Path.CURVE3]
    line = Path([*points, (tip - head + 0.01, level)], [*codes, Path.LINETO])
    inches, dashes = sheet.dpi_scale_trans, "-" if effect else "--"
    sheet.add_artist(PathPatch(line, fill=False, color=colour, lw=thickness, ls=dashes, transform=inches))
    triangle = [(tip, level), (tip - head, level + head / 2), (tip - head, level - head / 2)]
    sheet.add_artist(Polygon(triangle, color=colour, lw=0, transform=inches))


def _towards(corner: Point, other: Point) -> Point:
    across, up = other[0] - corner[0], other[1] - corner[1]
    share = CORNER / (abs(across) + abs(up))
    return corner[0] + share * across, corner[1] + share * up


def _box(sheet: Sheet, centre: Point, width: float, height: float, **style: Any) -> None:
    corner = centre[0] - width / 2, centre[1] - height / 2
    shape = "round,pad=0,rounding_size=0.08"
    sheet.add_artist(FancyBboxPatch(corner, width, height, shape, transform=sheet.dpi_scale_trans, zorder=2, **style))


def _text(sheet: Sheet, place: Point, text: str, side: str, **style: Any) -> None:
    sheet.text(*place, text, ha=side, va="center", color=INK, transform=sheet.dpi_scale_trans, **style)


def _cut(text: str, letters: int) -> str:
    text = " ".join(label_of(text).split())
    return text if len(text) <= letters else text[: letters - 1] + "\N{HORIZONTAL ELLIPSIS}"
