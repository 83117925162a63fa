import json
import shlex
from pathlib import Path

import pytest
import yaml

import rlt
from rlt import cli
from rlt.comparison.conditions import conditions_of
from rlt.comparison.finished import read_runs
from rlt.options import StudySettings
from rlt.reporting.sheet import Sheet


@pytest.fixture(autouse=True)
def _elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_study_file_runs_under_its_own_name(tiny, monkeypatch):
    monkeypatch.setattr(Sheet, "render", lambda *_: {"png": b"", "svg": b""})
    training = f"rlt.train {' '.join(tiny)} model.kind=gru task.name=parity training.max_steps=1"
    tests = [f"rlt.evaluate lengths=[4] programs={programs}" for programs in (8, 12)]
    conditions = {"mine": {"commands": [training]}, "tested": {"seeds": 1, "commands": [training, *tests]}}
    Path("my widths.yaml").write_text(yaml.safe_dump({"name": "widths", "seeds": 9, "conditions": conditions}))
    results = rlt.run("study", "study=my widths.yaml", "study.seeds=2", "jobs=1", "logger=none")
    assert results.title == "The widths study"
    assert results.folder.name.startswith("study-widths-")

    def counts(pattern):
        runs = [json.loads(path.read_text()) for path in sorted(results.folder.glob(f"runs/{pattern}/results.json"))]
        return ", ".join("{count}/{total}".format(**run["tables"]["accuracy"][0]) for run in runs)

    rows = results.tables["rlt_train_comparison"] + results.tables["rlt_evaluate_comparison"]
    assert [(row["condition"], row["seeds"], row["counts"]) for row in rows] == [
        ("mine", 2, counts("mine/*/0-train")),
        ("tested", 1, counts("tested/*/0-train")),
        ("tested, command 1", 1, counts("tested/*/1-evaluate")),
        ("tested, command 2", 1, counts("tested/*/2-evaluate")),
    ]
    assert [row["training_seed"] for row in results.tables["rlt_evaluate_runs"]] == [0, 0]
    assert len(conditions_of(read_runs(results.folder.glob("runs/mine/*/0-train")))) == 1
    assert rlt.run("report", f"run={results.folder}").tables == results.tables
    repeated = cli.compose("study", StudySettings, *shlex.split(results.provenance["command"])[3:])
    assert repeated.study == cli.compose("study", StudySettings, "study=my widths.yaml", "study.seeds=2").study


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "study=mine.yaml is not a file"),
        ("conditions: [", "not valid YAML"),
        ("- rlt.train", "needs `conditions:`"),
        ("{name: register, conditions: {}}", "the name of our register study"),
        ("conditions: {}", "the mine study has no conditions"),
        ("conditions: {../up: {commands: [rlt.train]}}", "should match pattern"),
        ("conditions: {a: {commands: [rlt.train, rlt model=register]}}", "sets model= for each run of rlt"),
    ],
)
def test_a_bad_study_file_is_refused_before_any_run(text, message):
    if text:
        Path("mine.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        rlt.run("study", "study=mine.yaml")
    assert not Path("outputs").exists()
