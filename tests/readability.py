"""What any report must meet, so that a colleague can read it and a paper can take its figures."""

import re
from itertools import combinations
from unittest.mock import patch

from matplotlib.text import Text

from rlt.reporting.tables import shown, shown_in


def drawn_texts(figure):
    """Each text that matplotlib draws when the figure is saved, with its box."""
    found = []

    def note(text, renderer):
        if text.get_visible() and text.get_text().strip():
            found.append((text.get_text(), text.get_window_extent(renderer)))

    with patch.object(Text, "draw", note):
        figure.draw_without_rendering()
    return found


def collisions(figure):
    """Texts that overlap another, or that leave the figure, by more than half a pixel."""
    texts = [(text, box.padded(-0.5)) for text, box in drawn_texts(figure)]
    outside = [text for text, box in texts if not all(figure.bbox.contains(*corner) for corner in box.corners())]
    return outside + [(one, other) for (one, box), (other, near) in combinations(texts, 2) if box.overlaps(near)]


def unexplained(report):
    tables = {"headline": shown(report.headline, report), **shown_in(report)}
    return {name: table.unexplained for name, table in tables.items() if table.unexplained}


def require_readable(results):
    """For results whose figures have been saved, and so laid out."""
    assert not unexplained(results)
    for name, figure in results.figures.items():
        assert not collisions(figure), name
    prose = " ".join([results.title, results.finding, *(one.answer + one.text for one in results.sections)])
    assert not re.search(r"\bgate\b(?!=)", prose)
