"""HRM-Text against transformers' own model."""

import copy

import pytest
import torch
from torch.testing import assert_close

import huginn_eval
from huginn_eval.channels import CleanRun, intervene
from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.settings import Arm
from rlt.engine.arms import Site, Write
from rlt.engine.cases import Case, rollout
from rlt.engine.pairs import Pair
from rlt.engine.rollouts import run_arm
from rlt.mechanism.bench import Bench, state_labels
from rlt.mechanism.jacobians import summed
from rlt.runs.run import Run

CLOSE = {"atol": 1e-4, "rtol": 0}
IDS = torch.tensor([[1, 5, 7, 2, 9, 30], [3, 3, 8, 1, 4, 60]])
TYPES = torch.tensor([[1, 1, 1, 1, 0, 0]] * 2)


@pytest.fixture
def model(family_folder):
    return huginn_eval.load(family_folder("hrm_text"))


@pytest.mark.parametrize("stacked", [True, False])
def test_both_saved_layouts_match_at_every_depth(hrm_text, tmp_path, stacked):
    hrm_text.save_pretrained(tmp_path, save_original_format=stacked)
    assert (b"gqkv_proj" in (tmp_path / "model.safetensors").read_bytes()) == stacked
    model, oracle = huginn_eval.load(tmp_path), copy.deepcopy(hrm_text)
    assert_close(model(IDS), oracle(IDS).logits, **CLOSE)
    for depth in (1, 4):
        oracle.config.H_cycles = depth
        assert_close(model(IDS, recurrences=depth), oracle(IDS, use_cache=False).logits, **CLOSE)


def test_a_config_cannot_choose_the_code_that_attends(hrm_text, family_folder):
    model = huginn_eval.load(family_folder("hrm_text", _attn_implementation="eager", attn_implementation="eager"))
    assert_close(model(IDS), hrm_text(IDS).logits, **CLOSE)  # eager attention without a mask would see later tokens


def test_a_prompt_is_bidirectional_and_its_answer_causal(hrm_text, model):
    expected = hrm_text(IDS, token_type_ids=TYPES).logits
    assert (expected - hrm_text(IDS).logits)[:, -1].abs().max() > 0.01
    padded, mask, types = (torch.cat([torch.zeros(2, 2).long(), one], 1) for one in (IDS, IDS > 0, TYPES))
    assert_close(model(padded, attention_mask=mask, token_type_ids=types)[:, 2:], expected, **CLOSE)
    case = Case(Pair("a", "1", "b", "2"), tuple(IDS[0, :4].tolist()), (), 0).followed_by(IDS[0, 4:].tolist())
    run = rollout(LoopedDepth(model, 3, bidirectional=True), [case], "recipient")
    assert_close(run.logits(), expected[:1, -1], **CLOSE)


def test_every_call_of_a_block_is_a_site(hrm_text, model):
    run = CleanRun(model, IDS, [0, 1], 3)
    sites, seen = run.sites(["residual"]), []
    blocks = [*hrm_text.model.L_module.layers, *hrm_text.model.H_module.layers]
    hooks = [block.register_forward_hook(lambda _block, _args, output: seen.append(output)) for block in blocks]
    hrm_text(IDS)
    for hook in hooks:
        hook.remove()
    assert_close([run.read(site) for site in sites], seen, **CLOSE)
    labels = [run.model.layer_label(site.step, *site.layers) for site in sites[9:11]]
    assert labels == ["recurrence.1.low.1.1", "recurrence.1.high.0"]


def test_each_state_is_a_channel_of_its_own(hrm_text, model):
    recipient, donor = (CleanRun(model, ids, [0, 1], 3) for ids in (IDS, IDS.flip(0)))
    assert_close(intervene(recipient, donor, Arm(state="donor"), 1), donor.logits(), **CLOSE)
    calls = iter(range(3))
    with hrm_text.model.H_module.register_forward_hook(lambda _m, _a, high: high if next(calls) else high.flip(0)):
        expected = hrm_text(IDS).logits[:, -1]
    assert_close(run_arm(recipient, [Write(Site("high", 1))], donor=donor).logits(), expected, **CLOSE)
    assert (expected - donor.logits()).abs().max() > 0.01


def test_jacobians_pass_through_every_cycle(hrm_text, model, tmp_path):
    """Finite differences of transformers' model, which its switching off of gradients cannot affect."""
    looped, direction = LoopedDepth(model, 3), torch.linspace(-1, 1, 24)
    bench = Bench(looped, "m", Run(tmp_path, {}), 1, state_labels(looped, IDS.tolist()))
    jacobian = summed(bench, [(IDS[0].tolist(), 0)], skip=0)[0]

    def final(size):
        nudges = iter([size * direction, 0, 0])
        with hrm_text.model.H_module.register_forward_hook(lambda _module, _args, high: high + next(nudges)):
            return hrm_text.model(IDS[:1]).last_hidden_state[0].mean(0)

    assert_close(jacobian @ direction, (final(0.003) - final(-0.003)) / 0.006, atol=1e-3, rtol=1e-2)
