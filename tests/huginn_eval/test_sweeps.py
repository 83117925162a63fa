"""A sweep computes only what its arms can change. The oracle is `run_arm`, which runs whole prompts."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import huginn_eval
import rlt
from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.families.decoder import Decoder
from huginn_eval.settings import DampedLoop
from rlt import Noise, Rollout, Site, Sweep, Write, backend, run_arm
from rlt.engine import tails

RECIPIENTS = torch.tensor([[1, 5, 7, 2, 9, 11, 4], [3, 3, 8, 1, 4, 6, 2], [2, 4, 6, 8, 10, 1, 3]])
DONORS = torch.tensor([[2, 5, 7, 2, 9, 11, 4], [3, 3, 8, 5, 4, 6, 2], [2, 4, 6, 8, 10, 1, 5]])


def arms_for(run):
    """Each site, narrowed and written in one of several ways; and arms of several writes."""
    arms = []
    for number, site in enumerate(run.sites()):
        layout = run.model.channels.get(site.name) or run.model.activations[site.name]
        site = replace(site, heads=[1]) if layout.has("heads") else site
        ways = [
            Write(site),
            Write(replace(site, positions=[number % 7])),
            Write(replace(site, positions=[-3, -1]), "zero"),
            Write(replace(site, positions=[2, 4]), Noise(), "add", 0.5),
            Write(replace(site, positions=[1]), "donor", "add"),
        ]
        arms.append([ways[number % len(ways)]])
    return [*arms, [], *(first + second for first, second in zip(arms[1::4], arms[::-3], strict=False))]


@torch.no_grad()
def swept(model):
    """How the sweep ran, once it has given the logits of whole runs."""
    recipient, donor = Rollout(model, RECIPIENTS), Rollout(model, DONORS)
    arms = arms_for(recipient)
    with backend.recording(usage := backend.Usage()):
        found = Sweep(Rollout(model, RECIPIENTS), donor=donor).scores(arms)
    with rlt.plain():
        expected = torch.stack([run_arm(recipient, arm, donor=donor).logits() for arm in arms])
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert (expected - recipient.logits()).abs().amax((1, 2)).mean() > 1e-2
    return usage.in_words()


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "qwen3"])  # the second has a sliding window
def test_a_decoder(random_decoder, model_type):
    assert swept(Decoder(random_decoder(model_type))) == "packed"


def test_an_mlp_that_has_no_axis_of_positions_is_no_site(random_decoder):
    model = Decoder(random_decoder("llama4_text"))
    assert swept(model) == "packed"
    with pytest.raises(ValueError, match="has no channel 'mlp'; it has residual, and the activations attention"):
        Rollout(model, RECIPIENTS).read(Site("mlp", 0, positions=[2]))


def test_a_looped_decoder_in_many_small_batches(random_decoder, monkeypatch):
    monkeypatch.setattr(tails, "CPU_NUMBERS", 32 * 60)
    assert swept(Decoder(random_decoder("qwen3"), DampedLoop(repeats=2, layers=(4, 5)))) == "packed"


def test_huginn(random_huginn):
    assert swept(LoopedDepth(random_huginn, 2)) == "packed"


@pytest.mark.parametrize("family", ["ouro", "parcae", "retrofit", "hrm_text"])
def test_the_other_loops_over_depth(family_folder, family):
    assert swept(LoopedDepth(huginn_eval.load(family_folder(family)), 1)) == "packed"


def test_a_model_that_is_not_causal_runs_whole(family_folder):
    assert swept(LoopedDepth(huginn_eval.load(family_folder("hrm_text")), 1, bidirectional=True)) == "plain"


def test_a_false_claim_to_be_causal_is_seen(family_folder):
    model = LoopedDepth(huginn_eval.load(family_folder("hrm_text")), 1, bidirectional=True)
    model._prefix = lambda time, _: torch.ones(1, time, dtype=torch.bool)
    model.causal = True
    assert swept(model) == "plain, because a token attends to later ones"


def test_attention_by_another_function_runs_whole(random_decoder):
    assert "does not attend by" in swept(Decoder(random_decoder("bloom")))


class Adapted(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, x):
        return self.inner(x) + self.change(x)


def attention_with_a_learned_bias(x):
    future = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
    heads = x[:, None]
    return F.scaled_dot_product_attention(0 * heads, heads, heads, future + 3 * heads[..., :1].mT)[:, 0]


@pytest.mark.parametrize(
    ("change", "way"),
    [
        (lambda x: x.flip(-1), "packed"),
        (lambda x: x.cumsum(1), "plain, because the model's tokens meet outside its attention"),
        (lambda x: x * (torch.arange(x.shape[1]) == 2)[:, None], "plain, because the model's tokens meet outside"),
        (lambda x: x.index_fill(1, torch.tensor([2]), 0), "plain, because the model does not run on packed tokens"),
        (attention_with_a_learned_bias, "plain, because the model makes an attention's mask from its own state"),
    ],
)
def test_an_adapter_acts(random_decoder, change, way):
    model = Decoder(random_decoder("qwen3"))
    mlp = model.layers[3].mlp
    mlp.up_proj = Adapted(mlp.up_proj, lambda x: change(x).repeat(1, 1, 2)[..., :48])
    assert swept(model).startswith(way)


def test_a_hook_sees_whole_prompts(random_huginn):
    model, lengths = copy.deepcopy(random_huginn), set()
    model.core_block[0].mlp.register_forward_hook(lambda _, __, output: lengths.add(output.shape[1]))
    assert swept(LoopedDepth(model, 1)) == "plain, because MLP has a hook"
    assert lengths == {7}


def test_so_does_a_hook_that_comes_after_the_sweep(random_decoder):
    model, lengths = Decoder(random_decoder("qwen3")), set()
    sweep = Sweep(Rollout(model, RECIPIENTS))
    model.layers[4].mlp.register_forward_hook(lambda _, __, output: lengths.add(output.shape[1]))
    sweep.scores([[Write(Site("residual", 3, positions=[5]), "zero")]])
    assert lengths == {7}


def test_a_donor_may_be_the_same_prompts_under_a_hook(random_decoder):
    model = Decoder(random_decoder("qwen3"))
    recipient, donor = Rollout(model, RECIPIENTS), Rollout(model, RECIPIENTS)
    with model.layers[0].register_forward_hook(lambda _, __, output: output.flip(-1)):
        donor.logits()
    arm = [Write(Site("residual", 2, positions=np.array([1, 2])))]
    (found,) = Sweep(recipient, donor=donor).scores([arm])
    assert_close(found, run_arm(recipient, arm, donor=donor).logits(), atol=1e-4, rtol=1e-4)
    assert (found - recipient.logits()).abs().max() > 1e-2


def test_only_later_layers_and_positions_are_computed(random_decoder):
    model, tokens = Decoder(random_decoder("qwen3")), []
    for layer in model.layers:
        layer.mlp.up_proj = Adapted(layer.mlp.up_proj, lambda x: tokens.append(x.shape[:2].numel()) or 0)
    donor = Rollout(model, RECIPIENTS.index_fill(1, torch.tensor([5]), 15))
    donor.logits()
    sweep = Sweep(Rollout(model, RECIPIENTS), donor=donor)
    for write in (Write(Site("residual", 3, positions=[5]), "zero"), Write(Site("residual", 3))):
        tokens.clear()
        sweep.scores([[write]])
        assert tokens == [8, 8, 4]  # of three rows and the control: two tokens each, and one in the last layer


def test_a_site_that_does_not_exist_is_refused(random_decoder):
    sweep = Sweep(Rollout(Decoder(random_decoder("gpt2")), RECIPIENTS))
    with pytest.raises(ValueError, match="has 7 positions there"):
        sweep.scores([[Write(Site("residual", 3, positions=[7]), "zero")]])
    with pytest.raises(ValueError, match="step 3 does not compute mlp in layer 2"):
        sweep.scores([[Write(Site("mlp", 3, layers=[2]), "zero")]])
