"""A plugin's model goes through training, loading and an experiment under its own name; and our models' dropout."""

import json
import sys
from pathlib import Path

import pytest
import torch

import rlt
from rlt import backend
from rlt.checkpoint import build
from rlt.models.recurrent import KINDS
from rlt.tasks import Register

LSTM = Path(__file__).parents[3] / "examples" / "lstm.py"
OWN = (f"plugin={LSTM}", "model.kind=lstm")


@pytest.fixture(autouse=True)
def _forgets_plugins(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = dict(KINDS)
    yield
    KINDS.clear()
    KINDS.update(before)


def test_the_lstm_example_trains_loads_and_is_studied(tiny, tmp_path):
    folder = tmp_path / "run"
    trained = rlt.run("train", *tiny, *OWN, "+model.options.forget_bias=2.5", "model.heads=5", f"out={folder}")
    assert trained.summary["model"] == "lstm"
    assert trained.summary["parameters"] == 6 * 16 + 33 * 64 + 17 * 5
    assert "++model.options.forget_bias=2.5" in trained.provenance["command"].split()
    architecture = json.loads((folder / "model.json").read_text())["architecture"]
    assert (architecture["kind"], architecture["options"]) == ("lstm", {"forget_bias": 2.5})

    del KINDS["lstm"]  # as in a new process
    with pytest.raises(ValueError, match=r"^there is no model of the kind 'lstm'.* plugin=FILE.py$"):
        rlt.load(folder)
    loaded = rlt.load(folder, plugin=LSTM)
    assert loaded.model.forget_bias == 2.5
    assert loaded.hashes["weights"] == trained.provenance["hashes"]["weights"]

    options = ("lengths=[4]", "pairs=8", "sweep=false", "controls=false", "logger=none", f"out={tmp_path / 'swaps'}")
    swaps = rlt.run("intervene", OWN[0], f"checkpoint={folder}", *options)
    assert {"output_state", "cell"} <= {row["arm"] for row in swaps.tables["interventions"]}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.kind=lstm"], "no model of the kind 'lstm'"),
        ([*OWN, "+model.options.forget=1"], "options of the model lstm are wrong.*'forget'"),
        (["+model.options.forget_bias=1"], "options of the model rlt are wrong"),
    ],
)
def test_a_wrong_kind_or_option_is_refused(overrides, message, tiny, tmp_path):
    with pytest.raises(ValueError, match=message):
        rlt.run("train", *tiny, *overrides, f"out={tmp_path}")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda logits: logits.roll(-1, 1), "depend on later tokens"), (lambda logits: logits[:, -1], r"shape \[2, 5\]")],
)
def test_a_model_that_looks_ahead_or_skips_tokens_is_refused(spoil, message, tiny, tmp_path):
    class Spoiled(rlt.GRU):
        name = "spoiled"

        def step(self, state, tokens):
            logits, state = super().step(state, tokens)
            return spoil(logits), state

    with pytest.raises(ValueError, match=message):
        rlt.run("train", *tiny, "model.kind=spoiled", f"out={tmp_path}")


def test_a_subclass_keeps_our_names_and_rules():
    with pytest.raises(ValueError, match="already a built-in model named 'gru'"):
        type("Mine", (rlt.RLT,), {"name": "gru"})
    type("Mine", (rlt.RLT,), {"name": "mine"})
    with pytest.raises(ValueError, match="tied cores need equal"):
        build(rlt.Architecture(kind="mine", decoder_depth=3), Register())


@pytest.mark.parametrize("kind", ["rlt", "gru", "transformer"])
def test_dropout_acts_only_in_training_and_keeps_the_fast_path(kind):
    whole, dropping = (build(rlt.Architecture(kind=kind, dropout=share), Register()) for share in (0, 0.3))
    dropping.load_state_dict(whole.state_dict())
    tokens = torch.randint(6, (4, 5))
    with backend.recording(usage := backend.Usage()):
        assert not torch.allclose(dropping(tokens), whole(tokens), atol=0.01)
    assert not usage.reasons
    assert torch.equal(dropping.eval()(tokens), whole(tokens))
