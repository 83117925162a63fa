import io
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import rlt
from rlt.causal.rates import rate
from rlt.reporting.diagram import Effect, loop_diagram
from rlt.reporting.sites import site_in_words
from rlt.runs import figures
from rlt.runs.results import select
from tests.readability import collisions, drawn_texts, require_readable

LONG = "a_name of the user's own, which goes on and on and then goes on some more, $x^$ <b> \x07"


def texts(figure):
    return [text for text, _ in drawn_texts(figure)]


def test_the_check_sees_overlapping_and_clipped_text():
    figure = Figure()
    for place, text in ((0.5, "one"), (0.51, "two"), (0.99, "three")):
        figure.text(place, 0.5, text)
    assert collisions(figure) == ["three", ("one", "two")]


def test_the_main_figure_has_each_donor_rate_with_its_interval_in_words_and_in_grey(swaps):
    require_readable(swaps)
    figure = swaps.figures["interventions"]
    rows = select(swaps.tables["interventions"], subset="jointly_correct", outcome="donor")
    whiskers = np.concatenate([line.get_xdata() for line in figure.axes[0].get_lines()]).reshape(-1, 3)[:, :2]
    assert sorted(map(tuple, whiskers)) == sorted((row["low"], row["high"]) for row in rows)
    assert {"output state", "decoder cache", "0/512", "512/512"} <= set(texts(figure))
    assert not any("_" in text for one in swaps.figures.values() for text in texts(one))
    greys = [bars.get_facecolor()[0, :3] @ (0.299, 0.587, 0.114) for bars in figure.axes[0].collections]
    assert len(greys) == 3 and min(-np.diff(greys)) > 0.15


def test_the_diagram_marks_each_declared_channel_by_its_own_swap(swaps):
    written = texts(swaps.figures["loop"])
    names = ["output state", "decoder cache", "encoder memory", "encoder cache"]
    assert [written[written.index(name) + 2] for name in names] == ["100%", "0%", "0%", "0%"]
    assert "donor's answer\nin 0 of 16 swaps" in written  # no arm swaps the encoder cache alone, but the sweep does


CHARTS = {
    "lines": lambda rows: figures.lines(rows, "x", series="arm", panel="outcome", ylabel=LONG[:70], log="x"),
    "rates": lambda rows: figures.rate_bars(select(rows, x=1), LONG[:70], series="outcome"),
    "outcomes": lambda rows: figures.outcome_bars(select(rows, x=1)),
    "map": lambda rows: figures.heat_map(rows, "arm", "x", panel="outcome", label=LONG[:70]),
    "loop": lambda rows: loop_diagram(
        dict.fromkeys([LONG, "b", "c"], "carried") | {"d": "reread", "e": "reread"}, {LONG: Effect(rows[0])}, "depth"
    ),
}


@pytest.mark.parametrize("chart", CHARTS)
def test_long_and_many_labels_find_room_and_stay_text(chart):
    rows = [
        {"x": x, "arm": f"{number} {LONG}", "outcome": outcome} | rate(1000 * number, 10_000)
        for number in range(3)
        for outcome in ("donor", "other")
        for x in range(1, 81)
    ]
    figure = CHARTS[chart](rows)
    drawing = ElementTree.fromstring(figure.render(["svg"])["svg"])
    assert not collisions(figure)
    assert any("user's own" in (element.text or "") for element in drawing.findall(".//{*}text"))


def test_a_figure_is_saved_for_a_paper_whatever_the_users_settings():
    figure, pdf, png = figures.lines([{"x": 1} | rate(1, 2), {"x": 2} | rate(2, 2)], "x"), io.BytesIO(), io.BytesIO()
    figure.axes[0].set_title("A title of my own")
    figure.set_size_inches(3.3, 2.4)
    with mpl.rc_context({"pdf.fonttype": 3}):
        figure.savefig(pdf, format="pdf")
    assert b"/Type3" not in pdf.getvalue() and b"/FontFile2" in pdf.getvalue()
    figure.savefig(png, dpi=100)
    assert Image.open(png).size == pytest.approx((330, 240), abs=1)
    assert not collisions(figure)


def test_the_trace_has_every_value_on_its_axis_and_pdfs_on_request(tmp_path):
    results = rlt.run("trace", "program='+2 +2 +3 +2'", "value=0", "logger=none", f"out={tmp_path}")
    assert "1" not in {row[key] for row in results.tables["trace"] for key in ("exact", "exact_after")}
    assert [label.get_text() for label in results.figures["trace"].axes[0].get_yticklabels()] == list("01234")
    assert not (tmp_path / "figures/trace.pdf").exists()
    rlt.run("report", f"run={tmp_path}", "pdf=true")
    assert b"/FontFile2" in (tmp_path / "figures/trace.pdf").read_bytes()


@pytest.mark.parametrize(
    ("site", "step_name", "words"),
    [
        ("recurrence.0.1", "recurrence", "recurrence 1, layer 1"),
        ("cycle.2", "cycle", "cycle 3"),
        ("attention cycle.2.0", "cycle", "attention cycle 3, layer 0"),
        ("coda.0", "recurrence", "coda, layer 0"),
        ("repeat.0.layer.5", "layer", "repeat 1, layer 5"),
        ("layer.5", "layer", "layer 5"),
        ("slot.1.0", "slot", "slot 1, layer 0"),
        ("cross_attention.0", "token", "cross attention, layer 0"),
        ("last-2: a_1.5", "token", "2 before the last token: a_1.5"),
    ],
)
def test_steps_are_numbered_from_one_and_layers_from_zero(site, step_name, words):
    assert site_in_words(site, step_name) == words
