"""Each family through the command's own path."""

import pytest
import torch

import huginn_eval
from huginn_eval.loading.sources import SMALL, locate
from huginn_eval.loading.tokens import depth_prompter
from huginn_eval.prompts.programs import register_pairs
from rlt.runs.results import select

FAMILIES = ["ouro", "retrofit", "parcae", "hrm_text"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    monkeypatch.setattr("huginn_eval.prompts.choice.HELD_OUT", 4)
    defaults = {"pairs": 2, "logger": "none", "prompts": "register", "lens": {"prompts": 2, "strengths": [1]}}
    return lambda out="run", **options: huginn_eval.evaluate(**defaults | options, out=str(tmp_path / out))


def rates(results, **where):
    return [row["rate"] for row in select(results.tables["interventions"], subset="all", **where)]


def test_all_runs_what_a_loop_without_an_injection_allows(run):
    results = run(model="ouro_small", recurrences=4)
    assert select(results.trials, kind="plan")[0]["experiments"] == ["swap", "depth", "lens", "patch"]
    assert set(results.tables) >= {"interventions", "depth", "exit_gate", "lens", "jacobians", "patch"}
    assert rates(results, arm="only state", outcome="donor") == [1] * 4
    with pytest.raises(ValueError, match="no channel that is reread"):
        run(model="ouro_small", experiment="state")


def test_the_small_ouro_needs_its_loop_and_its_gate_is_reported(run):
    results = run(model="ouro_small", experiment="depth", pairs=128)
    assert results.summary["accuracy"] >= 0.99 and results.summary["accuracy_at_one_recurrence"] < 0.5
    model, prompter = huginn_eval.load("ouro_small"), depth_prompter(locate(SMALL), chat=False)
    ids = torch.tensor([prompter.prompt(pair.recipient) for pair in register_pairs("test", 128, 8, seed=0)])
    chances = model.exit_probabilities(ids)[:, :, -1]
    exits = 1 + (chances.cumsum(0) < 0.5).sum(0)
    assert results.summary["mean_exit_step"] == pytest.approx(exits.float().mean().item())
    reported = [row["mean_exit_chance"] for row in select(results.tables["exit_gate"], event="exits")]
    assert reported == pytest.approx(chances.mean(1).tolist(), abs=1e-5)


def test_parcae_gets_an_arm_that_swaps_its_tokens_too(run, family_folder):
    results = run(model=str(family_folder("parcae")), experiment="injection", recurrences=2, attenuation=[])
    assert {row["arm"] for row in results.tables["interventions"]} == {"identity", "all_channels", "injection", "input"}


def test_the_experiments_give_hrm_text_a_bidirectional_prompt(run, family_folder, hrm_text):
    results = run(model=str(family_folder("hrm_text")), experiment="look", prompt="+3 neg", lens={"jacobian": False})
    ids = torch.tensor([[5, 2, 4]])
    best = hrm_text(ids, token_type_ids=torch.ones_like(ids)).logits[0, -1].softmax(0).max()
    (row,) = select(results.tables["top_tokens"], site="recurrence.2", lens="logit", rank=1)
    assert row["probability"] == pytest.approx(best.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_experiment_that_the_channels_allow_runs(run, family_folder, family, monkeypatch):
    monkeypatch.setattr("huginn_eval.prompts.choice.HELD_OUT", 16)
    tables = {"swap": "interventions", "depth": "depth", "patch": "heads", "edit": "edits"}
    tables |= {"probe": "probes", "subspace": "subspaces", "look": "look"}
    tables |= {"injection": "attenuation", "state": "interventions"} if family in ("retrofit", "parcae") else {}
    options = {"model": str(family_folder(family)), "recurrences": 2, "subspace": {"ranks": [1], "descent": 1}}
    for name, table in tables.items():
        results = run(name, experiment=name, prompt="+3 neg" if name == "look" else None, **options)
        assert results.tables[table]
