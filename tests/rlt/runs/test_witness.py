"""A checkpoint opens only in code that computes what the training's code did."""

import pytest
import torch

import rlt
from rlt.models import layers
from rlt.tasks import Register

MERGE = layers.Merge.forward


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def no_gate(self, encoded, output):
    return layers.linear(layers.rms_norm(output, self.norm), self.state, encoded)


def late_change(self, x, core, window, memory, position, forward=layers.DecoderLayer.forward):
    return forward(self, x * (1 if position <= 20 else 2), core, window, memory, position)


@pytest.mark.parametrize(("kind", "forward"), [(layers.Merge, no_gate), (layers.DecoderLayer, late_change)])
def test_a_checkpoint_is_refused_by_code_that_computes_something_else(kind, forward, tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(kind, "forward", forward)
        rlt.run("train", *tiny, "lengths=[32]", "out=edited")
        rlt.load("edited")
    with pytest.raises(ValueError, match=r"does not compute what was saved in edited.*check_code=false"):
        rlt.run("evaluate", "checkpoint=edited", "logger=none")
    assert len(rlt.load("edited", check_code=False).predict(["+1"])) == 1
    results = rlt.run("evaluate", "checkpoint=edited", "check_code=false", "lengths=[4]", "logger=none")
    assert "check_code=false" in results.provenance["command"]


def test_a_checkpoint_opens_in_other_code_that_computes_the_same(untrained, monkeypatch):
    calls = []
    monkeypatch.setattr(layers.Merge, "forward", lambda *given: calls.append(1) or MERGE(*given) + 0)
    rlt.load(untrained.folder)
    assert calls


def test_a_loop_that_amplifies_rounding_is_not_taken_for_other_code(tmp_path, monkeypatch):
    subject = rlt.Checkpoint(rlt.RLT(), Register())
    with torch.no_grad():
        for parameter in subject.model.parameters():
            parameter *= 4 if parameter.ndim == 2 else 1
        tokens = subject.tokens(subject.task.draw(4, 200, 0, "test"))
        fused = subject.model(tokens)
        with rlt.plain():
            assert (subject.model(tokens) - fused).abs().max() > 1
    rlt.checkpoint.save(tmp_path, subject.model, rlt.Architecture(), subject.task, {}, 200)
    monkeypatch.setattr(layers.Merge, "forward", lambda *given: MERGE(*given) + 0)
    rlt.load(tmp_path)
    monkeypatch.setattr(layers.Merge, "forward", no_gate)
    with pytest.raises(ValueError, match="does not compute"):
        rlt.load(tmp_path)
