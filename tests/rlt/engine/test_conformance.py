"""Each way to get an adapter wrong is named."""

import pytest
import torch
from torch import nn

import rlt
from tests.rlt.engine.toys import HIDDEN, Copier, Mirror, Reader, copying_pairs

PROMPTS = ["a x ?", "b y ?"]


class InPlace(Copier):
    def step(self, state, inputs, k):
        state.hidden.add_(super().step(state, inputs, k).hidden)
        return state


class Random(Copier):
    def step(self, state, inputs, k):
        return super().step(state._replace(hidden=state.hidden + torch.rand(9)), inputs, k)


class Stashing(Copier):
    def start(self, inputs, seeds):
        self.stash = super().start(inputs, seeds)
        return self.stash

    def step(self, state, inputs, k):
        return super().step(state._replace(tokens=self.stash.tokens), inputs, k)


class Undeclared(Copier):
    def __init__(self):
        super().__init__()
        del self.channels["tokens"]

    def steps(self, inputs):
        return 2


class Rereading(Copier):
    def readout(self, state, inputs):
        return super().readout(state, inputs) + self.start(inputs, []).tokens[:, 1]


class Mixing(Copier):
    def step(self, state, inputs, k):
        return super().step(state._replace(hidden=state.hidden - state.hidden.mean(0)), inputs, k)


class EveryPosition(Copier):
    def readout(self, state, inputs):
        return state.hidden


class TwoResults(Copier):
    def step(self, state, inputs, k):
        return None, state


class Hasty(Reader):
    def advance(self, state, inputs, first, stop):
        return self.step(state, inputs, stop - 1)


class Doubling(Copier):
    def readout(self, state, inputs):
        return self.unembed(2 * state.hidden[:, -1])


def with_axes(**layout):
    model = Copier()
    return changed(model, activations={"attention": rlt.Activation(model.joins, "input", **layout)})


def changed(model, **attributes):
    vars(model).update(attributes)
    return model


def with_channel(name, role, axes=HIDDEN):
    return changed(Copier(), channels=Copier().channels | {name: rlt.Channel(role, axes=axes)})


@pytest.mark.parametrize("model", [Copier(), Reader(), Mirror()])
def test_sound_adapters_pass(model):
    assert rlt.check_model(model, PROMPTS) is None


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (rlt.Looped(), "lacks start and steps and step and readout and channels and prompter"),
        (InPlace(), "`step` writes to hidden in place"),
        (Random(), "`step` is not pure"),
        (Stashing(), "`step` is not pure.*keep something on the model"),
        (Undeclared(), "state outside the channels.*field tokens is no channel"),
        (Rereading(), "state outside the channels.*reads `inputs`"),
        (Mixing(), "rows of a batch affect each other"),
        (EveryPosition(), r"`readout` must give logits of the shape \[batch, vocab\]"),
        (TwoResults(), "must give the next state alone"),
        (Hasty(), "`advance` does not give"),
        (with_channel("memory", "carried"), "memory is no field of the state"),
        (with_channel("tokens", "carried"), "no step changes it"),
        (with_channel("hidden", "reread"), "a step changes it"),
        (with_channel("hidden", "carried", "batch"), "its Channel must name them"),
        (changed(Copier(), activations={"mlp": rlt.Activation([nn.Identity()])}), "mlp is never computed"),
        (Doubling(), "`unembed` of the final state is not the readout"),
        (with_axes(), "must say where its positions are"),
        (with_axes(axes="batch heads positions width"), "must name each of those"),
        (with_axes(axes="batch positions (heads width)", heads=5), "does not divide into heads and width"),
        (changed(Copier(), prompter=rlt.Prompter()), "lacks prompter.whole_words"),
        (changed(Mirror(), causal=True), "set `causal = False`"),
    ],
)
def test_a_fault_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        rlt.check_model(model, PROMPTS)


def test_no_experiment_runs_on_a_faulty_adapter(examine):
    with pytest.raises(ValueError, match="rows of a batch affect each other"):
        examine(Mixing(), "depth", copying_pairs())
