"""Most runs here are stored ones with their trials rewritten, so that every count is known beforehand."""

import json
import shutil
from pathlib import Path

import pytest

import rlt
from rlt.comparison.conditions import conditions_of, labels
from rlt.comparison.finished import find_runs, read_runs
from rlt.reporting.sheet import Sheet
from rlt.runs.results import select


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    """Figures are built but not rendered, which takes most of a comparison's time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Sheet, "render", lambda *_: {"png": b"", "svg": b""})


def compare(*options):
    return rlt.run("compare", *options, "logger=none")


def lines(folder):
    return [json.loads(line) for line in (Path(folder) / "trials.jsonl").read_text().splitlines()]


def write(folder, trials, record):
    Path(folder).mkdir(parents=True)
    (Path(folder) / "trials.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*trials, record]))


@pytest.fixture
def training(stored):
    """Writes a training whose weights' hash is its folder's name, and which solves `solved` of 16 programs."""

    def make(folder, seed, solved=16, passed=True, **model):
        *trials, record = lines(stored / "rlt_train")
        for index, row in enumerate(select(trials, kind="program")):
            row["correct"] = index < solved
        select(trials, kind="training")[0]["passed_gate"] = passed
        record["config"]["seed"] = seed
        record["config"]["model"] |= model
        record["provenance"]["hashes"]["weights"] = Path(folder).name
        write(folder, trials, record)

    return make


@pytest.fixture
def swap(stored):
    """Writes an `rlt.intervene` with 8 pairs at each length. `joint` are jointly correct, and `moved` of those move."""

    def make(folder, seed=0, moved=0, joint=8, solved=((4, 8),), checkpoint="lookup", code=None, **hashes):
        *old, record = lines(stored / "rlt_intervene")
        trials = [*select(old, kind="subject"), *select(old, kind="arm")[:2]]  # identity and output_state
        trials += [
            {"kind": "swap", "length": length, "step": 2, "arm": row["arm"], "pair": pair}
            | {"jointly_correct": pair < joint, "recipient_correct": pair < right}
            | {"outcome": "donor" if row["arm"] == "output_state" and pair < moved else "recipient"}
            for length, right in solved
            for row in select(trials, kind="arm")
            for pair in range(8)
        ]
        record["config"] |= {"seed": seed, "checkpoint": checkpoint}
        record["hashes"] |= {"weights": Path(checkpoint).name} | hashes
        record["code"] = {"source": "", "libraries": "", "objects": Path(checkpoint).name} | (code or {})
        write(folder, trials, record)

    return make


def sizes(*names):
    """The number of runs under each label."""
    conditions = conditions_of(read_runs(find_runs(names)))
    return {label: len(one.runs) for label, one in zip(labels(conditions), conditions, strict=True)}


def moved_rows(results):
    return select(results.tables["comparison"], arm="output_state")


def test_the_mean_is_of_the_seeds_rates_and_not_of_their_pooled_counts(swap):
    swap("sweep/a", seed=0, moved=8, joint=8)
    swap("sweep/b", seed=1, moved=1, joint=2)
    swap("sweep/c", seed=2, joint=0)
    results = compare("runs=sweep")
    (row,) = moved_rows(results)
    assert (row["seeds"], row["mean_rate"], row["min_rate"], row["max_rate"]) == (2, 0.75, 0.5, 1.0)  # pooled: 0.9
    assert row["counts"] == "8/8, 1/2, 0/0"
    assert "on one model" in results.finding
    (own,) = select(results.tables["interventions"], seed=1, arm="output_state", subset="all", outcome="donor")
    assert (own["count"], own["total"]) == (1, 8)
    assert moved_rows(compare("runs=sweep", "subset=all", "outcome=recipient"))[0]["counts"] == "0/8, 7/8, 8/8"


def test_a_run_below_its_gate_is_marked_and_counts_only_in_accuracy(swap):
    swap("a", seed=0, moved=8, solved=((4, 8), (6, 8)))
    swap("b", seed=1, moved=2, solved=((4, 4), (6, 4)))
    swap("c", seed=2, moved=4, solved=((4, 8), (6, 6)))
    results = compare("runs=[a,b,c]")
    found = {(row["length"], row["counts"]): row["below_gate"] for row in moved_rows(results)}
    assert found == {(4, "8/8, 4/8"): 0, (4, "2/8"): 1, (6, "8/8"): 0, (6, "2/8, 4/8"): 2}
    assert [(row["mean_rate"], row["below_gate"]) for row in results.tables["baseline_spread"]] == [
        (pytest.approx(20 / 24), 1),
        (pytest.approx(18 / 24), 2),
    ]
    assert "below the required accuracy, and are marked so: all runs (1 of 3 runs)" in results.finding
    (axes,) = (one for one in results.figures["comparison"].axes if one.get_title() == "output state")
    curves = {line.get_label(): list(line.get_ydata()) for line in axes.get_lines()}
    assert curves == {"all runs": [0.75, 1.0], "all runs (below the required accuracy)": [0.25, 0.375]}


def test_trainings_are_labelled_by_what_differs_and_failures_stay_in_the_mean(training):
    training("runs/a", 0, solved=16, window=2)
    training("runs/b", 1, solved=4, passed=False, window=2)
    training("runs/c", 0, solved=8, window=8)
    results = compare("runs=[runs/*]")
    found = [(row["condition"], row["mean_rate"], row["below_gate"]) for row in results.headline]
    assert found == [("model.window=2", 0.625, 1), ("model.window=8", 0.5, 0)]
    assert len(results.figures["loss"].axes[0].get_lines()) == 3


def test_a_short_label_admits_that_more_differs(training):
    training("a", 0)
    training("b", 0, width=32, heads=4, window=2, tied=False)
    results = compare("runs=[a,b]")
    assert [row["condition"] for row in results.headline] == ["model.width=16, ...", "model.width=32, ..."]
    assert "differ in model.width, model.heads, model.tied, model.window." in results.finding


def test_checkpoints_belong_together_only_if_their_trainings_differ_in_nothing_but_the_seed(training, swap):
    for name, seed, window in (("m0", 0, 4), ("m1", 1, 4), ("wide", 2, 8), ("retrained", 3, 4)):
        training(name, seed, window=window)
    for name in ("m0", "m1", "wide"):
        swap(f"swaps/{name}", checkpoint=name)
    swap("swaps/stale", checkpoint="retrained", weights="what the folder held before")
    assert sizes("swaps") == {
        "checkpoint=trained, trained.model.window=4": 2,
        "checkpoint=retrained": 1,
        "checkpoint=trained, trained.model.window=8": 1,
    }


def test_two_seeds_on_each_of_two_models_are_not_four_seeds(training, swap):
    for model in (0, 1):
        training(f"m{model}", model)
        for seed in (0, 1):
            swap(f"swaps/{model}{seed}", seed, checkpoint=f"m{model}")
    assert sizes("swaps") == {"seed=0": 2, "seed=1": 2}


def test_two_trainings_with_one_seed_are_not_two_seeds(training, swap):
    for name in ("first", "second"):
        training(name, 0)
        swap(f"swaps/{name}", checkpoint=name)
    assert sorted(sizes("swaps").values()) == [1, 1]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"code": {"source": "edited"}}, "code="),
        ({"code": {"objects": "hooked"}}, "objects=hooked"),
        ({"weights": "other"}, "weights=other"),
    ],
)
def test_runs_of_other_code_or_weights_stay_apart(change, named, swap):
    swap("a", seed=0)
    swap("b", seed=1, **change)
    _, second = sizes("a", "b")
    assert second.startswith(named)


def test_an_edited_file_of_pairs_keeps_runs_apart_but_drawn_pairs_do_not(stored):
    for prompts in (None, "pairs.csv"):
        for seed in (0, 1):
            *trials, record = lines(stored / "huginn_eval")
            record["config"] |= {"seed": seed, "prompts": prompts}
            record["hashes"]["pairs"] = f"version{seed}"
            kept = [row for row in trials if row["kind"] in ("plan", "pair", "control")]
            write(f"runs/{prompts}{seed}", kept, record)
    assert list(sizes("runs").values()) == [2, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "name the runs"),
        ("runs=[a,missing]", "missing is not the folder of a run or of a sweep"),
        ("runs=[a,model]", "a is rlt.intervene and model is rlt.train"),
        ("runs=[a,a]", "a is given twice"),
        ("runs=[a,copy]", "a and copy hold the same run"),
        ("runs=sweep", "the run in sweep/stopped has not finished"),
        ("runs=a table=loss", "no table of rates named 'loss'"),
        ("runs=a outcome=nobody", "no outcome 'nobody'; it has recipient, donor"),
    ],
)
def test_refusals_are_one_line_and_leave_no_folder(options, message, swap, training):
    swap("a")
    swap("sweep/done")
    training("model", 0)
    shutil.copytree("a", "copy")
    Path("sweep/stopped").mkdir()
    Path("sweep/stopped/run.json").write_text("{}")
    with pytest.raises(ValueError, match=message) as refusal:
        compare(*options.split())
    assert "\n" not in str(refusal.value)
    assert not Path("outputs").exists()


def test_a_stored_run_gives_its_own_counts_and_the_comparison_rebuilds_without_it(stored):
    shutil.copytree(stored / "coconut_train", "old")
    (old,) = json.loads(Path("old/results.json").read_text())["tables"]["validation"]
    results = compare("runs=old", "out=both")
    assert results.headline[0]["counts"] == f"{old['count']}/{old['total']}"
    shutil.rmtree("old")
    written = Path("both/results.json").read_text()
    Path("both/results.json").unlink()
    rlt.run("report", "run=both")
    assert Path("both/results.json").read_text() == written
    with pytest.raises(ValueError, match="gathers runs"):
        compare("runs=both")
