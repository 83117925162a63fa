"""A figure in the project's style, which grows around its panels until every label has room.

Matplotlib's layout engines do the reverse: they shrink the panels into a fixed page, which lets long labels collide.
They also measure every label several times, which takes longer than drawing the figure.
"""

import io
import math
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

# Okabe and Ito's colours, which stay apart under colour blindness.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
STYLE: Any = {
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType; publishers refuse the default, Type 3
    "ps.fonttype": 42,
    "svg.fonttype": "none",  # text stays text, and is not drawn as outlines
    "svg.hashsalt": "rlt",  # the same figure gives the same bytes
    "text.parse_math": False,  # a user's "$x$" stays text
}
SAVING: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 2}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
DPI = 150
RESIZING_PASSES = 2  # a panel of another size may wrap its labels, which changes the margins once more
RULER = RendererAgg(1, 1, DPI)  # it only measures text, and remembers what it has measured
# In inches: the room between two labels, a tick mark with its padding, and the width of a colour scale.
GAP, TICK, SCALE_WIDTH = 0.06, 0.1, 0.14


class Margins(NamedTuple):
    """The inches that a panel's labels take on each of its sides."""

    left: float
    right: float
    top: float
    bottom: float


class Sheet(Figure):
    """Panels in a grid, with a colour scale to their right and a legend below them, if it has those."""

    def __init__(self, panels: int = 0, size: tuple[float, float] = (4.6, 2.6), columns: int = 1) -> None:
        """`size` is that of each panel without its labels, in inches. With no panels, it is the whole figure's."""
        super().__init__(figsize=size, dpi=DPI)
        self.set_layout_engine("none")  # whatever a user's settings of matplotlib say
        FigureCanvasAgg(self)
        self.panels = [self.add_axes((0, 0, 1, 1)) for _ in range(panels)]
        self.panel_size, self.columns = size, columns
        self.scale: Axes | None = None
        self._own_size = size  # any other size is the user's choice

    def savefig(self, *args: Any, **options: Any) -> None:
        """As matplotlib's, but in our style, and with room for any label that has been changed since."""
        with mpl.rc_context(STYLE):
            self.arrange()
            super().savefig(*args, **options)

    def render(self, kinds: Sequence[str] = ("png", "svg")) -> dict[str, bytes]:
        """The content of a file of each kind, from one layout."""
        files = {}
        with mpl.rc_context(STYLE):
            self.arrange()
            for kind in kinds:
                buffer = io.BytesIO()
                super().savefig(buffer, format=kind, dpi=DPI, **SAVING[kind])
                files[kind] = buffer.getvalue()
        return files

    def _repr_png_(self) -> bytes:
        """A notebook shows only pyplot's figures by itself."""
        return self.render(["png"])["png"]

    def arrange(self) -> None:
        """Measure the labels, and place everything. A figure that the user has resized keeps that size."""
        if not self.panels:
            return
        wanted = self.get_size_inches()
        is_resized = tuple(wanted) != self._own_size
        self._lay_out()
        for _ in range(RESIZING_PASSES if is_resized else 0):
            lines = math.ceil(len(self.panels) / self.columns)
            wider, taller = (wanted - self.get_size_inches()) / (self.columns, lines)
            self.panel_size = max(0.5, self.panel_size[0] + wider), max(0.5, self.panel_size[1] + taller)
            self._lay_out()

    def _lay_out(self) -> None:
        self.set_size_inches(self.panel_size)  # matplotlib chooses ticks by a panel's size, so they need theirs now
        for axes in self.panels:
            axes.set_position((0, 0, 1, 1))
        self._place([self._margins(axes) for axes in self.panels])
        self._own_size = tuple(self.get_size_inches())

    def _place(self, margins: list[Margins]) -> None:
        width, height = self.panel_size
        lefts, x = [], GAP
        for column in range(self.columns):
            members = margins[column :: self.columns]
            lefts.append(x + max(one.left for one in members))
            x = lefts[-1] + width + max(one.right for one in members) + 2 * GAP
        bottoms, y = [], GAP  # from the top of the figure, whose height is not yet known
        for first in range(0, len(margins), self.columns):
            members = margins[first : first + self.columns]
            bottoms.append(y + max(one.top for one in members) + height)
            y = bottoms[-1] + max(one.bottom for one in members) + 2 * GAP

        scale_left = x
        if self.scale:
            x += SCALE_WIDTH + self._scale_margin(self.scale) + GAP
        for legend in self.legends:
            box = legend.get_window_extent(RULER)
            legend.set_loc("lower center")
            x, y = max(x, box.width / DPI + 4 * GAP), y + box.height / DPI + GAP

        self.set_size_inches(x, y)
        for index, axes in enumerate(self.panels):
            line, column = divmod(index, self.columns)
            axes.set_position((lefts[column] / x, 1 - bottoms[line] / y, width / x, height / y))
        if self.scale:
            self.scale.set_position((scale_left / x, 1 - bottoms[0] / y, SCALE_WIDTH / x, height / y))

    def _margins(self, axes: Axes) -> Margins:
        width, height = self.panel_size
        across, down = self._tick_sizes(axes.xaxis), self._tick_sizes(axes.yaxis)
        left = TICK + max((size[0] for size in down), default=-TICK) + GAP
        bottom = TICK + max((size[1] for size in across), default=-TICK) + GAP
        axes.yaxis.set_label_coords(-left / width, 0.5)
        axes.xaxis.set_label_coords(0.5, -bottom / height)
        left += self._wrapped(axes.yaxis.label, height)[0]
        bottom += self._wrapped(axes.xaxis.label, width)[1]
        top = self._wrapped(axes.title, width)[1] + 2 * GAP

        overhang = max((size[0] for size in across), default=0) / 2  # of a tick's label at the end of its axis
        notes = [text.get_window_extent(RULER).x1 / DPI - width for text in axes.texts]
        return Margins(max(left, overhang), max([overhang, *notes]), top, bottom)

    def _scale_margin(self, scale: Axes) -> float:
        ticks = TICK + max(self._size(label)[0] for label in scale.get_yticklabels()) + GAP
        scale.yaxis.set_label_coords(1 + ticks / SCALE_WIDTH, 0.5)
        return ticks + self._wrapped(scale.yaxis.label, self.panel_size[1])[0]

    def _tick_sizes(self, axis: Axis) -> list[tuple[float, float]]:
        """Those of an axis's labels. Where they would collide, words are turned upright, and then some are left out."""
        along = 0 if axis is axis.axes.xaxis else 1
        low, high = sorted(axis.get_view_interval())
        labels = [label for label in axis.get_ticklabels() if low <= label.get_position()[along] <= high]
        if not labels:
            return []
        values = [label.get_position()[along] for label in labels]
        places = axis.axes.transData.transform([(value, value) for value in values])[:, along] / DPI

        def fit(stride: int) -> bool:
            spans = zip(places[::stride], sizes[::stride], strict=True)
            return all(abs(b - a) >= (one[along] + other[along]) / 2 + room for (a, one), (b, other) in pairwise(spans))

        sizes, room = [self._size(label) for label in labels], GAP if along == 0 else 0
        if along == 0 and not fit(1) and any(len(label.get_text()) > 4 for label in labels):
            axis.set_tick_params(labelrotation=90)
        if along == 0 and labels[0].get_rotation():
            sizes, room = [self._size(label) for label in labels], 0
        stride = next(stride for stride in range(1, len(labels) + 1) if fit(stride))
        if stride > 1:
            axis.set_ticks(values[::stride], [label.get_text() for label in labels[::stride]])
        return sizes[::stride]

    def _wrapped(self, text: Text, room: float) -> tuple[float, float]:
        """The size of a title or an axis's label, once it is broken into lines that fit along its panel."""
        along, words = int(text.get_rotation() == 90), text.get_text()
        letters = max(map(len, words.splitlines()), default=0)
        while (size := self._size(text))[along] > room + 2 * GAP and letters > 1:
            letters = max(1, min(letters - 1, int(letters * room / size[along])))
            text.set_text(textwrap.fill(words, letters))
        return size

    def _size(self, text: Text) -> tuple[float, float]:
        if not text.get_text().strip():
            return 0, 0
        box = text.get_window_extent(RULER)
        return box.width / DPI, box.height / DPI
