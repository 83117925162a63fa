"""`make reproduce`, with the shipped model standing in for the study's on a hub that is a folder."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

import coconut_eval
from coconut_eval import stories
from coconut_eval.evaluation import evaluate
from coconut_eval.loading.sources import GSM
from coconut_eval.settings import EvaluationSettings
from coconut_eval.study.published import beside_rate, beside_value
from rlt import cli
from rlt.causal.rates import rate

QUICK = "lens.first=2 lens.most=2 edit.validation_pairs=2 edit.strengths=[0.000001] logger=none"


def test_the_stand_in_agrees_on_some_figures_and_differs_on_others(small, tmp_path, monkeypatch, undrawn):
    def download(repository, **_):
        assert repository == GSM
        torch.save(small.network.state_dict(prefix="base_causallm."), tmp_path / "checkpoint_33")
        small.vocabulary.tokenizer.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "config.json").write_text(json.dumps(small.architecture()))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    problems = [story.problem for story in stories.stories("test", 192, 0, steps=3)]
    rows = [{"question": one.question, "steps": one.steps, "answer": one.answer} for one in problems]
    (tmp_path / "gsm.json").write_text(json.dumps(rows))
    make = ["make", "--dry-run", "--old-file=setup", "reproduce", f"ARGS={QUICK} data={tmp_path}/gsm.json"]
    printed = subprocess.run(make, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    overrides = shlex.split(printed.partition(" -m coconut_eval ")[2].splitlines()[0])
    results = evaluate(cli.compose("coconut", EvaluationSettings, *overrides, f"out={tmp_path}/run"))

    table = {row["figure"]: row for row in results.tables["reproduction"]}
    for figure, published, measured, verdict in [
        ("problems solved", "191/192", "192/192", "agrees"),
        ("feedback: recipient answer", "1/185", "0/192", "agrees"),
        ("feedback: donor answer", "158/185", "192/192", "differs"),
        ("identity: recipient answer", "185/185", "192/192", "control"),
        ("value 1: best slot", "2", "3", "differs"),
        # These edits are too weak to do anything, so none agrees with an effect.
        ("native_jacobian edit: hybrid answer", "6/185", "0/192", "differs"),
        ("final_answer edit: hybrid answer", "4/185", "0/192", "inconclusive"),
        ("native_jacobian less embedding edit", "3.24", "0.00", "inconclusive"),
        ("value 3: best slot", "6", "no", "too few cases"),
    ]:
        row = table[figure]
        assert [row["published"].split()[0], row["measured"].split()[0]] == [published, measured]
        assert row["verdict"] == verdict
    assert "Fisher's exact test" in results.finding and "not gsm" not in results.finding
    assert results.summary["figures_differing"] == sum(row["verdict"] == "differs" for row in table.values())


def test_without_gsm8k_or_enough_pairs_there_is_no_verdict(tmp_path, undrawn):
    few = {"pairs": 4, "lens": {"first": 2, "most": 2}, "edit": {"validation_pairs": 1, "strengths": [1]}}
    results = coconut_eval.run("reproduce", out=str(tmp_path), logger="none", **few)
    verdicts = {row["figure"]: row["verdict"] for row in results.tables["reproduction"]}
    assert verdicts["value 1: best slot"] == verdicts["native_jacobian edit: hybrid answer"] == "needs data="
    assert verdicts["problems solved"] == verdicts["embedding edit: hybrid answer"] == "too few cases"
    assert "The checkpoint is not gsm" in results.finding


@pytest.mark.parametrize(("count", "verdict"), [(145, "differs"), (155, "agrees"), (172, "agrees"), (180, "differs")])
def test_a_rate_agrees_unless_the_counts_tell_it_apart(count, verdict):
    assert beside_rate("", 158, 185, rate(count, 192))["verdict"] == verdict


@pytest.mark.parametrize(("rank", "verdict"), [(8, "differs"), (9, "agrees"), (36, "agrees"), (37, "differs")])
def test_a_rank_agrees_within_a_factor_of_two(rank, verdict):
    assert beside_value("", 18, 143, {"median_rank": rank, "problems": 100}, "median_rank")["verdict"] == verdict
