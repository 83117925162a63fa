import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import rlt
from rlt import backend
from rlt.causal.lenses import LensFit
from rlt.options import Curriculum, TrainingRecipe, TrainSettings
from rlt.runs.results import select
from rlt.tasks import make_task
from rlt.training.curriculum import CurriculumData
from rlt.training.learner import TaskLearner

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]
STORED = Path(__file__).parents[2] / "stored"
# Promotes at every validation, so that a resume must restore the curriculum, and then anneals.
MOVING = (
    "curriculum.promote_at=0",
    "curriculum.longest=4",
    "training.gate=0",
    "training.anneal=15",
    "training.max_steps=99",
)


def weights(results):
    return (results.folder / "model.safetensors").read_bytes()


def test_the_default_command_learns_the_task(tmp_path):
    results = rlt.run(
        "train", "seed=0", "curriculum=short_to_long", "lengths=[16,128]", "logger=none", f"out={tmp_path}"
    )
    assert results.summary["passed_gate"]
    assert results.summary["steps"] <= 600
    assert results.summary["accuracy_at_16"] >= 0.995
    assert results.summary["accuracy_at_128"] >= 0.99
    assert rlt.load(tmp_path).predict(["+3 neg", "+3 neg +1", "+1"]) == ["2", "3", "1"]


def test_a_run_that_fails_its_gate_says_so_and_keeps_its_results(untrained):
    assert "did NOT reach" in untrained.finding
    record = json.loads((untrained.folder / "results.json").read_text())
    assert (record["format"], record["summary"]["steps"], record["summary"]["passed_gate"]) == (1, 30, False)
    assert record["provenance"]["hashes"]["weights"] == rlt.load(untrained.folder).hashes["weights"]
    for name in ("config.yaml", "trials.jsonl", "report.html", "figures/training.png", "figures/accuracy.svg"):
        assert (untrained.folder / name).stat().st_size


@pytest.mark.parametrize(("needs_full_length", "steps"), [(True, 30), (False, 10)])
def test_the_gate_waits_for_the_full_length(needs_full_length, steps, tiny, tmp_path):
    options = (*MOVING, "training.anneal=0", f"training.gate_needs_full_length={needs_full_length}")
    assert rlt.run("train", *tiny, *options, f"out={tmp_path}").summary["steps"] == steps


def test_seed_zero_really_seeds(untrained, tiny, tmp_path, monkeypatch):
    torch.manual_seed(123)
    assert weights(rlt.run("train", *tiny, "seed=0", f"out={tmp_path / 'same'}")) == weights(untrained)
    assert weights(rlt.run("train", *tiny, "seed=1", f"out={tmp_path / 'other'}")) != weights(untrained)
    monkeypatch.setattr("rlt.training.stages.seeded_torch", lambda *_: torch.random.fork_rng(devices=[]))
    assert weights(rlt.run("train", *tiny, "seed=0", f"out={tmp_path / 'unseeded'}")) != weights(untrained)


def interrupted_at(step, options, monkeypatch):
    loss = TaskLearner.loss

    def stop(self, batch):
        if self.steps_done == step:
            raise KeyboardInterrupt
        return loss(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TaskLearner, "loss", stop)
        rlt.run("train", *options)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("device", DEVICES)
def test_resuming_is_exact(device, optimizer, tiny, tmp_path, monkeypatch):
    tiny = (*tiny, f"device={device}", f"training.optimizer={optimizer}")
    whole, options = (
        rlt.run("train", *tiny, *MOVING, f"out={tmp_path / 'whole'}"),
        (*tiny, *MOVING, f"out={tmp_path / 'cut'}"),
    )
    for step in (3, 15, 20, 44):
        interrupted_at(step, options, monkeypatch)
    with pytest.raises(ValueError, match="has not finished"):
        rlt.load(tmp_path / "cut")
    resumed = rlt.run("train", *options)
    assert (weights(resumed), resumed.trials) == (weights(whole), whole.trials)

    forgetful = (*tiny, *MOVING, f"out={tmp_path / 'forgetful'}")
    interrupted_at(15, forgetful, monkeypatch)
    monkeypatch.setattr(torch.optim.AdamW, "load_state_dict", lambda *_: None)
    assert weights(rlt.run("train", *forgetful)) != weights(whole)


@cuda
@pytest.mark.parametrize("model", ["rlt", "rlt2", "transformer"])
def test_cuda_graphs_give_the_weights_of_plain_torch(model, tiny, tmp_path):
    options = (*tiny, *MOVING, f"model={model}", "device=cuda")
    graphed, plain = (
        rlt.run("train", *options, f"backend={way}", f"out={tmp_path / way}") for way in ("auto", "plain")
    )
    assert (graphed.provenance["backend"], plain.provenance["backend"]) == ("graphed", "plain")
    assert (weights(graphed), graphed.trials) == (weights(plain), plain.trials)


def test_a_resumed_run_remembers_how_its_earlier_steps_ran(tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TaskLearner, "on_train_start", lambda _: backend.ran_plain("of a passing doubt"))
        interrupted_at(15, (*tiny, f"out={tmp_path}"), monkeypatch)
    assert rlt.run("train", *tiny, f"out={tmp_path}").provenance["backend"].endswith("because of a passing doubt")


def test_a_finished_run_trains_no_further_and_another_config_is_refused(untrained, tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(untrained.folder, tmp_path / "run")
    monkeypatch.delattr(TaskLearner, "loss")
    with pytest.raises(ValueError, match=r"another config \(seed=0; this one has seed=1\)"):
        rlt.run("train", *tiny, "seed=1", f"out={folder}")
    again = rlt.run("train", *tiny, f"out={folder}")
    assert (weights(again), again.summary) == (weights(untrained), untrained.summary)


def test_reading_the_losses_less_often_changes_nothing(untrained, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.training.module.READ_EVERY_STEP", set())
    assert rlt.run("train", *tiny, f"out={tmp_path}").trials == untrained.trials


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_loss_stops_the_run_and_spares_the_checkpoint(device, at_once, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.training.module.READ_EVERY_STEP", {device} if at_once else set())
    loss = TaskLearner.loss
    monkeypatch.setattr(TaskLearner, "loss", lambda self, batch: loss(self, batch) / (self.steps_done < 14))
    with pytest.raises(ValueError, match="NaN or infinite at step 15"):
        rlt.run("train", *tiny, f"device={device}", f"out={tmp_path}")
    kept = torch.load(tmp_path / "work" / "checkpoint.pt", weights_only=True)["state_dict"]
    assert kept.pop("_extra_state")["history"][-1]["step"] == 10
    assert all(one.isfinite().all() for one in kept.values())


def test_a_pickle_that_would_run_code_is_refused(tiny, tmp_path, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    interrupted_at(15, (*tiny, f"out={tmp_path}"), monkeypatch)
    (tmp_path / "work" / "checkpoint.pt").write_bytes(pickle.dumps(MakesAFolder(), protocol=2))
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged"):
        rlt.run("train", *tiny, f"out={tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_curricula():
    def lengths(data):
        return {data.batch(step)[0].shape[1] - 1 for step in range(200)}

    data, maxima = CurriculumData(make_task("register"), Curriculum(), TrainingRecipe(batch_size=2), 0), []
    assert lengths(data) == {1, 2}
    for accuracy in (0.94, *[0.95] * 7):
        data.advance(accuracy)
        maxima.append(data.maximum)
    assert maxima == [2, 3, 4, 6, 9, 13, 16, 16]
    direct = Curriculum(shortest=4, start=None)
    assert lengths(CurriculumData(make_task("register"), direct, TrainingRecipe(batch_size=2), 0)) == set(range(4, 17))
    odd = Curriculum(start=None, longest=7)
    assert lengths(CurriculumData(make_task("mod5"), odd, TrainingRecipe(batch_size=2), 0)) == {1, 3, 5, 7}


@pytest.mark.parametrize(("supervise", "changes"), [("final", False), ("prefixes", True)])
def test_only_the_final_value_is_supervised_by_default(supervise, changes):
    data = CurriculumData(
        make_task("register"), Curriculum(shortest=4, start=None), TrainingRecipe(supervise=supervise), 0
    )
    learner, (tokens, answers) = TaskLearner(TrainSettings(training=data.recipe)), data.batch(0)
    other = torch.cat([(answers[:, :-1] + 1) % 5, answers[:, -1:]], dim=1)
    assert (learner.loss((tokens, answers)) != learner.loss((tokens, other))) == changes
    assert TrainingRecipe().supervise == "final"


@pytest.mark.parametrize(
    ("name", "program", "answer"),
    [
        ("register", "+3 neg +1", "3"),
        ("register_gru", "+3 neg +1", "3"),
        ("lookup", "a=2 b=4 c=0 d=1 +b neg +1 +a", "4"),
        ("lookup_long", "a=2 b=4 c=0 d=1 +b neg +1 +a", "4"),
        ("recall", "c=1 a=2 +a c=4 neg +c", "2"),
        ("parity", "1 0 1 1", "1"),
        ("s5_swaps", "12 25", "25341"),
        ("s5", "21345 15342", "25341"),
        ("mod5", "3 + 4 * 2 - 1", "0"),
        ("brackets", "( 3 - ( 2 * 4 ) )", "0"),
        ("addition", "5 2 + 7 9", "2 2 1"),
    ],
)
def test_shipped_checkpoints(name, program, answer):
    checkpoint = rlt.load(name)
    assert checkpoint.predict([program]) == [answer]
    assert checkpoint.about["training"]["passed_gate"]
    assert checkpoint.about["training"]["command"].startswith("python -m rlt.train seed=0 ")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-9], "truncated"),
        ("model.safetensors", lambda data: data[:-4] + b"\1\2\3\4", "does not hold the weights"),
        ("model.json", lambda data: data[:40], "damaged"),
        ("model.json", lambda data: b'{"model_type": "gpt2"}', "not written by this project"),
        ("model.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "has format 2"),
        ("model.json", lambda data: data.replace(b'"rlt"', b'"os.system"'), "does not describe"),
        ("model.json", lambda data: data.replace(b'"width": 16', b'"width": 32'), "do not fit"),
    ],
)
def test_bad_checkpoints_are_refused_by_name(file, change, message, untrained, tmp_path):
    path = shutil.copytree(untrained.folder, tmp_path / "run") / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        rlt.load(path.parent)


def test_format_1_still_opens(tmp_path):
    """These files stay as they are. A later format adds its own folder, and migrates this one."""
    folder = shutil.copytree(STORED / "format1", tmp_path / "run")
    checkpoint, stored = rlt.load(folder), json.loads((folder / "results.json").read_text())
    rebuilt = rlt.run("report", f"run={folder}")
    for name, rows in stored["tables"].items():
        assert rebuilt.tables[name] == [pytest.approx(row) for row in rows]
    answers = checkpoint.answer(checkpoint.task.draw(16, 4, 0, "test"))
    assert list(map(str, answers)) == [row["answer"] for row in select(rebuilt.trials, kind="program")]
    assert LensFit.load(folder / "lens.safetensors", checkpoint.hashes["weights"]).mean.shape == (2, 16, 16)
