"""A result belongs to the code that made it: after a change, a run is measured anew."""

import json
import shutil
import subprocess
import sys
import threading
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import rlt
from rlt.mechanism.accuracy import evaluate
from rlt.models import layers
from rlt.models.recurrent import Recurrent
from rlt.options import EvaluateSettings
from rlt.runs import live
from rlt.tasks import Register
from rlt.training.learner import TaskLearner

AT_16 = EvaluateSettings(lengths=[16], logger="none")
MERGE = layers.Merge.forward
CLOCK = """
import numpy as np
import rlt
from {name}_hours import HOURS


class Clock(rlt.Task):
    name = "{name}"
    symbols = ("tick", "back", "stay")
    answers = ("0", "1", "2")

    def step(self, value, symbol):
        return (value + (symbol == 0) - (symbol == 1)) % HOURS

    def solve(self, programs):
        return super().solve(programs) * (np.arange(programs.shape[1]) < 99)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def solved(results):
    return results.tables["accuracy"][0]["count"]


def without_feedback(self, encoded, output):
    return encoded


def test_a_model_in_memory_is_reopened_only_while_it_is_unchanged(capsys):
    subject = rlt.load("register")
    first = evaluate(AT_16, subject)
    assert (solved(first), evaluate(AT_16, subject).folder) == (1024, first.folder)
    assert "already finished" in capsys.readouterr().err
    subject.model.merge.scale = 0.0
    assert solved(evaluate(AT_16, subject)) == 201
    with pytest.raises(ValueError, match="made by other code: the model"):
        evaluate(AT_16.model_copy(update={"out": str(first.folder)}), subject)
    subject.model.merge.scale = 1.0
    with subject.model.merge.register_forward_hook(lambda _, inputs, output: inputs[0]):
        assert solved(evaluate(AT_16, subject)) == 201
    assert evaluate(AT_16, subject).folder == first.folder


def test_keep_measures_the_model_with_its_hooks_and_leaves_it_as_it_was():
    subject = rlt.load("register")
    subject.model.merge.register_forward_hook(lambda _, inputs, output: inputs[0])
    before = live.describe(subject.model)
    assert solved(evaluate(AT_16.model_copy(update={"keep": {"encoder_memory": 99, "encoder_kv": 99}}), subject)) == 201
    assert live.describe(subject.model) == before


def test_a_class_that_is_changed_in_memory_is_measured_anew(monkeypatch):
    assert solved(evaluate(AT_16)) == 1024
    monkeypatch.setattr(layers.Merge, "forward", without_feedback)
    assert solved(evaluate(AT_16)) == 201


class Total(NamedTuple):
    total: torch.Tensor


LAST_TOKEN_READ = 99


class Adder(Recurrent):
    def initial_state(self, batch):
        return Total(torch.zeros(batch, 1))

    def step(self, state, tokens):
        totals = [state.total]
        for at, token in enumerate(tokens.split(1, dim=1)):
            total = torch.where(token == 4, -totals[-1], totals[-1] + (token + 1) * (token < 4)) % 5
            totals.append(total if at <= LAST_TOKEN_READ else totals[-1])
        return -(torch.stack(totals[1:], 1) - torch.arange(5)).abs(), Total(totals[-1])


def test_a_model_that_changes_only_after_token_20_is_measured_anew(monkeypatch):
    settings, subject = EvaluateSettings(lengths=[32], logger="none"), rlt.Checkpoint(Adder(), Register())
    assert solved(evaluate(settings, subject)) == 1024
    monkeypatch.setitem(globals(), "LAST_TOKEN_READ", 20)
    assert solved(evaluate(settings, subject)) < 300


def test_a_model_that_cannot_be_looked_into_is_never_reopened(capsys):
    subject = rlt.Checkpoint(Adder(), Register())
    subject.model.lock = threading.Lock()
    assert evaluate(AT_16, subject).folder != evaluate(AT_16, subject).folder
    assert (
        "cannot be resumed or reopened: there is no telling when an object of the class lock" in capsys.readouterr().err
    )


def test_an_edited_plugin_that_had_patched_a_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(layers.Merge, "forward", MERGE)  # so that the plugin's patch is undone afterwards
    patch = (
        "from rlt.models.layers import Merge\nold = Merge.forward\nMerge.forward = lambda s, e, o: old(s, e, o * {})"
    )
    (tmp_path / "ablation.py").write_text(patch.format(0))
    for _ in range(2):
        assert solved(rlt.run("evaluate", "plugin=ablation.py", "lengths=[16]", "logger=none")) == 201
    (tmp_path / "ablation.py").write_text(patch.format(1))
    with pytest.raises(ValueError, match="restart Python"):
        rlt.run("evaluate", "plugin=ablation.py", "lengths=[16]", "logger=none")


@pytest.mark.parametrize(
    ("file", "old", "new", "length"),
    [("", "- (symbol == 1)", "+ (symbol == 1)", 4), ("_hours", "3", "2", 4), ("", "< 99", "< 20", 32)],
)
def test_an_edited_plugin_is_the_one_that_runs(file, old, new, length, tiny, tmp_path):
    name = f"clock{len(file)}_{length}"
    (tmp_path / f"{name}.py").write_text(CLOCK.format(name=name))
    (tmp_path / f"{name}_hours.py").write_text("HOURS = 3")
    rlt.run("train", *tiny, f"plugin={name}.py", f"task.name={name}", "out=model")

    def expected():
        results = rlt.run("evaluate", f"plugin={name}.py", "checkpoint=model", f"lengths=[{length}]", "logger=none")
        return results.folder, [row["expected"] for row in results.trials if row["kind"] == "program"]

    before, edited = expected(), tmp_path / f"{name}{file}.py"
    assert expected() == before
    edited.write_text(edited.read_text().replace(old, new))
    assert expected()[1] != before[1]
    (tmp_path / f"{name}.py").write_text(CLOCK.format(name=name).replace('"tick", "back"', '"back", "tick"'))
    with pytest.raises(ValueError, match="other symbols or answers"):
        expected()


def stopped_at_15(options, monkeypatch):
    loss = TaskLearner.loss
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TaskLearner, "loss", lambda self, batch: loss(self, batch) * (1 / (self.steps_done < 15)))
        rlt.run("train", *options)


def with_dropout(self, encoded, output):
    return F.dropout(MERGE(self, encoded, output), 0.2, self.training)


def test_a_model_with_dropout_trains_resumes_exactly_and_is_measured_without_it(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(layers.Merge, "forward", with_dropout)
    whole = rlt.run("train", *tiny, "out=whole")
    assert capsys.readouterr().err.count("the slower way") == 1
    assert whole.provenance["backend"].startswith("partly fused and partly plain, because")
    stopped_at_15((*tiny, "out=cut"), monkeypatch)
    assert rlt.run("train", *tiny, "out=cut").trials == whole.trials
    assert (tmp_path / "cut/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    subject = rlt.load("whole")
    assert not subject.model.training
    answers = [row["answer"] for row in evaluate(AT_16, subject).trials[:1024]]
    subject.model.train()
    assert [
        row["answer"] for row in evaluate(AT_16.model_copy(update={"out": "new"}), subject).trials[:1024]
    ] == answers
    assert subject.model.merge.training


def test_a_training_is_not_resumed_by_other_code(tiny, tmp_path, monkeypatch):
    stopped_at_15((*tiny, "out=run"), monkeypatch)
    saved = (tmp_path / "run/work/checkpoint.pt").read_bytes()
    monkeypatch.setattr(layers.Merge, "forward", without_feedback)
    with pytest.raises(ValueError, match="made by other code"):
        rlt.run("train", *tiny, "out=run")
    assert (tmp_path / "run/work/checkpoint.pt").read_bytes() == saved


def test_provenance_records_the_backend():
    fused, plain = (
        rlt.run("intervene", "lengths=[4]", "pairs=8", "logger=none", f"backend={way}") for way in ("auto", "plain")
    )
    assert (fused.provenance["backend"], plain.provenance["backend"]) == ("fused", "plain")
    assert fused.tables["interventions"] == plain.tables["interventions"]


def test_a_folder_of_the_first_release_is_not_taken_for_a_result_of_this_one(stored, tiny):
    shutil.copytree(stored / "rlt_train", "run")
    with pytest.raises(ValueError, match="made by other code: the source"):
        rlt.run("train", *tiny, "training.max_steps=20", "out=run")


def provenance_of(checkout, done):
    assert done.returncode == 0, done.stderr
    folder = checkout.folder / done.stdout.split("Files:")[1].split()[0]
    return json.loads((folder / "results.json").read_text())["provenance"]


@pytest.mark.slow
def test_an_edit_of_the_source_is_measured_anew_and_named(checkout, tiny):
    git = ["git", "-C", checkout.folder, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    (checkout.folder / ".gitignore").write_text("__pycache__/")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *arguments], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    evaluation, training = ("-m", "rlt.evaluate", "lengths=[16]", "logger=none"), ("-m", "rlt.train", *tiny)
    before, trained = checkout.python(*evaluation), checkout.python(*training)
    assert "already finished" in checkout.python(*evaluation, env={"PYTHONHASHSEED": "7"}).stderr
    checkout.edit("rlt/models/layers.py", "self.scale = config.feedback_scale", "self.scale = 0.0")
    after, retrained = checkout.python(*evaluation), checkout.python(*training)
    assert "1024/1024" in before.stdout and "201/1024" in after.stdout
    old, new = (provenance_of(checkout, done)["code"] for done in (before, after))
    assert (old["commit"], new["commit"]) == (head, f"{head}+changes")
    assert old["hash"] != new["hash"]
    assert len({provenance_of(checkout, done)["hashes"]["weights"] for done in (trained, retrained)}) == 2


@pytest.mark.slow
def test_a_process_that_holds_old_code_leaves_no_result_for_the_new(checkout):
    run = "print(rlt.run('evaluate', 'lengths=[16]', 'logger=none').tables['accuracy'][0]['total'])"
    edit = """
import pathlib, rlt, rlt.mechanism.accuracy
path = pathlib.Path("rlt/mechanism/accuracy.py")
path.write_text(path.read_text().replace("task.draw(count,", "task.draw(count // 2,"))
"""
    assert checkout.python("-c", edit + run).stdout == "1024\n"
    assert checkout.python("-c", f"import rlt; {run}").stdout == "512\n"
