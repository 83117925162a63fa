"""`rlt.forming`, on a training whose kept models are known."""

import json
import shutil

import pytest
import torch

import rlt
from rlt import checkpoint
from rlt.options import Architecture
from rlt.runs.folders import kept_folder
from rlt.runs.results import select

QUICK = ("length=8", "pairs=32", "logger=none")


@pytest.fixture
def planted(tmp_path):
    """The shipped model at steps 10, 30 and 40, and an untrained one at steps 0 and 20."""
    shipped = rlt.load("register")
    untrained = checkpoint.build(Architecture(), shipped.task).eval()
    for step, model in zip(range(0, 50, 10), (untrained, shipped.model) * 2 + (shipped.model,), strict=True):
        folder = tmp_path / "run" if step == 40 else kept_folder(tmp_path / "run", step)
        training = {"command": "python -m rlt.train seed=0 device=cpu", "steps": step}
        checkpoint.save(folder, model, Architecture(), shipped.task, training, 4)
    return tmp_path / "run"


def test_each_step_has_the_rates_of_intervene_and_the_finding_needs_them_to_last(planted, tmp_path):
    results = rlt.run("forming", f"checkpoint={planted}", *QUICK, f"out={tmp_path / 'all'}")
    assert results.summary["capable_from"] == results.summary["formed_from/output_state"] == 30
    assert results.summary["formed_from/decoder_kv"] is None
    alone = ("lengths=[8]", "pairs=32", "sweep=false", "controls=false", "logger=none", f"out={tmp_path / 'one'}")
    table = rlt.run("intervene", f"checkpoint={kept_folder(planted, 20)}", *alone).tables["interventions"]
    for arm in ("identity", "output_state", "decoder_kv", "encoder_memory"):
        ours, theirs = select(results.tables["forming"], arm=arm, training_step=20), select(table, arm=arm)
        assert [(row["count"], row["low"]) for row in ours] == [(row["count"], row["low"]) for row in theirs]

    card = kept_folder(planted, 10) / "model.json"
    card.write_text(card.read_text().replace("seed=0", "seed=1"))
    with pytest.raises(ValueError, match="kept by another training"):
        rlt.run("forming", f"checkpoint={planted}", *QUICK)
    shutil.rmtree(planted / "kept")
    with pytest.raises(ValueError, match=r"training\.keep_every=25"):
        rlt.run("forming", f"checkpoint={planted}", *QUICK)


def test_keeping_models_changes_no_training_and_a_weak_one_gets_no_verdict(tiny, untrained, tmp_path):
    run = rlt.run("train", *tiny, "training.keep_every=15", f"out={tmp_path / 'run'}").folder
    assert (run / "model.safetensors").read_bytes() == (untrained.folder / "model.safetensors").read_bytes()
    cards = sorted(run.glob("kept/*/model.json"))
    assert [json.loads(card.read_text())["training"]["steps"] for card in cards] == [0, 15, 30]
    first, middle, last = (rlt.load(card).model.head for card in cards)
    assert torch.equal(last, rlt.load(run).model.head)
    assert not torch.equal(first, middle) and not torch.equal(middle, last)
    results = rlt.run("forming", f"checkpoint={run}", *QUICK, f"out={tmp_path / 'forming'}")
    assert "no conclusion is drawn" in results.finding
    assert [row["training_step"] for row in results.tables["accuracy"]] == [0, 15, 30]
    assert rlt.run("report", f"run={results.folder}").tables == results.tables
