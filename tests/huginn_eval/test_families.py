"""Ouro, Recurrent-Llama and Parcae against their original code's outputs, and what must hold in every family."""

import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from torch.testing import assert_close

import huginn_eval
from huginn_eval.channels import CleanRun, intervene
from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.settings import Arm
from rlt.engine.conformance import faults

CLOSE = {"atol": 1e-4, "rtol": 0}
REFERENCED = ["ouro", "retrofit", "parcae"]
FAMILIES = [*REFERENCED, "hrm_text"]
IDS = torch.tensor([[1, 5, 7, 2, 9], [3, 3, 8, 1, 4], [1, 5, 7, 2, 9]])


@pytest.fixture
def referenced(shared, family_folder, monkeypatch):
    """A family's model and its stored outputs. The engine's runs start from the stored initial state."""

    def load(family, **changes):
        stored = load_file(shared / "reference" / family / "expected.safetensors")
        initial = stored.get("initial_state")
        monkeypatch.setattr(
            LoopedDepth, "_initial_states", lambda _model, _ids, rows: None if initial is None else initial[rows]
        )
        return huginn_eval.load(family_folder(family, **changes)), stored

    return load


def exchanging_rows(model, stored):
    ids, depth = stored["input_ids"], len(stored["states"])
    recipient, donor = CleanRun(model, ids, [0, 1], depth), CleanRun(model, ids.flip(0), [1, 0], depth)
    donor.state(0)
    donor.seeds = recipient.seeds  # unlike the experiments, the reference gives each row an initial state of its own
    return recipient, donor


@pytest.mark.parametrize("family", REFERENCED)
def test_states_and_logits_match_the_original_code(referenced, family):
    model, stored = referenced(family)
    ids, initial = stored["input_ids"], stored.get("initial_state")
    run, _ = exchanging_rows(model, stored)
    for depth, (state, logits) in enumerate(zip(stored["states"], stored["logits"], strict=True), 1):
        assert_close(model(ids, recurrences=depth, initial_state=initial), logits, **CLOSE)
        assert_close(run.state(depth).state, state, **CLOSE)
    assert_close(model(ids, initial_state=initial), stored["logits"][-1], **CLOSE)
    assert_close(getattr(run.state(0), "injection", None), stored.get("injection"), **CLOSE)


@pytest.mark.parametrize(
    ("family", "name", "arm"),
    [
        *((family, "state_swapped_at_2", Arm(state="donor")) for family in REFERENCED),
        ("retrofit", "injection_swapped_from_2", Arm(injection="donor")),
        ("parcae", "injection_swapped_from_2", Arm(injection="donor")),
        ("ouro", "first_5_swapped_at_2", Arm(state="donor", positions=range(5))),
    ],
)
def test_interchanges_match_the_original_code(referenced, family, name, arm):
    model, stored = referenced(family)
    assert_close(intervene(*exchanging_rows(model, stored), arm, 2), stored[f"logits_{name}"][:, -1], **CLOSE)


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("family", REFERENCED)
def test_a_batch_of_mixed_lengths_matches_the_original_code(referenced, family, left):
    model, stored = referenced(family)
    ids, mask, initial = stored["input_ids"].clone(), torch.ones(2, 11, dtype=torch.bool), stored.get("initial_state")
    ids[1, 6:], mask[1, 6:] = 0, False
    for tensor in (ids, mask, initial):
        if left and tensor is not None:
            tensor[1] = tensor[1].roll(5, 0)
    logits = model(ids, initial_state=initial, attention_mask=mask)
    assert_close(logits[0], stored["logits"][-1, 0], **CLOSE)
    assert_close(logits[1, mask[1]], stored["logits"][-1, 1, :6], **CLOSE)


def test_ouros_exit_gate_matches_the_original_code(referenced):
    model, stored = referenced("ouro", early_exit_threshold=0.5)
    assert_close(model.exit_probabilities(stored["input_ids"]), stored["exit_probabilities"], **CLOSE)
    assert_close(model(stored["input_ids"]), stored["logits_exit_at_half"], **CLOSE)
    with pytest.raises(ValueError, match="where its gate exits"):
        exchanging_rows(model, stored)


def test_parcaes_tokens_stay_behind_unless_the_whole_input_is_swapped(family_folder):
    model = huginn_eval.load(family_folder("parcae"))
    recipient, donor = (CleanRun(model, ids, [4], 3) for ids in (IDS[:1], IDS[1:2]))
    assert_close(intervene(recipient, donor, Arm(input="donor"), 0), donor.logits(), **CLOSE)
    assert (intervene(recipient, donor, Arm(injection="donor"), 0) - donor.logits()).abs().max() > 0.01


@pytest.mark.parametrize(("family", "sigma"), [("retrofit", 0.7), ("parcae", (0.4 / 40) ** 0.5)])
def test_the_initial_state_has_the_familys_own_spread(family_folder, family, sigma):
    model = huginn_eval.load(family_folder(family))
    ids = torch.zeros(1, 60, dtype=torch.long)
    state = CleanRun(model, ids, [3], 1).state(0).state
    assert stats.kstest(state.flatten(), stats.truncnorm(-3, 3, scale=sigma).cdf).pvalue > 0.01
    assert_close(model(ids, 1, seed=3), model(ids, 1, state), **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_adapter_conforms(family_folder, family):
    model = huginn_eval.load(family_folder(family))
    assert faults(LoopedDepth(model, 2, bidirectional=model.prefix_lm), IDS) == []


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_gives_the_logits_of_the_whole_text(family_folder, family, monkeypatch):
    model, seen = huginn_eval.load(family_folder(family)), []
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    types, unembed = mask if model.prefix_lm else None, model.unembed
    monkeypatch.setattr(model, "unembed", lambda x: seen.append(unembed(x)) or seen[-1])
    rows = model.generate(IDS[:2], 3, 2, mask, token_type_ids=types)
    cached, text = torch.cat(seen, 1)[1], torch.tensor([[*IDS[1, 2:], *rows[1][:2]]])
    types = torch.tensor([[1, 1, 1, 0, 0]]) if model.prefix_lm else None
    assert_close(cached, model(text, 2, token_type_ids=types)[0, 2:], **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_stays_near_float32_and_has_a_wide_head(family_folder, family):
    folder = family_folder(family)
    half = huginn_eval.load(folder, "bfloat16")
    found, exact = half(IDS, 2), huginn_eval.load(folder)(IDS, 2)
    assert {parameter.dtype for parameter in half.parameters()} == {torch.bfloat16}
    assert found.dtype == torch.float32 and (found - exact).norm() < 0.05 * exact.norm()


def test_only_a_prefix_lm_takes_a_bidirectional_prompt(family_folder):
    with pytest.raises(ValueError, match="no prefix LM"):
        huginn_eval.load(family_folder("ouro"))(IDS, token_type_ids=torch.ones_like(IDS))
