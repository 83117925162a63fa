"""The model's properties. Each is a function, which must hold for the model and fail for a broken one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map_only

import rlt
from rlt import Architecture, backend
from rlt.checkpoint import build
from rlt.cli import compose
from rlt.engine.arms import Site, Write
from rlt.engine.conformance import check_model
from rlt.engine.rollouts import Rollout, run_arm
from rlt.models import layers, primitives
from rlt.options import TrainSettings
from rlt.tasks import Register

PRESETS = ["rlt", "rlt2", "rlt0", "gru", "transformer"]


def preset(name):
    return build(compose("train", TrainSettings, f"model={name}").model, Register())


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def oracle(model, tokens, visit=lambda name, layer, position, value: value):
    """The proposal's equations for one program, a position at a time, with complex numbers for RoPE.

    `visit` sees each activation, and gives the value that goes on.
    """
    w, config = {name: value.double().numpy() for name, value in model.state_dict().items()}, model.config

    def norm(x, name):
        return x / np.sqrt((x**2).mean() + 1e-6) * w[name]

    def turn(x, position):
        z = x.reshape(config.heads, -1).view(complex)
        return (z * np.exp(1j * position / 10_000 ** (np.arange(z.shape[1]) / z.shape[1]))).view(float).ravel()

    def attention(q, entries, kind="softmax"):
        keys, values = (np.array(part).reshape(len(entries), config.heads, -1) for part in zip(*entries, strict=True))
        scores = np.exp(np.einsum("hd,thd->ht", q.reshape(config.heads, -1), keys) / np.sqrt(keys.shape[2]))
        weights = scores / scores.sum(1, keepdims=True)
        if kind == "latest":
            shares = scores / (1 + scores)
            weights = np.stack([shares[:, t] * (1 - shares[:, t + 1 :]).prod(1) for t in range(len(entries))], 1)
        return np.einsum("ht,thd->hd", weights, values).ravel()

    def self_attention(x, core, cache, position, window, kind="softmax"):
        position = 0 if kind == "latest" else position
        key, value = np.split(w[f"{core}.key_value"] @ x, 2)
        cache.append((turn(key, position), value))
        return attention(turn(w[f"{core}.query"] @ x, position), cache[-(window or 10**9) :], kind)

    def mlp(x, core):
        gate, value = np.split(w[f"{core}.up"] @ x, 2)
        return w[f"{core}.down"] @ (gate / (1 + np.exp(-gate)) * value)

    caches, windows = [[] for _ in range(config.encoder_depth)], [[] for _ in range(config.decoder_depth)]
    memory, logits, places, fed_back = [], [], [-1], w.get("merge.first_output")
    for t, token in enumerate(tokens):
        x = w["embedding.weight"][token]
        if config.separators:
            places.append(0 if t == 0 or token in config.separators else places[-1] + 1)
            own, before = (2**0.5 * np.exp(2j * np.pi * places[at] * np.arange(1, 9) / 18) for at in (-1, -2))
            x = np.hstack([own.imag, own.real, before.imag, before.real, x[32:]])
        for i, cache in enumerate(caches):
            core = f"encoder.cores.{i}"
            heads = self_attention(norm(x, f"encoder.attention_norms.{i}"), core, cache, t, config.encoder_window)
            x = x + w[f"{core}.out"] @ visit("encoder_attention", i, t, heads)
            x = x + visit("encoder_mlp", i, t, mlp(norm(x, f"encoder.mlp_norms.{i}"), core))
            x = visit("encoder_residual", i, t, x)
        x = norm(x, "encoder.final_norm")
        memory.append(np.split(w["to_memory"] @ x, 2))
        if config.feedback_interval:
            r = norm(fed_back, "merge.norm")
            gate = np.hstack([w["merge.gate_token"], w["merge.gate_state"]]) @ np.hstack([x, r]) + w["merge.bias"]
            x = x + config.feedback_scale * visit("gate", 0, t, 1 / (1 + np.exp(-gate))) * (w["merge.state"] @ r)
        for i, window in enumerate(windows):
            core, own = f"encoder.cores.{i}" if config.tied else f"own_cores.{i}", f"layers.{i}"
            normed = norm(x, f"{own}.attention_norm")
            heads = self_attention(normed, core, window, t, config.window, config.window_attention)
            x = x + w[f"{core}.out"] @ visit("decoder_attention", i, t, heads)
            query = w[f"{own}.query"] @ norm(x, f"{own}.cross_norm")
            heads = attention(query, memory[-(config.memory_window or 10**9) :], config.memory_attention)
            x = x + w[f"{own}.out"] @ visit("cross_attention", i, t, heads)
            x = x + visit("decoder_mlp", i, t, mlp(norm(x, f"{own}.mlp_norm"), core))
            x = visit("decoder_residual", i, t, x)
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
        {"memory_attention": "latest", "window_attention": "latest", "feedback_interval": 3},
        {"separators": (2, 4)},
    ],
)
@torch.no_grad()
def test_logits_follow_the_equations(options):
    model, tokens = rlt.RLT(Architecture(**options)).eval(), torch.randint(6, (2, 11))
    for parameter in model.parameters():  # gains of 1 and a bias of 0 would hide a misplaced one
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    expected = np.stack([oracle(model, row.tolist()) for row in tokens])
    np.testing.assert_allclose(model(tokens), expected, atol=2e-5)
    np.testing.assert_allclose(model.double()(tokens), expected, atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"tied": False, "decoder_depth": 3, "feedback_interval": 2}])
@torch.no_grad()
def test_every_activation_is_read_and_written_as_in_the_equations(options):
    model, tokens = rlt.RLT(Architecture(width=16, heads=2, mlp_width=32, **options)), torch.randint(6, (1, 5))
    model.merge.bias += torch.randn(16)
    run, values = Rollout(rlt.Checkpoint(model, Register()).looped(), tokens), {}
    oracle(model, tokens[0].tolist(), lambda name, layer, t, value: values.setdefault((name, layer, t), value))
    sites = [site for site in run.sites(run.model.activations) if site.step == 3]
    assert [(site.name, *site.layers, 3) for site in sites] == [key for key in values if key[2] == 3]
    for site in sites:
        key, by_head = (site.name, *site.layers, 3), "attention" in site.name
        np.testing.assert_allclose(run.read(site)[0, 0], values[key], atol=2e-5)
        kept = np.arange(16) < 8 * by_head  # of attention only the second head is zeroed
        expected = oracle(model, tokens[0].tolist(), lambda *at, key=key, kept=kept: at[3] * (kept | (at[:3] != key)))
        changed = run_arm(run, [Write(replace(site, heads=[1] if by_head else None), "zero")])
        np.testing.assert_allclose(changed.logits()[0], expected[-1], atol=2e-5)
        assert not torch.allclose(changed.logits(), run.logits(), atol=1e-4)
    with backend.recording(usage := backend.Usage()):
        model(tokens)
    assert usage.in_words() == "fused"  # no hook is left behind


@torch.no_grad()
def test_a_narrowed_channel_is_the_rows_of_the_weights_that_make_it():
    model, tokens = rlt.RLT(Architecture(width=16, heads=2, mlp_width=32)), torch.randint(6, (2, 5))
    run = Rollout(rlt.Checkpoint(model, Register()).looped(), tokens)
    encoded = model.encoder(model.embedding(tokens[:, :4]), model.encoder.empty(2), 0)[0]
    found = run.read(Site("encoder_memory", 4, heads=[0], parts=["values"], positions=[1, -1]))
    torch.testing.assert_close(found, encoded[:, [1, 3]] @ model.to_memory[16:24].T)
    for name in ("encoder_kv", "decoder_kv"):
        found = run.read(Site(name, 4, layers=[1], heads=[1], parts=["keys"]))
        assert torch.equal(found, getattr(run.state(4), name)[1][..., 8:16])
    gru = preset("gru")
    run = Rollout(rlt.Checkpoint(gru, Register()).looped(), tokens)
    torch.testing.assert_close(run.read(Site("output_state", 5, layers=[0])), gru.layers(gru.embedding(tokens))[1][0])


@pytest.mark.parametrize("name", ["rlt", "rlt0", "rlt2", "gru", "transformer"])
def test_each_model_keeps_to_the_protocol(name):
    check_model(rlt.Checkpoint(preset(name), Register()).looped(), ["+1 neg +2 +3", "+4 +4 neg +1"])


@torch.no_grad()
def test_a_computed_weight_keeps_its_site_and_a_removed_call_loses_it(monkeypatch):
    model, tokens = rlt.RLT(Architecture(width=16, heads=2, mlp_width=32)), torch.randint(6, (1, 3))
    looped, site = rlt.Checkpoint(model, Register()).looped(), Site("encoder_mlp", 1, layers=[0])
    before = Rollout(looped, tokens).read(site)
    torch.nn.utils.parametrizations.weight_norm(model.encoder.cores[0], "down")
    torch.testing.assert_close(Rollout(looped, tokens).read(site), before)
    monkeypatch.setattr(type(model.merge), "forward", lambda self, encoded, output: encoded)
    with pytest.raises(ValueError, match="computes gate in the layers"):
        Rollout(looped, tokens).read(Site("gate", 1))


@pytest.mark.parametrize("task", ["recall", "addition"])
def test_a_task_can_be_trained_without_its_changes_to_the_model(task):
    assert compose("train", TrainSettings, f"task={task}").model != Architecture()
    assert compose("train", TrainSettings, f"task={task}", "tuned=none").model == Architecture()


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


def test_places_are_counted_across_steps_and_dealt_anew_only_in_training():
    model = rlt.RLT(Architecture(separators=(2,))).eval()
    check_model(rlt.Checkpoint(model, Register()).looped(), ["+1 +3 neg +2 +1", "+3 +1 +1 +3 +4"])
    given = torch.tensor([[5, 0, 2, 1, 1]] * 8), torch.zeros(8, 5, 64), model.initial_state(8).place
    (codes, place), (dealt, same_place) = model.places(*given), model.places.train()(*given)
    assert place.tolist() == same_place.tolist() == [[2]] * 8
    assert not torch.allclose(dealt, codes)
    own, before = dealt[..., :16], dealt[..., 16:32]
    assert torch.equal(own[:, :-1], before[:, 1:])
    places = torch.tensor([0, 1, 0, 1, 2])
    assert ((own[:, :, None] == own[:, None]).all(-1) == (places[:, None] == places)).all()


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


def passes_gradcheck(length=6):
    model, tokens = rlt.RLT(Architecture(width=4, heads=2, mlp_width=3)).double(), torch.randint(6, (1, length))
    names, values = zip(*model.named_parameters(), strict=True)

    def logits(*weights):
        return functional_call(model, dict(zip(names, weights, strict=True)), tokens)[:, -1]

    return torch.autograd.gradcheck(logits, values, raise_exception=False, fast_mode=True)


def test_gradcheck_of_the_whole_model():
    assert passes_gradcheck()


def test_gradcheck_fails_when_the_feedback_is_detached(monkeypatch):
    monkeypatch.setattr("rlt.models.rlt.newest", lambda history: history[:, -1:].detach())
    assert not passes_gradcheck(length=2)  # torch explains a failure by a slow pass over every weight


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


def test_attention_for_one_query_is_the_general_attention():
    query, history = torch.randn(3, 1, 12), torch.randn(3, 7, 24)
    torch.testing.assert_close(primitives.attend_one(query, history, 3), primitives.attend(query, history, 3, None))
