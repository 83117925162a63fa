"""`rlt.swap_text` beside a plain loop, the text that it may use, and `study=text`."""

import numpy as np
import pytest
import torch

import rlt
from rlt.checkpoint import build
from rlt.cli import compose
from rlt.options import StudySettings, TrainSettings
from rlt.runs.results import select
from rlt.tasks import Text

RNG = np.random.default_rng(0)
TEXT = "".join(RNG.choice(["abc ", "cab\n", "$x$", "<b>"], 300))
TINY = ("context=12", "training.max_steps=20", "training.warmup=0", "training.learning_rate=0.02")
STEP = 5


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "a text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    options = ("task=text", f"data='{corpus}'", "model.width=16", "model.heads=1", "logger=none", *TINY)
    return rlt.run("train", *options, f"out={tmp_path_factory.mktemp('run')}")


def swap(trained, folder, *options):
    return rlt.run("swap_text", f"checkpoint={trained.folder}", "logger=none", f"out={folder / 'swap'}", *options)


@torch.no_grad()
def losses_after_a_swap(checkpoint, own, other, channels):
    """Read one character at a time, with the swap made by hand."""
    model, start = checkpoint.model, len(checkpoint.task.symbols)
    own, other = (checkpoint.task.parse(text) for text in (own, other))
    with rlt.plain():
        state, donor = (
            model.step(model.initial_state(1), torch.tensor([[start, *ids[:STEP]]]))[1] for ids in (own, other)
        )
        state, losses = state._replace(**{name: getattr(donor, name) for name in channels}), []
        for token, following in zip(own[STEP:], own[STEP + 1 :], strict=False):
            logits, state = model.step(state, torch.tensor([[token]]))
            losses.append(-logits[0, 0].log_softmax(0)[following].item())
    return np.array(losses)


def test_the_rises_are_those_of_a_plain_loop_over_the_test_split(trained, corpus, tmp_path):
    results, checkpoint = swap(trained, tmp_path, f"data='{corpus}'"), rlt.load(trained.folder)
    test = TEXT[-round(len(TEXT) / 10) :]
    passages = [test[start : start + 12] for start in range(0, 8 * 12, 12)]
    assert results.summary["held_out"] and results.summary["pairs"] == len(passages) == len(test) // 12
    assert set(checkpoint.looped().channels) < {row["arm"] for row in results.tables["total_rise"]}
    couples = list(zip(passages, passages[4:] + passages[:4], strict=True))
    clean = np.mean([losses_after_a_swap(checkpoint, *couple, []) for couple in couples], axis=0)
    assert results.summary["loss"] == pytest.approx(clean.mean(), abs=1e-5)
    for arm, channels in (("encoder_kv", ["encoder_kv"]), ("all_encoder", ["encoder_memory", "encoder_kv"])):
        rises = np.mean([losses_after_a_swap(checkpoint, *couple, channels) for couple in couples], axis=0) - clean
        found = {row["distance"]: row["rise"] for row in select(results.tables["rise"], arm=arm)}
        assert found == pytest.approx({distance: rises[distance - 1] for distance in (1, 2, 3, 4, 6)}, abs=1e-5)
        assert results.summary[f"total_rise/{arm}"] == pytest.approx(rises.sum(), abs=1e-5)
        assert abs(rises).max() > 1e-3


def test_other_text_is_used_whole_and_is_part_of_the_run(trained, tmp_path):
    (tmp_path / "new.txt").write_text(TEXT[::-1][:60])
    options = (f"data={tmp_path / 'new.txt'}", "+extra_arms.m={channels:[output_state],source:mean}")
    results = swap(trained, tmp_path, *options)
    assert (results.summary["held_out"], results.summary["pairs"]) == (False, 4)
    assert "the whole of the given text" in results.finding and results.summary["total_rise/m"]
    (tmp_path / "new.txt").write_text(TEXT[::-1][1:61])
    with pytest.raises(ValueError, match="another"):
        swap(trained, tmp_path, *options)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("abc " * 20, ["data=[{new},'{corpus}']"], "read .*a text.txt; give all of its data= files"),
        ("abZ " * 20, ["data={new}"], "the character 'Z'"),
        ("abc " * 11, ["data={new}"], "44 tokens to measure on"),
        ("abc " * 20, ["data={new}", "length=13"], "trained on 12 tokens"),
        ("abc " * 20, ["data={new}", "step=11"], "tokens on both sides"),
        ("abc " * 20, ["data={new}", "checkpoint=register"], "for a model of task=text"),
        ("", [], "data=FILE"),
    ],
)
def test_what_cannot_be_measured_is_refused(text, options, message, trained, corpus, tmp_path):
    (tmp_path / "new.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        swap(trained, tmp_path, *(option.format(new=tmp_path / "new.txt", corpus=corpus) for option in options))


def test_the_studys_models_have_one_size():
    study = compose("study", StudySettings, "study=text").study
    task, sizes = Text(8, "".join(map(chr, range(32, 97)))), []
    for condition in study.conditions.values():
        settings = compose("train", TrainSettings, "data=x", *condition.commands[0].split()[1:])
        sizes.append(sum(one.numel() for one in build(settings.model, task).parameters()))
    assert len(sizes) == 4 and max(sizes) < 1.02 * min(sizes)


def test_the_study_gathers_its_runs_and_is_not_reopened_for_other_text(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    small = " ".join([*TINY, "model.width=8", "held_out.validation=0.1"])
    options = ("study=text", f"data={tmp_path / 'a.txt'}", "study.only=[gru]", "study.seeds=2", "jobs=1", "logger=none")
    options += (f"++study.extra.rlt_train='{small}'", f"out={tmp_path / 'study'}")
    results = rlt.run("study", *options)
    runs = [rlt.run("report", f"run={folder}") for folder in results.folder.glob("runs/gru/*/1-swap_text")]
    totals = [select(run.tables["total_rise"], arm="output_state")[0] for run in runs]
    (row,) = select(results.tables["total_rise_spread"], arm="output_state")
    assert row["total_rise"] == pytest.approx((totals[0]["total_rise"] + totals[1]["total_rise"]) / 2)
    assert (row["low"], row["high"]) == (min(one["low"] for one in totals), max(one["high"] for one in totals))
    (tmp_path / "a.txt").write_text(TEXT[::-1])
    with pytest.raises(ValueError, match="another"):
        rlt.run("study", *options)


def test_the_shipped_model_knows_its_test_split_and_predicts_it(shared, tmp_path):
    options = (f"data={shared / 'text' / 'shakespeare.txt'}", "pairs=16", "arms=[output_state]", "logger=none")
    summary = rlt.run("swap_text", *options, f"out={tmp_path}").summary
    assert summary["held_out"] and summary["loss"] < 1.6  # the frequencies of its characters alone give 3.3
