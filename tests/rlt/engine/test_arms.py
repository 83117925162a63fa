"""Sites and writes, against plain indexing."""

from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import rlt
from rlt import Noise, Rollout, Site, Write, run_arm
from rlt.engine.rollouts import run_arms
from tests.rlt.engine.toys import Copier

SHAPE = (3, 2, 2, 4, 5, 6)  # layers, parts, batch, heads, positions, width
LAYOUTS = {  # from one tensor of that shape to a channel
    "layers parts batch heads positions width": lambda x: tuple((layer[0], layer[1]) for layer in x),
    "layers batch positions (parts heads width)": lambda x: [one.permute(1, 3, 0, 2, 4).flatten(2) for one in x],
    "batch (layers parts) positions (heads width)": lambda x: x.permute(2, 0, 1, 4, 3, 5).flatten(4).flatten(1, 2),
}
IDS = torch.tensor([[8, 0, 4, 7], [8, 1, 5, 7]])


class Cache(NamedTuple):
    cache: object


class Holder(rlt.Looped):
    """Its channel is drawn from the first token, and no step changes it."""

    def __init__(self, axes):
        self.channels, self.lay_out = {"cache": rlt.Channel("appended", axes=axes, heads=4)}, LAYOUTS[axes]

    def start(self, inputs, seeds):
        return Cache(self.lay_out(values(int(inputs[0, 0]))))

    def steps(self, inputs):
        return 2

    def step(self, state, inputs, k):
        return state


def values(seed):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))


def runs(axes="layers parts batch heads positions width"):
    model = Holder(axes)
    return model, Rollout(model, torch.tensor([[0], [0]])), Rollout(model, torch.tensor([[1], [1]]))


def some(choices):
    return st.none() | st.lists(st.sampled_from(choices), min_size=1, max_size=3)


@given(st.sampled_from(list(LAYOUTS)), some(range(3)), some(range(4)), some(range(-5, 5)), some(["keys", "values"]))
def test_a_narrowed_swap_changes_just_those_entries(axes, layers, heads, positions, parts):
    model, recipient, donor = runs(axes)
    expected = values(0)
    for layer in layers or range(3):
        for part in [("keys", "values").index(one) for one in parts or ("keys", "values")]:
            for head in heads or range(4):
                for position in positions or range(5):
                    expected[layer, part, :, head, position] = values(1)[layer, part, :, head, position]
    site = Site("cache", 1, layers, heads, positions, parts)
    for source in ("donor", donor.read(site)):
        assert_close(run_arm(recipient, [Write(site, source)], donor=donor).state().cache, model.lay_out(expected))
    assert_close(recipient.state().cache, model.lay_out(values(0)))


def test_each_source_and_operation_is_its_formula():
    _, recipient, donor = runs()
    site, own, theirs = Site("cache", 0, layers=[2], parts=["values"]), values(0)[2, 1], values(1)[2, 1]
    basis = torch.linalg.qr(values(2)[0, 0, 0, 0].T).Q[:, :2]

    def after(*writes):
        return run_arm(recipient, writes, donor=donor, calibration=donor).read(site)

    assert_close(after(Write(site, "zero")), 0 * own)
    assert_close(after(Write(site, "mean")), theirs.mean(0).expand_as(own))
    assert_close(after(Write(site, torch.arange(6.0), "add", 0.5)), own + torch.arange(6) / 2)
    assert_close(after(Write(site), Write(site, operation="scale", amount=3)), 3 * theirs)
    moved = after(Write(site, operation="subspace", basis=basis))
    assert_close(moved @ basis, theirs @ basis)
    assert_close(moved - moved @ basis @ basis.T, own - own @ basis @ basis.T)
    noise = after(Write(site, Noise(1)))
    assert_close(noise.norm(dim=-1), own.norm(dim=-1))
    assert torch.equal(noise, after(Write(site, Noise(1)))) and not torch.allclose(noise, after(Write(site, Noise(2))))


def test_an_arm_is_differentiable_in_a_write_to_an_activation():
    clean, amount = Rollout(Copier(), IDS), torch.tensor(0.5, requires_grad=True)
    scaled = run_arm(clean, [Write(Site("attention", 1, heads=[2]), operation="scale", amount=amount)])
    scaled.logits()[0, 0].backward()
    assert (scaled.logits()[0, 0].item(), amount.grad.item()) == (2.5, 5)


def test_only_later_steps_run_again_and_no_hook_stays(monkeypatch):
    model, steps = Copier(), []
    recipient, donor = Rollout(model, IDS), Rollout(model, IDS.flip(0))
    recipient.logits(), donor.read(Site("attention", 1))
    monkeypatch.setattr(
        Copier, "step", lambda *arguments, step=Copier.step: steps.append(arguments[-1]) or step(*arguments)
    )
    patched = run_arm(recipient, [Write(Site("attention", 1, layers=[1], heads=[2]))], donor=donor)
    assert patched.logits().argmax(1).tolist() == [1, 0] and steps == [1, 2]
    assert not any(join._forward_pre_hooks for join in model.joins)
    assert run_arm(recipient, [Write(Site("hidden", 3), "patched")], patched=patched).logits().argmax(1).tolist() == [
        1,
        0,
    ]


def test_arms_that_share_a_batch_give_what_each_gives_alone():
    model = Copier()
    recipient, donor = Rollout(model, IDS), Rollout(model, IDS.flip(0))
    shared, noise = Write(Site("hidden", 2, positions=[-1])), Write(Site("hidden", 3), Noise())
    arms = [[shared], [Write(Site("attention", 1, heads=[2]), "zero")], [], [shared, noise]]
    alone = [run_arm(recipient, arm, donor=donor).logits() for arm in arms]
    assert_close(run_arms(recipient, arms, donor=donor).logits(), torch.cat(alone))
    assert len({tuple(one.flatten().tolist()) for one in alone}) == 4


def test_work_in_place_reaches_no_recording_source_or_clean_run():
    class InPlace(Copier):
        def step(self, state, inputs, k):
            hidden = self.joins[k](state.tokens.repeat(1, 1, 4))
            hidden += state.hidden + 1
            return state._replace(hidden=hidden)

    model = InPlace()
    model.activations = {"joined": rlt.Activation(model.joins, axes="batch positions width")}
    clean, site = Rollout(model, IDS), Site("joined", 1)
    own = model.joins[1](clean.state(1).tokens.repeat(1, 1, 4))
    clean.read(Site("hidden", 3)).zero_()
    for _ in range(2):
        assert_close(run_arm(clean, [Write(site, "recipient")]).logits(), Rollout(model, IDS).logits())
        assert_close(clean.read(site), own)
    assert_close(clean.logits(), Rollout(model, IDS).logits())


def test_a_read_keeps_the_order_that_was_asked_for():
    _, run, _ = runs()
    assert_close(run.read(Site("cache", 0, [2, 0], [3, 1], parts=["keys"])), tuple(values(0)[[2, 0], 0][:, :, [3, 1]]))


def test_a_model_in_training_mode_runs_without_dropout_and_is_left_as_it_was():
    class Dropping(Copier):
        def unembed(self, vectors):
            return self.dropout(5 * vectors)

    model = Dropping()
    model.dropout = torch.nn.Dropout(0.5)
    run = run_arm(Rollout(model, IDS), [Write(Site("hidden", 1), "recipient")])
    assert torch.equal(run.logits(), Rollout(Copier(), IDS).logits()) and model.dropout.training


def test_sites_are_listed_in_the_order_of_the_computation():
    sites = Rollout(Copier(), IDS).sites(["hidden", "attention"])
    assert sites[:3] == [Site("hidden", 0), Site("attention", 0, layers=(0,)), Site("hidden", 1)]
    assert sites[-1] == Site("hidden", 3) and len(sites) == 7


def test_attention_weights_are_those_that_the_model_uses():
    weights = rlt.attention_weights(Rollout(Copier(), IDS), Site("attention", 1, layers=[1]))
    assert weights[0, :, -1].tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: Write(Site("state", 0)), "no channel 'state'; it has hidden, tokens, and the activations attention"),
        (lambda: Write(Site("hidden", 4)), "no step 4 for hidden"),
        (lambda: Write(Site("hidden", 1, heads=[0])), "cannot be narrowed by heads"),
        (lambda: Write(Site("hidden", 1, positions=[4])), "has 4 positions there"),
        (lambda: Write(Site("hidden", 1, positions=[])), "empty list of positions"),
        (lambda: Write(Site("attention", 1, heads=[4])), "has 4 heads there"),
        (lambda: Write(Site("attention", 1, layers=[2])), r"in the layers \[1\] only"),
        (lambda: Write(Site("attention", 1, layers=[2]), "zero"), "does not compute attention in layer 2"),
        (lambda: Write(Site("attention", 3), "zero"), r"in the layers \[\] only"),
        (lambda: Write(Site("hidden", 1), "mean"), "needs a run named calibration"),
        (lambda: Write(Site("hidden", 1), torch.ones(4, 9)), r"its source has \[4, 9\]"),
        (lambda: Write(Site("hidden", 1), "longer"), r"its source has \[2, 8, 9\]"),
        (lambda: Write(Site("hidden", 1), amount=2), "an amount goes with"),
        (lambda: Write(Site("hidden", 1), operation="subspace"), "a basis goes with"),
    ],
)
def test_a_write_that_cannot_act_is_an_error(write, message):
    model = Copier()
    sources = {"donor": Rollout(model, IDS.flip(0)), "longer": Rollout(model, IDS.repeat(1, 2))}
    with pytest.raises(ValueError, match=message):
        run_arm(Rollout(model, IDS), [write()], **sources).logits()
