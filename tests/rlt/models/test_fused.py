"""The kernels against plain torch in float64."""

import copy
from collections import deque

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import rlt
from rlt import Architecture, backend
from rlt.models.fused import definitions, launch, memory, threads

WINDOWS = st.none() | st.integers(1, 20)
ATTENTIONS = st.sampled_from(["softmax", "latest"])


@st.composite
def architectures(draw):
    width, heads = draw(st.sampled_from([(16, 1), (16, 4), (32, 2), (48, 4), (64, 4), (80, 2), (96, 4), (128, 4)]))
    return Architecture(
        width=width,
        heads=heads,
        mlp_width=draw(st.sampled_from([16, 48, 160])),
        tied=False,
        encoder_depth=draw(st.integers(1, 2)),
        decoder_depth=draw(st.integers(1, 2)),
        window=draw(st.integers(1, 6)),
        feedback_scale=draw(st.sampled_from([0.1, 1.0])),
        feedback_interval=draw(st.integers(0, 4)),
        encoder_window=draw(WINDOWS),
        memory_window=draw(WINDOWS),
        memory_attention=draw(ATTENTIONS),
        window_attention=draw(ATTENTIONS),
    )


def everything(model, tokens, cut):
    """Logits, the last state and every gradient, of a pass that is carried across one cut."""
    state, logits = model.initial_state(len(tokens)), []
    for piece in (tokens[:, :cut], tokens[:, cut:]):
        if piece.numel():
            output, state = model.step(state, piece)
            logits.append(output)
    outputs = [torch.cat(logits, 1), *(leaf for leaf in tree_leaves(state) if torch.is_tensor(leaf) and leaf.numel())]
    loss = sum((one * torch.arange(one.numel()).view(one.shape).sin()).sum() for one in outputs)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return [*outputs, *gradients]


@given(architectures(), st.integers(1, 70), st.integers(1, 24), st.integers(0, 23))
@example(Architecture(), 300, 3, 0)  # more tiles than groups
@example(Architecture(), 5, 140, 3)  # the small tiles of long programs
@example(Architecture(width=160, heads=2, feedback_interval=3), 19, 30, 1)  # several spans, and sums cut along k
@example(Architecture(), 2, 2, 1)  # weights that are not packed
@example(Architecture(memory_attention="latest", window_attention="latest", window=40), 5, 50, 3)
def test_outputs_and_gradients_equal_the_plain_path(config, batch, length, cut):
    torch.manual_seed(0)
    model, tokens = rlt.RLT(config), torch.randint(6, (batch, length))
    with backend.recording(usage := backend.Usage()):
        fused = everything(model, tokens, cut)
    assert usage.in_words() == "fused"
    exact = everything(copy.deepcopy(model).double(), tokens, cut)
    for ours, theirs in zip(fused, exact, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=2e-5 * max(1, theirs.abs().max().item()))


@pytest.mark.parametrize(("options", "launches"), [({}, 3), ({"width": 24}, 0), ({"mlp_width": 100}, 1)])
def test_which_models_are_fused(options, launches, monkeypatch):
    calls, run = [], launch.Launch._run
    monkeypatch.setattr(launch.Launch, "_run", lambda *args: calls.append(run(*args)))
    model, tokens = rlt.RLT(Architecture(**options)), torch.randint(6, (2, 3))
    model(tokens)
    with rlt.plain():
        model(tokens)
    assert len(calls) == launches


def test_results_depend_on_neither_threads_nor_neighbours():
    model, tokens, before, results = rlt.RLT(), torch.randint(6, (130, 7)), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(everything(model, tokens, 0))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    assert torch.equal(everything(model, tokens[77:78], 0)[0], results[0][0][77:78])


@pytest.mark.parametrize("classes", [5, 16, 37, 600])
@torch.no_grad()
def test_one_token_at_a_time_gives_the_bits_of_the_whole_pass(classes):
    model, tokens = rlt.RLT(Architecture(width=48, heads=2, mlp_width=80), 6, classes), torch.randint(6, (1, 70))
    state, steps = model.initial_state(1), []
    for token in tokens.split(1, dim=1):
        logits, state = model.step(state, token)
        steps.append(logits)
    assert torch.equal(torch.cat(steps, 1), model(tokens))
    torch.testing.assert_close(model(tokens).double(), copy.deepcopy(model).double()(tokens), rtol=0, atol=2e-5)


def test_two_live_graphs_keep_their_own_frames():
    model, first, second = rlt.RLT(), torch.randint(6, (8, 5)), torch.randint(6, (8, 5))
    (alone,) = torch.autograd.grad(model(first).sum(), model.to_memory)
    loss = model(first).sum()
    model(second).sum().backward()
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, model.to_memory, retain_graph=True)[0], alone)


def test_sharp_attention_and_saturated_gates_stay_exact():
    model, tokens = rlt.RLT(Architecture(feedback_interval=0)), torch.randint(6, (4, 20))
    with torch.no_grad():
        model.encoder.cores[0].query *= 300
        model.encoder.cores[1].up *= 100
    torch.testing.assert_close(model(tokens).double(), copy.deepcopy(model).double()(tokens), rtol=0, atol=1e-3)


def test_nan_is_not_swallowed():
    model = rlt.RLT()
    with torch.no_grad():
        model.layers[0].query[0, 0] = torch.nan
    assert model(torch.randint(6, (2, 3))).isnan().all()


def test_a_state_of_the_wrong_shape_is_refused():
    model = rlt.RLT()
    state = model.initial_state(2)
    with pytest.raises(RuntimeError, match=r"normalized_shape=\[64\]"):
        model.step(state._replace(output_state=torch.zeros(2, 32)), torch.zeros(2, 1).long())
    with pytest.raises(RuntimeError, match="must match"):
        model.step(state, torch.zeros(3, 1).long())


def test_the_kernels_match_the_primitives_as_shipped():
    """After editing primitives.py, make the kernels pass the tests above, and then put the new hash in MATCHED."""
    assert definitions.source_hash() == definitions.MATCHED


def test_threads_of_our_own_give_the_same(monkeypatch):
    """They run where torch's OpenMP runtime has no entry point for us, as on Windows."""
    model, tokens = rlt.RLT(), torch.randint(6, (130, 5))
    borrowed = everything(model, tokens, 0)
    monkeypatch.setattr(threads, "_parallel", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.testing.assert_close(everything(model, tokens, 0), borrowed, rtol=0, atol=0)


def test_weights_may_move_to_shared_memory_before_the_backward_pass():
    model, tokens = rlt.RLT(Architecture(width=32)), torch.randint(6, (2, 5))
    weights = list(model.parameters())
    expected = torch.autograd.grad(model(tokens).square().sum(), weights)
    loss = model(tokens).square().sum()
    model.share_memory()
    _ = [torch.full_like(weight, torch.nan) for weight in weights]  # these take the freed memory
    torch.testing.assert_close(torch.autograd.grad(loss, weights), expected, atol=1e-3, rtol=1e-3)


def test_buffers_of_many_sizes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(memory, "COARSEST", memory.SMALL)
    monkeypatch.setattr(memory, "_spare", deque(maxlen=memory.KEPT))
    for multiple in (*range(2, 20), *range(20, 2, -1)):
        first, second = memory.borrow(multiple, memory.SMALL).fill_(1), memory.borrow(2, memory.SMALL).fill_(2)
        assert first.max() == 1
        del first, second
    assert sum(map(len, memory._spare)) <= 2 * 21 * memory.SMALL
