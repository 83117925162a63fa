"""The studies' reports on trials with known answers, and the runner on real, tiny runs."""

import shlex

import pytest

import rlt
from rlt.causal.rates import rate
from rlt.cli import compose
from rlt.options import StudySettings
from rlt.runs.results import select
from rlt.studies import controls, matched, search, seed_runs
from rlt.studies.spread import capable, spread
from rlt.training.learner import TaskLearner
from tests.readability import require_readable


def quick(tiny, *more):
    train = " ".join(option for option in tiny if not option.startswith(("model.", "logger")))
    return ("logger=none", f"++study.extra.rlt_train='{train}'", *more)


def test_the_spread_is_over_seeds_and_leaves_out_empty_subsets():
    rows = [{"arm": "a"} | rate(count, total) for count, total in ((1, 1), (0, 99), (0, 0))]
    assert spread(rows, ["arm"]) == [{"arm": "a", "seeds": 2, "mean_rate": 0.5, "min_rate": 0, "max_rate": 1}]


def test_only_capable_seeds_and_lengths_support_conclusions():
    trials = [
        {"condition": "rlt", "command": "rlt.intervene", "index": 1, "seed": seed} | row
        for seed in (0, 1)
        for row in (
            {"kind": "summary", "gate": 0.9, "passed_gate": seed == 1},
            {"kind": "baseline", "length": 16, "rate": 0.95},
            {"kind": "baseline", "length": 32, "rate": 0.85},
        )
    ]
    assert [(row["seed"], row.get("length")) for row in capable(trials, "rlt.intervene")] == [(1, None), (1, 16)]


def test_a_diverging_seed_is_reported_and_the_rest_go_on(tiny, tmp_path, monkeypatch):
    loss = TaskLearner.loss
    monkeypatch.setattr(TaskLearner, "loss", lambda self, batch: loss(self, batch) / self.seed)
    options = quick(tiny, "study=generalization", "study.only=[parity_gru]", "study.seeds=2", "jobs=1")
    results = rlt.run("study", *options, f"out={tmp_path}")
    assert "diverged, and are in no mean: parity_gru seed 0." in results.finding
    assert [row["seed"] for row in results.tables["trainings"]] == [1]


def test_the_matched_verdict():
    def model(name, accuracy, state, given):
        run = {"condition": name, "model": name, "seed": 0}
        about = {"kind": "summary", "parameters": 1, "examples": 1, "supervision": "", "accuracy": accuracy}
        swap = {"kind": "interventions", "subset": "jointly_correct", "outcome": "donor"}
        return [run | about] + [
            run | swap | {"arm": arm, "step": 3 - remaining, "remaining": remaining} | rate(count, 10)
            for arm, counts in (("state", state), ("input", given))
            for remaining, count in enumerate(counts, 1)
        ]

    trials = [
        *model("carries", 1, [10, 10, 9], [0, 0, 1]),
        *model("rereads", 1, [8, 2, 0], [2, 8, 10]),
        *model("huginn", 1, [10, 10, 0], [0, 0, 10]),  # its step 0 is no conflict
        *model("alternates", 1, [10, 0, 10], [0, 10, 0]),
        *model("fails", 0.5, [10, 10, 10], [0, 0, 0]),
    ]
    verdicts = [(row["winner"], row["state_holds"], row["input_needs"]) for row in matched.analyse(trials).headline]
    assert verdicts == [("state", 3, None), ("input", 1, 2), ("state", 2, None), ("state", 3, 2), (None, None, None)]


def test_a_search_prefers_length_then_accuracy_then_loss():
    def chosen(*lasts):
        keys = ("length", "accuracy", "validation_loss")
        rows = [search.candidate("rlt", "", "", last and dict(zip(keys, last, strict=True))) for last in lasts]
        return [row["chosen"] for row in search.with_choices(rows)]

    assert chosen((8, 1, 0), (16, 0.6, 1), None) == [False, True, False]
    assert chosen((8, 0.9, 0.1), (8, 1, 0.3), (8, 1, 0.2)) == [False, False, True]


def test_the_seeds_are_trained_with_the_recipe_that_the_search_chose(tiny, tmp_path):
    recipes = "+study.search={frozen:training.learning_rate\\=1e-9,broken:training.learning_rate\\=1e30}"
    dropped = [f"~study.search.{name}" for name in ("adamw", "adamw_windows", "muon_windows")]
    options = quick(tiny, "study=controls", *dropped, recipes, "study.only=[parity_gru]", "study.seeds=1", "jobs=1")
    results = rlt.run("study", *options, f"out={tmp_path}")
    tried = {row["recipe"]: (row["length"] > 0, row["chosen"]) for row in results.tables["search"]}
    assert tried == {"muon": (True, True), "frozen": (True, False), "broken": (False, False)}
    for folder, seed in (("search-muon", 100), ("seed0", 0)):
        command = rlt.load(tmp_path / "runs" / "parity_gru" / folder / "0-train").about["training"]["command"]
        assert {f"seed={seed}", "training.optimizer=muon"} <= set(shlex.split(command))
    assert {row["seed"] for row in results.tables["accuracy"]} == {0}
    require_readable(results)
    with pytest.raises(ValueError, match="search_seed=100 is one of the study's own seeds"):
        rlt.run("study", *options, "seed=100", f"out={tmp_path / 'overlap'}")
    with pytest.raises(ValueError, match=r"start with rlt\.train on a task, and coconut does not"):
        rlt.run(
            "study", "study=matched", "+study.search.slow=steps\\=9", "study.only=[coconut]", f"out={tmp_path / 'x'}"
        )


@pytest.mark.parametrize(("rates", "learned"), [((1, 0.95, 0.5, 1), 8), ((0.9, 1, 1, 1), None), ((1, 1, 1, 1), 32)])
def test_a_model_has_learned_up_to_the_first_length_that_it_fails(rates, learned):
    rows = [{"length": 4 * 2**at, "mean_rate": rate} for at, rate in enumerate(rates)]
    assert controls.learned(rows[::-1])["learned_length"] == learned


def test_a_study_resumes_and_reports_failures(tiny, tmp_path, monkeypatch):
    swaps = "++study.extra.rlt_intervene='pairs=16 lengths=[16] sweep=false controls=false'"
    options = quick(tiny, swaps, "study.only=[rlt_direct]", "study.seeds=2", "jobs=1", f"out={tmp_path}")
    call = seed_runs.call

    def until_the_second_seed(module, overrides):
        if "seed=1" in overrides:
            raise KeyboardInterrupt
        call(module, overrides)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(seed_runs, "call", until_the_second_seed)
        rlt.run("study", *options)
    model = tmp_path / "runs" / "rlt_direct" / "seed0" / "0-train" / "model.safetensors"
    written, results = model.stat().st_mtime_ns, rlt.run("study", *options)
    assert model.stat().st_mtime_ns == written
    assert "no conclusion" in results.finding
    assert "rlt_direct (2 of 2 seeds)" in results.finding
    rates = [row["rate"] for row in select(results.tables["accuracy"], length=4)]
    assert results.tables["accuracy_spread"][0]["mean_rate"] == pytest.approx(sum(rates) / 2)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("study.only=[lstm]", "no condition 'lstm'"),
        ("+study.extra.rlt_probe='lenght=3'", "lenght"),
        ("+study.extra.rlt_intervene='checkpoint=parity'", "a study sets checkpoint="),
        ("+study.extra.train=a", "'train'"),
        ("+study.search.wide='model.widht=8'", "widht"),
        ("+study.search.again='seed=3'", "a study sets seed="),
    ],
)
def test_a_mistake_is_refused_before_the_first_run(option, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rlt.run("study", option, f"out={tmp_path / 'study'}")
    assert not (tmp_path / "study").exists()


def test_a_study_is_labelled_by_what_ran(tmp_path):
    def study(training):
        train = f"+study.extra.rlt_train='{training} training.max_steps=2 lengths=[16] programs=16'"
        swaps = "+study.extra.rlt_intervene='lengths=[16] pairs=16 sweep=false controls=false gate=0'"
        only = "study.conditions.rlt.commands=[rlt.train,rlt.intervene]"
        common = ("study.only=[rlt]", "study.seeds=1", "jobs=1", "logger=none", "backend=plain")
        return rlt.run("study", train, swaps, only, *common, f"out={tmp_path / str(len(training))}")

    same, wider, other = map(study, ("", "model.width=32", "model=gru task=parity"))
    assert [any(row["published"] for row in one.tables["swap_spread"]) for one in (same, wider, other)] == [1, 0, 0]
    assert "model.width=32" in wider.finding
    assert "gru on parity" in other.title and "RLT" not in other.title
    assert other.finding.startswith("This ran gru on parity")
    labels = {(row["condition"], row["task"], row["model"]) for row in select(other.trials, kind="summary")}
    assert labels == {("gru on parity (in place of rlt)", "parity", "gru (in place of rlt)")}
    assert same.provenance["backend"] == "plain"


def test_a_study_stops_when_the_code_changes_under_it(tiny, tmp_path, monkeypatch):
    call = seed_runs.call

    def and_then_edit(module, overrides):
        call(module, overrides)
        monkeypatch.setattr("rlt.models.layers.Merge.forward", lambda self, encoded, output: encoded)

    monkeypatch.setattr(seed_runs, "call", and_then_edit)
    with pytest.raises(ValueError, match="edited while the study ran"):
        rlt.run("study", *quick(tiny, "study.only=[rlt]", "study.seeds=1", "jobs=1", f"out={tmp_path}"))


LENIENT = "pairs=32 sweep_pairs=32 gate=0"
TINY_STUDIES = {
    "register": (
        ["study.only=[rlt]", f"++study.extra.rlt_intervene='{LENIENT}'"],
        ["++study.extra.rlt_probe='gate=0 length=6 fit_programs=64 programs=32 ranks=[2] subspace_steps=2'"],
        {"swaps", "positions", "accuracy", "readouts", "subspaces"},
    ),
    "lookup": (
        ["study.only=[rlt_4_keys,gru_4_keys]"],
        [f"++study.extra.rlt_intervene='{LENIENT} sweep=false'"],
        {"crossed"},
    ),
    "generalization": (["study.only=[parity_rlt2,lookup_rlt_unlimited]"], [], {"accuracy", "causes"}),
    "matched": (
        ["study.only=[gru,coconut,huginn]"],
        [f"++study.extra.{name}_eval_matched='steps=20 batch_size=8'" for name in ("coconut", "huginn")],
        set(),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_STUDIES)
def test_each_study_runs_on_two_workers(name, tiny, tmp_path):
    *options, figures = TINY_STUDIES[name]
    options = (f"study={name}", "study.seeds=1", *quick(tiny, *options[0], *options[1]))
    options = [option.replace("lengths=[4]", "lengths=[5]") for option in options]
    results = rlt.run("study", *options, f"out={tmp_path}")
    assert set(results.figures) == figures
    recorded, given = (
        compose("study", StudySettings, *one) for one in (shlex.split(results.provenance["command"])[3:], options)
    )
    assert recorded.study == given.study
    assert rlt.run("report", f"run={tmp_path}").tables == results.tables
