from contextlib import ExitStack

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from huginn_eval.channels import CleanRun, intervene
from huginn_eval.depth.injected import Loop
from huginn_eval.depth.model import draw_state
from huginn_eval.settings import Arm
from rlt.engine.arms import Site, Write
from rlt.engine.rollouts import run_arm
from rlt.mechanism.settings import ROLE_ARMS

ARMS = {"identity": Arm(), "all_channels": Arm(state="donor", injection="donor"), **ROLE_ARMS}
CLOSE = {"atol": 1e-4, "rtol": 0}
IDS = torch.tensor([[1, 5, 7, 2, 9], [3, 3, 8, 1, 4]])
rows = st.lists(st.lists(st.integers(0, 15), min_size=1, max_size=7), min_size=1, max_size=3)


def padded(sequences, left):
    pad = lambda row, fill: [fill] * (8 - len(row)) + row if left else row + [fill] * (8 - len(row))  # noqa: E731
    return (
        torch.tensor([pad(row, 15) for row in sequences]),
        torch.tensor([pad([1] * len(row), 0) for row in sequences]),
    )


def test_logits_match_the_original_code_at_every_depth(tiny, expected):
    for depth, logits in enumerate(expected["logits"], 1):
        assert_close(tiny(expected["input_ids"], depth, expected["initial_state"]), logits, **CLOSE)


def test_channels_and_swap_match_the_original_code(tiny, expected):
    context = tiny.context(11)
    loop = tiny.start(expected["input_ids"], context, expected["initial_state"])
    assert_close(loop.injection, expected["injection"], **CLOSE)
    for state in expected["states"]:
        loop = tiny.step(loop, context)
        assert_close(loop.state, state, **CLOSE)
    loop = Loop(expected["states"][4], loop.injection.flip(0))
    for _ in range(3):
        loop = tiny.step(loop, context)
    assert_close(tiny.readout(loop, context), expected["logits_injection_swapped_from_5"], **CLOSE)


def test_the_experiments_count_onsets_as_the_reference_does(tiny, expected, monkeypatch):
    monkeypatch.setattr("huginn_eval.depth.looped.LoopedDepth._initial_states", lambda *_: expected["initial_state"])
    recipient, donor = (
        CleanRun(tiny, ids, [0, 1], 8) for ids in (expected["input_ids"], expected["input_ids"].flip(0))
    )
    swapped = intervene(recipient, donor, ARMS["injection"], 5)
    assert_close(swapped, expected["logits_injection_swapped_from_5"][:, -1], **CLOSE)


@pytest.mark.parametrize("step", range(4))
def test_arms_equal_whole_runs_from_the_swapped_state(random_huginn, step):
    model, other = random_huginn, IDS.flip(0)
    recipient, donor = CleanRun(model, IDS, [4, 5], 4), CleanRun(model, other, [4, 5], 4)
    for arm, ids, state in [
        ("identity", IDS, recipient.state(step).state),
        ("state", IDS, donor.state(step).state),
        ("injection", other, recipient.state(step).state),
        ("all_channels", other, donor.state(step).state),
        ("reset", IDS, torch.stack([draw_state((5, 16), seed, 0.4**0.5) for seed in (4, 5)])),
    ]:
        assert_close(intervene(recipient, donor, ARMS[arm], step), model(ids, 4 - step, state)[:, -1], **CLOSE)


def test_without_injection_from_the_start_the_prompt_is_unread(random_huginn):
    recipient, donor = (CleanRun(random_huginn, ids, [4, 5], 3) for ids in (IDS, IDS.flip(0)))
    silent = Arm(strength=0)
    assert torch.equal(intervene(recipient, donor, silent, 0), intervene(donor, recipient, silent, 0))
    assert not torch.allclose(intervene(recipient, donor, silent, 2), intervene(donor, recipient, silent, 2))


def test_noise_belongs_to_the_row_not_the_batch(random_huginn):
    both, one = CleanRun(random_huginn, IDS, [4, 5], 3), CleanRun(random_huginn, IDS[1:], [5], 3)
    noised = intervene(one, one, Arm(noise=1), 2)
    assert_close(intervene(both, both, Arm(noise=1), 2)[1:], noised, **CLOSE)
    assert not torch.allclose(noised, one.logits(), atol=1e-2)


def test_sites_that_do_not_exist_are_refused(random_huginn):
    clean = CleanRun(random_huginn, IDS, [4, 5], 3)
    with pytest.raises(ValueError, match="no recurrence 3"):
        intervene(clean, clean, Arm(), 3)
    with pytest.raises(ValueError, match="same seeds"):
        intervene(clean, CleanRun(random_huginn, IDS, [4, 6], 3), Arm(), 0)


def test_every_block_is_a_site_that_leads_to_the_models_logits(random_huginn):
    clean, seen = CleanRun(random_huginn, IDS, [4, 5], 3), []
    initial = clean.state(0).state
    with ExitStack() as hooks:
        for block in (*random_huginn.prelude, *random_huginn.core_block, *random_huginn.coda):
            hooks.enter_context(block.register_forward_hook(lambda _block, _args, output: seen.append(output)))
        logits = random_huginn(IDS, 3, initial)[:, -1]
    sites = clean.sites(["residual"])
    assert_close([clean.read(site) for site in sites], seen)
    assert_close([clean.read(Site("residual", step, layers=[3])) for step in range(3)], seen[3:8:2])
    for site, value in zip(sites, seen, strict=True):
        assert_close(run_arm(clean, [Write(site, value)]).logits(), logits, **CLOSE)


@given(rows, st.booleans())
def test_padded_batches_equal_single_runs(random_huginn, sequences, left):
    ids, mask = padded(sequences, left)
    logits = random_huginn(ids, 2, attention_mask=mask)
    for row, real, found in zip(sequences, mask.bool(), logits, strict=True):
        assert_close(found[real], random_huginn(torch.tensor([row]), 2)[0], **CLOSE)


@pytest.mark.parametrize("stop", [(), (3, 9)])
def test_cached_generation_equals_uncached_and_single(tiny, stop):
    sequences = [[93, 4, 17, 60, 2], [93, 8], [93, 31, 5]]
    ids, mask = padded(sequences, left=True)
    with tiny.wte.register_forward_hook(lambda _module, _ids, embedded: embedded.roll(1, -1)):  # else it echoes
        free = tiny.generate(ids, 6, 3, mask)
        stop = stop and (free[0][2],)
        cached = tiny.generate(ids, 6, 3, mask, stop)
        assert cached == tiny.generate(ids, 6, 3, mask, stop, use_cache=False)
        for prompt, tokens in zip(sequences, cached, strict=True):
            whole = tiny(torch.tensor([prompt + tokens[:-1]]), 3)[0, len(prompt) - 1 :]
            assert whole.argmax(-1).tolist() == tokens
    assert len({token for row in free for token in row}) > 4
    assert cached[0] == (free[0][: free[0].index(stop[0]) + 1] if stop else free[0])


def test_the_initial_state_is_a_truncated_normal_addressed_by_position():
    state = draw_state((200, 100), 0, 0.4**0.5)
    assert stats.kstest(state.flatten(), stats.truncnorm(-3, 3, scale=0.4**0.5).cdf).pvalue > 0.01
    assert state.abs().max() <= 3 * 0.4**0.5 + 1e-4
    assert torch.equal(draw_state((7, 100), 0, 0.4**0.5), state[:7])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(IDS, 0), "at least 1"),
        (lambda model: model(torch.zeros(1, 33, dtype=torch.long)), "context of 32"),
        (lambda model: model(IDS, 1, torch.zeros(2, 4, 16)), "initial_state has shape"),
        (lambda model: model.generate(IDS, 1, attention_mask=IDS != 9), "on the left"),
    ],
)
def test_impossible_calls_are_refused(random_huginn, call, message):
    with pytest.raises(ValueError, match=message):
        call(random_huginn)
