"""Hooks, changed modules and unusual derivatives act on a Coconut as they do in transformers' own GPT-2."""

import pytest
import torch
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import coconut_eval
import rlt
from coconut_eval.latent import loop
from rlt import backend
from rlt.matmul import multiply

PROMPTS = [[5, 9, 14, 3, 22, 7], [8, 2, 31]]


@pytest.fixture
def network():
    return coconut_eval.load("small").network


def ours(network):
    """The slots, and the logits after one more token, for a batch of two lengths."""
    state, slots = loop.think(network, loop.read(network, PROMPTS), 2)
    state, _ = loop.advance(network, state, loop.embed(network, [4, 6], len(PROMPTS)))
    return slots, loop.unembed(network, state.output)


def whole_passes(network):
    """The same with no cache and no padding: each slot takes a pass of transformers' model over all the inputs."""
    gpt, slots, logits = network.transformer, [], []
    for prompt in PROMPTS:
        inputs = gpt.wte(torch.tensor([prompt]))
        for _ in range(2):
            inputs = torch.cat([inputs, gpt(inputs_embeds=inputs).last_hidden_state[:, -1:]], 1)
        slots.append(inputs[0, -2:])
        logits.append(network(inputs_embeds=torch.cat([inputs, gpt.wte(torch.tensor([[4, 6]]))], 1)).logits[0, -1])
    return torch.stack(slots), torch.stack(logits)


def halve(_module, _inputs, output):
    return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2


@pytest.mark.parametrize(
    "name", ["h.0", "h.1.attn", "h.0.attn.c_attn", "h.0.mlp", "h.1.mlp.act", "ln_f", "wte", "head"]
)
def test_a_hook_acts(name, network):
    before = ours(network)[1]
    module = network.lm_head if name == "head" else network.transformer.get_submodule(name)
    module.register_forward_hook(halve)
    with backend.recording(usage := backend.Usage()):
        found = ours(network)
    torch.testing.assert_close(found, whole_passes(network), rtol=0, atol=1e-3)
    assert (found[1] - before).abs().max() > 0.01
    assert "has a hook" in usage.in_words()


@pytest.mark.parametrize("edit", ["module", "instance", "class"])
def test_a_changed_mlp_acts(edit, network, monkeypatch):
    before, mlp = ours(network)[1], network.transformer.h[0].mlp
    if edit == "module":
        mlp.act = nn.ReLU()
    else:
        monkeypatch.setattr(mlp if edit == "instance" else type(mlp), "forward", lambda *given: given[-1])
    torch.testing.assert_close(ours(network), whole_passes(network), rtol=0, atol=1e-3)
    assert (ours(network)[1] - before).abs().max() > 0.01


def test_both_ways_agree_on_a_trainable_bias_beside_frozen_weights(network):
    bias, gradients = network.transformer.h[0].mlp.c_fc.bias.requires_grad_(), []
    for plain in (False, True):
        with rlt.plain(plain), backend.recording(usage := backend.Usage()):
            gradients += torch.autograd.grad(ours(network)[1].square().mean(), bias)
        assert usage.in_words() == ("plain" if plain else "fused")
    assert gradients[0].norm() > 0
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4 * gradients[1].abs().max())


def test_the_product_has_the_derivatives_and_batching_of_torch(monkeypatch):
    monkeypatch.setattr("rlt.matmul.SMALL_MATRIX", 0)
    torch.manual_seed(0)
    rows, matrices = torch.randn(2, 3), torch.randn(4, 3, 5)
    torch.testing.assert_close(torch.vmap(multiply, (None, 0))(rows, matrices), rows @ matrices)
    found, expected = (
        torch.autograd.functional.hessian(lambda x, product=product: product(x, matrices[0]).sin().sum(), rows)
        for product in (multiply, torch.matmul)
    )
    torch.testing.assert_close(found, expected)


def test_a_forward_mode_derivative(network):
    state = loop.read(network, PROMPTS)

    def onward(slot):
        return loop.advance(network, state, slot[:, None])[0].output

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        _, found = torch.func.jvp(onward, (state.output,), (state.output.flip(1),))
    expected = torch.autograd.functional.jvp(onward, state.output, state.output.flip(1))[1]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * expected.abs().max())


def without_head_0(module, query, key, value, *more, **options):
    value = torch.cat([value[:, :1] * 0, value[:, 1:]], 1)
    return sdpa_attention_forward(module, query, key, value, *more, **options)


@pytest.mark.parametrize("edit", ["registered", "activation"])
def test_a_replaced_function_acts(edit, network, monkeypatch):
    before = ours(network)[1]
    if edit == "registered":
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", without_head_0)
    else:
        monkeypatch.setattr(type(network.transformer.h[0].mlp.act), "forward", nn.Tanh.forward)
    torch.testing.assert_close(ours(network), whole_passes(network), rtol=0, atol=1e-3)
    assert (ours(network)[1] - before).abs().max() > 0.01
