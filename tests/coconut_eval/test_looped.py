"""The engine's view of a Coconut, against transformers' forward pass over whole sequences."""

import pytest
import torch
from torch.testing import assert_close

from coconut_eval.latent.tokens import END, START
from coconut_eval.looped import LoopedCoconut, PaddedCoconut
from rlt.engine.arms import Site, Write
from rlt.engine.conformance import faults
from rlt.engine.looped import BEFORE
from rlt.engine.rollouts import Rollout, run_arm

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def prompts(tiny):
    return [[*tokens, tiny.vocabulary[START]] for tokens in ([5, 9, 14, 3], [8, 2, 31, 7], [6, 1, 40, 2])]


@pytest.fixture(scope="module")
def closing(tiny):
    return [tiny.vocabulary[END], tiny.vocabulary["###"]]


def test_the_adapter_conforms(tiny, prompts):
    assert faults(LoopedCoconut(tiny, 2), torch.tensor(prompts)) == []


@pytest.mark.parametrize("written", [[], [11, 12]])
def test_slots_and_every_early_readout_equal_a_plain_pass(tiny, plain, prompts, closing, written):
    model = LoopedCoconut(tiny)
    run = Rollout(model, torch.tensor([prompt + written for prompt in prompts]))
    slots = {model.state_label(steps): run.state(steps).feedback[1] for steps in model.readings(run.inputs)}
    assert_close(slots, dict(zip(("slot.1", "slot.2", "slot.3"), plain(tiny, prompts[1])[0], strict=True)), **CLOSE)
    for latents in range(4):
        expected = tiny.network.lm_head(plain(tiny, prompts[1], then=closing + written, latents=latents)[1][-1])
        assert_close(run.stopped(latents).logits()[1], expected, **CLOSE)
    assert_close(model.own_logits(run.inputs, run.seeds)[1], expected, **CLOSE)


def test_padded_rows_equal_plain_passes_and_offer_no_site_by_position(tiny, plain, prompts, closing):
    ragged = [prompts[0][2:], prompts[1], prompts[2][1:]]
    run = PaddedCoconut(tiny).rollout(ragged)
    expected = torch.stack([tiny.network.lm_head(plain(tiny, prompt, then=closing)[1][-1]) for prompt in ragged])
    assert_close(run.logits(), expected, **CLOSE)
    assert_close(run.rows([2, 0]).logits(), expected[[2, 0]], **CLOSE)
    assert_close(run.model.own_logits(run.inputs, run.seeds), expected, **CLOSE)
    with pytest.raises(ValueError, match="no channel 'question'"):
        run_arm(run, [Write(Site("question", 0))], donor=run)
    with pytest.raises(ValueError, match="at the same position"):
        Rollout(LoopedCoconut(tiny), run.inputs).logits()


@pytest.mark.parametrize(("step", "positions"), [(BEFORE, slice(0, 5)), (1, slice(6, 7)), (3, slice(8, 10))])
def test_a_silenced_head_equals_a_hook_on_whole_passes(tiny, plain, prompts, closing, step, positions):
    def silence(_module, inputs):
        joined = inputs[0].clone()
        joined[:, positions, 8:] = 0
        return joined

    with tiny.network.transformer.h[1].attn.c_proj.register_forward_pre_hook(silence):
        expected = tiny.network.lm_head(plain(tiny, prompts[0], then=closing)[1][-1])
    clean = Rollout(LoopedCoconut(tiny), torch.tensor(prompts))
    found = run_arm(clean, [Write(Site("attention", step, layers=[1], heads=[1]), "zero")]).logits()[0]
    assert_close(found, expected, **CLOSE)
    assert (found - clean.logits()[0]).abs().max() > 1e-3


def test_a_narrowed_cache_is_that_part_of_transformers_own(tiny, prompts):
    run = Rollout(LoopedCoconut(tiny), torch.tensor(prompts))
    cache = tiny.network(run.inputs, use_cache=True)[1]
    found = run.read(Site("question", 2, layers=[1], heads=[0], positions=[3], parts=["values"]))
    assert_close(found, cache.layers[1].values[:, :1, 3:4], **CLOSE)
