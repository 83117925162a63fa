"""Whatever a researcher does to a model, default settings give what plain torch gives."""

import gc
import itertools
import random
import weakref
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import rlt
from rlt import Architecture, backend
from rlt.models import layers, primitives
from rlt.models.primitives import gated_add, keep, linear, rms_norm

SMALL = {"width": 16, "heads": 2, "mlp_width": 32}
MERGE, MLP, LAYER = layers.Merge.forward, layers.Core.mlp, layers.DecoderLayer.forward
CALLS = 0


def after_merge(change):
    return lambda model, patch: patch.setattr(
        layers.Merge, "forward", lambda self, e, o: change(self, MERGE(self, e, o))
    )


def as_merge(forward):
    return lambda model, patch: patch.setattr(layers.Merge, "forward", forward)


def as_layer(forward):
    return lambda model, patch: patch.setattr(layers.DecoderLayer, "forward", forward)


def with_attribute(make, change):
    def edit(model, patch):
        model.merge.extra = make()
        after_merge(change)(model, patch)

    return edit


def hook_at_third_call(model, patch):
    calls = itertools.count(1)
    model.merge.register_forward_hook(lambda _, inputs, output: inputs[0] if next(calls) == 3 else output)


def hook_on_every_module(model, patch):
    hooks = torch.nn.modules.module._global_forward_hooks
    patch.setitem(hooks, -1, lambda module, _, output: output * 2 if module is model.merge else None)


def counts_in_an_attribute(self, encoded, output):
    self.calls = getattr(self, "calls", 0) + 1
    return encoded if self.calls == 2 else MERGE(self, encoded, output)


def counts_in_a_global(self, encoded, output):
    global CALLS
    CALLS += 1
    return encoded if CALLS == 2 else MERGE(self, encoded, output)


def catches_an_error(self, encoded, output):
    try:
        encoded = encoded * 2
    except TypeError:
        return encoded
    return MERGE(self, encoded, output)


def no_gate(self, encoded, output):
    normed = rms_norm(output, self.norm)
    _unused = linear(encoded, self.gate_token)
    return linear(normed, self.state, encoded)


def short_memory(self, x, core, window, memory, position):
    return LAYER(self, x, core, window, keep(memory, 4), position)


def late_skip(self, x, core, window, memory, position):
    y, window = LAYER(self, x, core, window, memory, position)
    return x if position == 3 else y, window


def frozen_position(self, x, core, window, memory, position):
    return LAYER(self, x, core, window, memory, 2)


def cut_window(self, x, core, window, memory, position):
    x, window = LAYER(self, x, core, window, memory, position)
    return x, keep(window, 1)


def no_cross_attention(self, x, core, window, memory, position):
    x, window = core.attention(x, self.attention_norm, window, position, self.config.window)
    return core.mlp(x, self.mlp_norm), window


def relu_gate(x):
    gate, value = x.chunk(2, dim=-1)
    return F.relu(gate) * value


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


class Doubling(layers.Merge):
    def __call__(self, encoded, output):
        return 2 * super().__call__(encoded, output)


def set_on_merge(name, make):
    return lambda model, patch: setattr(model.merge, name, make(model.merge))


# These are made of primitives and pure, so they must stay fused.
FUSED = {
    "nothing": lambda model, patch: None,
    "another scale": set_on_merge("scale", lambda _: 0.25),
    "no gate": as_merge(no_gate),
    "no cross-attention": as_layer(no_cross_attention),
    "a second MLP": lambda m, patch: patch.setattr(layers.Core, "mlp", lambda s, x, n: MLP(s, MLP(s, x, n), n)),
    "a computed weight": after_merge(lambda self, x: linear(x, self.state * 0.5 + self.gate_state)),
    "a frozen weight": lambda model, patch: model.to_memory.requires_grad_(False),
    "a hook on the embedding": lambda m, patch: m.embedding.register_forward_hook(lambda _, __, output: output * 2),
}
UNFUSED = {
    "a hook at the third call": hook_at_third_call,
    "a hook before a layer": lambda m, patch: m.layers[1].register_forward_pre_hook(lambda _, a: (a[0] * 2, *a[1:])),
    "a backward hook": lambda m, patch: m.merge.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 3,)),
    "a hook on the encoder": lambda m, patch: m.encoder.register_forward_hook(lambda _, __, out: (-out[0], out[1])),
    "a hook on every module": hook_on_every_module,
    "a learned scale": set_on_merge("scale", lambda _: nn.Parameter(torch.tensor(0.7))),
    "a forward of its own": set_on_merge("forward", lambda merge: MethodType(lambda _, e, o: e + o, merge)),
    "a class with __call__": set_on_merge("__class__", lambda _: Doubling),
    "a parametrization": lambda model, patch: parametrize.register_parametrization(model.merge, "state", Halved()),
    "a sum": after_merge(lambda self, x: x + x),
    "GELU": after_merge(lambda self, x: F.gelu(x)),
    "detach": after_merge(lambda self, x: linear(x, self.state, x.detach())),
    "LayerNorm": with_attribute(lambda: nn.LayerNorm(16), lambda self, x: self.extra(x)),
    "dropout": with_attribute(lambda: nn.Dropout(0.3), lambda self, x: self.extra(x)),
    "dropout on a weight": after_merge(lambda self, x: linear(x, F.dropout(self.state, 0.5), x)),
    "noise on a weight": after_merge(lambda self, x: linear(x, self.state + torch.randn(16, 16) / 9, x)),
    "a coin": with_attribute(
        lambda: random.Random(0), lambda s, x: rms_norm(x, s.norm) if s.extra.random() < 0.5 else x
    ),
    "a log": with_attribute(list, lambda s, x: s.extra.append(x) or (rms_norm(x, s.norm) if len(s.extra) > 1 else x)),
    "a counter in an attribute": as_merge(counts_in_an_attribute),
    "a counter in a global": as_merge(counts_in_a_global),
    "a test of the type": after_merge(lambda s, x: rms_norm(x, s.norm) if isinstance(x, torch.Tensor) else x),
    "a caught error": as_merge(catches_an_error),
    "a short memory": as_layer(short_memory),
    "a branch on the position": as_layer(late_skip),
    "a frozen position": as_layer(frozen_position),
    "a window that is cut": as_layer(cut_window),
    "ReLU in swiglu": lambda m, patch: patch.setattr(primitives.swiglu.__wrapped__, "__code__", relu_gate.__code__),
    "a primitive of one's own": lambda m, patch: patch.setattr(layers, "swiglu", primitives.primitive(relu_gate)),
    "ReLU for torch's SiLU": lambda model, patch: patch.setattr(F, "silu", F.relu),
    "another RoPE": lambda model, patch: patch.setattr(primitives.rotation, "__defaults__", (50.0,)),
}
EDITS = FUSED | UNFUSED


def outcome(edits, plain, options=None, shape=(3, 7), seed=0):
    """The logits, state and gradients of a newly edited model, and the way that it ran."""
    global CALLS
    CALLS = 0
    torch.manual_seed(seed)
    model, tokens = rlt.RLT(Architecture(**SMALL, **options or {})), torch.randint(6, shape)
    model(tokens)  # so that each edit has to undo a verdict on the unedited model
    with pytest.MonkeyPatch.context() as patch, rlt.plain(plain), backend.recording(usage := backend.Usage()):
        for name in edits:
            EDITS[name](model, patch)
        first, state = model.step(model.initial_state(len(tokens)), tokens[:, :2])
        second, state = model.step(state, tokens[:, 2:])
        logits = torch.cat([first, second], 1)
        logits.square().mean().backward()
    return [logits, tree_leaves(state), {name: one.grad for name, one in model.named_parameters()}], usage


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", EDITS)
def test_each_edit_gives_what_plain_torch_gives(name, capsys):
    (found, usage), (expected, _) = outcome([name], False), outcome([name], True)
    assert_same(found, expected)
    assert (usage.in_words() == "fused") == (name in FUSED)
    assert capsys.readouterr().err.count("which is the slower way") == (name not in FUSED)
    if name != "nothing":
        with pytest.raises((AssertionError, TypeError)):
            assert_same(found, outcome([], True)[0])


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(list(EDITS)), max_size=3, unique=True),
    st.fixed_dictionaries({"feedback_interval": st.integers(1, 3), "window": st.integers(1, 5), "tied": st.booleans()}),
    st.tuples(st.integers(1, 40), st.integers(3, 9)),
    st.integers(0, 99),
)
def test_random_edits_give_what_plain_torch_gives(edits, options, shape, seed):
    edits.sort(key=lambda name: name == "a parametrization")  # it makes a class of its own, which must come last
    assert_same(outcome(edits, False, options, shape, seed)[0], outcome(edits, True, options, shape, seed)[0])


def test_a_hook_acts_at_its_own_call_on_the_shipped_lookup():
    subject = rlt.load("lookup")
    programs = subject.task.draw(256, 16, 0, "test")

    def answers():
        calls = itertools.count(1)
        with subject.model.merge.register_forward_hook(lambda _, given, out: given[0] if next(calls) == 12 else out):
            return subject.answer(programs)

    found = answers()
    with rlt.plain():
        assert (found == answers()).all()
    assert (found == subject.task.solve(programs)[:, -1]).mean() < 0.3


def branches_on_a_weight(self, encoded, output):
    return encoded if self.bias[0] > 0 else MERGE(self, encoded, output)


def scales_by_a_weight(self, encoded, output):
    return gated_add(encoded, output, encoded, self.bias, float(self.norm[0]))


def computes_a_weight(self, encoded, output):
    return linear(output, self.state * 2, encoded)


CHANGES = {
    "in place": lambda weight: weight.data.add_(0.1),  # which no version counts
    "new memory": lambda weight: setattr(weight, "data", weight.data + 0.1),
    "other strides": lambda weight: setattr(weight, "data", weight.data.t() if len({*weight.shape}) == 1 else weight),
    "shared memory": lambda weight: weight.share_memory_().add_(0.1),
}


@pytest.mark.parametrize("merge", [MERGE, branches_on_a_weight, scales_by_a_weight, computes_a_weight])
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_recording_does_not_outlive_a_change_to_the_weights(change, merge, monkeypatch):
    monkeypatch.setattr(layers.Merge, "forward", merge)
    model, tokens = rlt.RLT(Architecture(**SMALL)), torch.randint(6, (2, 4))
    for _ in range(2):
        before = model(tokens)
        for weight in model.parameters():
            CHANGES[change](weight)
        with backend.recording(usage := backend.Usage()):
            found = model(tokens)
        with rlt.plain():
            assert_same(found, model(tokens))
        assert usage.in_words() == "fused"
        assert not torch.equal(found, before)


def test_a_torch_mode_sees_every_operation():
    model, tokens, counts = rlt.RLT(), torch.randint(6, (2, 3)), []
    for plain in (False, True):
        with rlt.plain(plain), FlopCounterMode(display=False) as counter:
            model(tokens)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_another_default_device():
    with torch.device("meta"), backend.recording(usage := backend.Usage()):
        subject = rlt.load("register")
        assert subject.predict(["+3 neg +1 +1 neg +2 +4"]) == ["2"]
        subject.model(torch.ones(2, 3, dtype=torch.long, device="cpu")).sum().backward()
    assert usage.in_words() == "fused"
    assert subject.model.to_memory.grad.isfinite().all()


def test_a_verdict_does_not_keep_its_model_alive():
    model = rlt.RLT()
    model(torch.randint(6, (2, 3)))
    weight = weakref.ref(model.encoder.cores[0].query)
    del model
    gc.collect()
    assert weight() is None
