import shutil

import pytest

import rlt
from rlt.mechanism import lens_noise
from rlt.reporting.opening import worked_pair
from rlt.reporting.parts import PairText
from rlt.reporting.tables import latex, shown
from rlt.runs.results import Report, Section
from tests.readability import unexplained


def report_of(rows, **more):
    return Report("", "", {}, [Section("", "", tables={"t": rows}, **more)])


def test_a_column_or_an_arm_without_a_meaning_is_found():
    rows = [{"arm": "new_arm", "count": 1, "new_column": 2}]
    assert unexplained(report_of(rows)) == {"t": ["new_column", "new_arm"]}
    assert not unexplained(report_of(rows, terms={"new_column": "It is new."}, arms={"new_arm": "So is this."}))


def test_latex_has_words_for_our_names_and_keeps_a_users_text():
    rows = [{"question": "[a_b] 5% & $x^2$ \\input{x}\n~#", "arm": "decoder_kv", "mean_rate": 0.5}, {"question": "*"}]
    assert latex(shown(rows, report_of(rows))).splitlines()[1:] == [
        r"\begin{tabular}{llr}",
        r"\toprule",
        r"question & arm & mean rate \\",
        r"\midrule",
        r"{[}a\_b] 5\% \& \$x\textasciicircum{}2\$ \textbackslash{}input\{x\} \textasciitilde{}\# & decoder cache "
        r"& 50.0\% \\",
        r"{*} & -- & -- \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_every_table_comes_as_latex_and_a_notebook_shows_the_results(swaps):
    assert {path.stem for path in swaps.folder.glob("tables/*.tex")} == {*swaps.tables, "headline"}
    assert r"\begin{longtable}" in (swaps.folder / "tables/interventions.tex").read_text()
    shown_there = swaps._repr_html_()
    assert "keeps the value in its output state" in shown_there and shown_there.count("<img") == 2


def test_a_table_becomes_a_data_frame(swaps):
    pytest.importorskip("pandas")
    assert swaps.to_frame("baseline").to_dict("records") == swaps.tables["baseline"]
    assert len(swaps.to_frame()) == len(swaps.tables["interventions"])
    with pytest.raises(ValueError, match="no table named 'basline'; it has interventions, baseline"):
        swaps.to_frame("basline")


def test_the_example_is_a_typical_pair_and_not_a_lucky_one():
    outcomes = [("donor", True), ("other", False), ("other", False), ("other", False), *[("recipient", True)] * 2]
    trials = [
        {"pair": pair, "arm": "state", "outcome": outcome, "jointly_correct": jointly, "answer": "x"}
        for pair, (outcome, jointly) in enumerate(outcomes)
    ]
    pairs = {pair: PairText(str(pair), "", "", "") for pair in range(6)}
    example = worked_pair(trials, pairs, "", {"state": ""}, "answer")
    assert example.pair.recipient == "4" and "2 of the 3 jointly correct pairs" in example.typical


@pytest.mark.parametrize(
    ("disagreements", "said"),
    [([0.1, 1.4, 0.7], "is mostly noise at 1 of its 3"), ([0.1, 0.7], "is noisy at 1 of its 2"), ([0.1, 0.4], None)],
)
def test_a_lens_is_judged_by_its_two_halves(disagreements, said):
    sentence = lens_noise.sentence("The lens", disagreements, "steps", 8)
    assert said in sentence if said else sentence is None


def test_the_finding_calls_a_lens_from_two_prompts_noise(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    shutil.copy(stored / "huginn_eval/trials.jsonl", tmp_path)
    assert "lens of \u201csmall\u201d is mostly noise" in rlt.run("report", f"run={tmp_path}").finding
