"""The model's properties. Each is a function, which must hold for the model and fail for a broken one."""

import numpy as np
import pytest
import torch
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map_only

import rlt
from rlt import Architecture
from rlt.checkpoint import build
from rlt.cli import compose
from rlt.models import layers, primitives
from rlt.options import TrainSettings
from rlt.tasks import Register

PRESETS = ["rlt", "rlt2", "rlt0", "gru", "transformer"]


def preset(name):
    return build(compose("train", TrainSettings, f"model={name}").model, Register())


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def oracle(model, tokens):
    """The proposal's equations for one program, a position at a time, with complex numbers for RoPE."""
    w, config = {name: value.double().numpy() for name, value in model.state_dict().items()}, model.config

    def norm(x, name):
        return x / np.sqrt((x**2).mean() + 1e-6) * w[name]

    def turn(x, position):
        z = x.reshape(config.heads, -1).view(complex)
        return (z * np.exp(1j * position / 10_000 ** (np.arange(z.shape[1]) / z.shape[1]))).view(float).ravel()

    def attention(q, entries):
        keys, values = (np.array(part).reshape(len(entries), config.heads, -1) for part in zip(*entries, strict=True))
        scores = np.exp(np.einsum("hd,thd->ht", q.reshape(config.heads, -1), keys) / np.sqrt(keys.shape[2]))
        return np.einsum("ht,thd->hd", scores / scores.sum(1, keepdims=True), values).ravel()

    def self_attention(x, core, cache, position, window):
        key, value = np.split(w[f"{core}.key_value"] @ x, 2)
        cache.append((turn(key, position), value))
        return w[f"{core}.out"] @ attention(turn(w[f"{core}.query"] @ x, position), cache[-(window or 10**9) :])

    def mlp(x, core):
        gate, value = np.split(w[f"{core}.up"] @ x, 2)
        return w[f"{core}.down"] @ (gate / (1 + np.exp(-gate)) * value)

    caches, windows = [[] for _ in range(config.encoder_depth)], [[] for _ in range(config.decoder_depth)]
    memory, logits, fed_back = [], [], w.get("merge.first_output")
    for t, token in enumerate(tokens):
        x = w["embedding.weight"][token]
        for i, cache in enumerate(caches):
            core = f"encoder.cores.{i}"
            x = x + self_attention(norm(x, f"encoder.attention_norms.{i}"), core, cache, t, config.encoder_window)
            x = x + mlp(norm(x, f"encoder.mlp_norms.{i}"), core)
        x = norm(x, "encoder.final_norm")
        memory.append(np.split(w["to_memory"] @ x, 2))
        if config.feedback_interval:
            r = norm(fed_back, "merge.norm")
            gate = np.hstack([w["merge.gate_token"], w["merge.gate_state"]]) @ np.hstack([x, r]) + w["merge.bias"]
            x = x + config.feedback_scale / (1 + np.exp(-gate)) * (w["merge.state"] @ r)
        for i, window in enumerate(windows):
            core, own = f"encoder.cores.{i}" if config.tied else f"own_cores.{i}", f"layers.{i}"
            x = x + self_attention(norm(x, f"{own}.attention_norm"), core, window, t, config.window)
            query = w[f"{own}.query"] @ norm(x, f"{own}.cross_norm")
            x = x + w[f"{own}.out"] @ attention(query, memory[-(config.memory_window or 10**9) :])
            x = x + mlp(norm(x, f"{own}.mlp_norm"), core)
        if config.feedback_interval and (t + 1) % config.feedback_interval == 0:
            fed_back = x
        logits.append(w["head"] @ norm(x, "final_norm"))
    return np.array(logits)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"feedback_interval": 3, "feedback_scale": 0.3, "window": 2},
        {"feedback_interval": 0},
        {"tied": False, "encoder_depth": 1, "decoder_depth": 3, "encoder_window": 3, "memory_window": 2},
        {"width": 24, "heads": 3},
    ],
)
@torch.no_grad()
def test_logits_follow_the_equations(options):
    model, tokens = rlt.RLT(Architecture(**options)), torch.randint(6, (2, 11))
    for parameter in model.parameters():  # gains of 1 and a bias of 0 would hide a misplaced one
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    expected = np.stack([oracle(model, row.tolist()) for row in tokens])
    np.testing.assert_allclose(model(tokens), expected, atol=2e-5)
    np.testing.assert_allclose(model.double()(tokens), expected, atol=1e-10)


def test_sizes():
    assert size(rlt.RLT()) == size(preset("rlt")) == 132_736
    assert all(abs(size(preset(name)) / 132_736 - 1) < 0.05 for name in ("gru", "transformer"))


@torch.no_grad()
def later_tokens_change_nothing(model):
    tokens = torch.randint(6, (3, 11))
    changed = [torch.cat([tokens[:, :cut], (tokens[:, cut:] + 1) % 6], 1) for cut in range(1, 11)]
    return all(
        torch.allclose(model(one)[:, :cut], model(tokens)[:, :cut], atol=1e-6) for cut, one in enumerate(changed, 1)
    )


@torch.no_grad()
def stepping_equals_the_whole_pass(model, pieces):
    tokens, state, logits = torch.randint(6, (3, 11)), model.initial_state(3), []
    for piece in tokens.split(pieces, dim=1):
        output, state = model.step(state, piece)
        logits.append(output)
    return torch.allclose(torch.cat(logits, 1), model(tokens), atol=1e-5)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "plain"])
def test_prefix_consistency(name, dtype):
    model = preset(name).to(dtype)
    assert later_tokens_change_nothing(model)
    assert all(stepping_equals_the_whole_pass(model, pieces) for pieces in (1, [2, 1, 6, 2], [5, 6]))


def test_prefix_consistency_fails_without_the_causal_mask(monkeypatch):
    attention = primitives.F.scaled_dot_product_attention
    monkeypatch.setattr(primitives.F, "scaled_dot_product_attention", lambda q, k, v, *_, **__: attention(q, k, v))
    assert not later_tokens_change_nothing(rlt.RLT().double())


def test_stepping_fails_when_the_position_is_lost(monkeypatch):
    step = rlt.RLT.step
    monkeypatch.setattr(rlt.RLT, "step", lambda self, state, tokens: step(self, state._replace(position=0), tokens))
    assert not stepping_equals_the_whole_pass(rlt.RLT(), 1)


@pytest.mark.parametrize("name", PRESETS)
def test_a_step_leaves_its_state_alone(name):
    model = preset(name)
    state = model.step(model.initial_state(2), torch.randint(6, (2, 6)))[1]
    before = tree_map_only(torch.Tensor, torch.clone, state)
    model.step(state, torch.randint(6, (2, 3)))
    torch.testing.assert_close(tree_leaves(state), tree_leaves(before), rtol=0, atol=0)


def gradient_from_the_past(model, open_channel):
    """The gradient of the last logits at the first tokens' embeddings, with every other channel cut."""
    state = model.step(model.initial_state(1), torch.tensor([[5, 0, 0]]))[1]
    cut = tree_map_only(torch.Tensor, torch.Tensor.detach, state)
    kept = cut._replace(**{open_channel: getattr(state, open_channel)}) if open_channel else cut
    logits = model.step(kept, torch.tensor([[1, 2]]))[0]
    return torch.autograd.grad(logits[0, -1, 0], model.embedding.weight)[0][[5, 0]].norm()


@pytest.mark.parametrize("channel", ["output_state", "decoder_kv", "encoder_memory", "encoder_kv"])
def test_each_path_carries_gradient_alone(channel, monkeypatch):
    assert gradient_from_the_past(rlt.RLT(), channel) > 1e-5
    assert gradient_from_the_past(rlt.RLT(), None) == 0

    step = rlt.RLT.step

    def truncated(self, state, tokens):
        detached = tree_map_only(torch.Tensor, torch.Tensor.detach, getattr(state, channel))
        return step(self, state._replace(**{channel: detached}), tokens)

    monkeypatch.setattr(rlt.RLT, "step", truncated)
    assert gradient_from_the_past(rlt.RLT(), channel) == 0


def passes_gradcheck():
    model, tokens = rlt.RLT(Architecture(width=4, heads=2, mlp_width=3)).double(), torch.randint(6, (1, 6))
    names, values = zip(*model.named_parameters(), strict=True)

    def logits(*weights):
        return functional_call(model, dict(zip(names, weights, strict=True)), tokens)[:, -1]

    return torch.autograd.gradcheck(logits, values, raise_exception=False, fast_mode=True)


def test_gradcheck_of_the_whole_model():
    assert passes_gradcheck()


def test_gradcheck_fails_when_the_feedback_is_detached(monkeypatch):
    monkeypatch.setattr("rlt.models.rlt.newest", lambda history: history[:, -1:].detach())
    assert not passes_gradcheck()


@torch.no_grad()
def positions_seen(window):
    """With one layer, no feedback and no other attention, only the window reaches back."""
    only = {"feedback_interval": 0, "encoder_window": 1, "memory_window": 1, "encoder_depth": 1, "decoder_depth": 1}
    model = rlt.RLT(Architecture(**only, **window))
    logits = model(torch.cat([torch.zeros(1, 9), torch.eye(9)]).long())[:, -1]
    return ((logits[1:] - logits[0]).abs().amax(1) > 1e-6).nonzero().flatten().tolist()


def test_the_window_is_exactly_four(monkeypatch):
    assert positions_seen({}) == [5, 6, 7, 8]
    assert positions_seen({"window": 5}) == [4, 5, 6, 7, 8]
    model = rlt.RLT()
    assert [one.shape[1] for one in model.step(model.initial_state(1), torch.randint(6, (1, 9)))[1].decoder_kv] == [
        3,
        3,
    ]
    attend = layers.attend
    monkeypatch.setattr(layers, "attend", lambda q, history, heads, window: attend(q, history, heads, window + 1))
    assert positions_seen({}) != [5, 6, 7, 8]


def weights_used_twice(model, monkeypatch):
    uses = []
    for primitive in (primitives.linear, primitives.rms_norm):

        def counted(x, weight, *rest, run=primitive):
            uses.append(id(weight))
            return run(x, weight, *rest)

        monkeypatch.setattr(layers, primitive.__name__, counted)
    model(torch.zeros(1, 1).long())
    return {name for name, parameter in model.named_parameters() if uses.count(id(parameter)) == 2}


def test_cores_are_shared_and_norms_are_not(monkeypatch):
    cores = {f"encoder.cores.{i}.{name}" for i in (0, 1) for name in ("query", "key_value", "out", "up", "down")}
    assert weights_used_twice(rlt.RLT(), monkeypatch) == cores
    assert weights_used_twice(rlt.RLT(Architecture(tied=False)), monkeypatch) == set()
    broken = rlt.RLT()
    broken.layers[0].mlp_norm = broken.encoder.mlp_norms[0]
    assert weights_used_twice(broken, monkeypatch) > cores


def without_gradient(model):
    model(torch.randint(6, (8, 9)))[:, -1].square().sum().backward()
    return [name for name, one in model.named_parameters() if one.grad is None or not one.grad.any()]


@pytest.mark.parametrize("name", PRESETS)
def test_every_parameter_gets_a_gradient(name):
    assert without_gradient(preset(name)) == []
    broken = preset(name)
    broken.spare = torch.nn.Parameter(torch.ones(1))
    assert without_gradient(broken) == ["spare"]
