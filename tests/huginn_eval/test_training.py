from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import huginn_eval
from huginn_eval.prompts import programs
from huginn_eval.settings import MatchedSettings, TrainSettings
from huginn_eval.training.comparison import compare
from huginn_eval.training.learner import DepthLearner, Registers, correct, depth_at, truncated_logits, untrained
from huginn_eval.training.run import train
from rlt.engine.prompters import Tokenized
from rlt.mechanism.programs.pairs import held_out_pairs
from rlt.runs.results import select

TINY = {"width": 8, "heads": 2, "mlp_width": 8, "steps": 6, "validate_every": 2, "batch_size": 8, "warmup": 0}


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    monkeypatch.setattr("huginn_eval.training.run.TEST_PROGRAMS", 16)

    def run(out, **options):
        results = train(TrainSettings(**TINY | options, out=str(tmp_path / out), logger="none"))
        return results, load_file(results.folder / "model.safetensors")

    return run


def register(text):
    value = 0
    for word in text.split():
        value = (-value if word == "neg" else value + int(word)) % 5
    return str(value)


def test_minimal_pairs_are_right_held_out_and_changed_anywhere():
    pairs, places = programs.register_pairs("test", 200, 8, seed=0), set()
    batches = [Registers(TrainSettings()).batch(step)[0] for step in range(200)]
    seen = {programs.TASK.text(row[1:]) for batch in batches for row in batch.tolist()}
    for pair in pairs:
        assert (register(pair.recipient), register(pair.donor)) == (pair.recipient_answer, pair.donor_answer)
        assert not {pair.recipient, pair.donor} & seen
        (place,) = np.flatnonzero(np.array(pair.recipient.split()) != pair.donor.split())
        places.add(place)
    assert len(pairs) == 200 and places == set(range(7))
    assert programs.register_pairs("test", 20, 8, seed=0) == pairs[:20]


def test_training_and_the_tokenizer_agree_on_every_prefix():
    tokens, targets, _ = Registers(TrainSettings()).batch(0)
    prompter, words = Tokenized(programs.tokenizer()), programs.TASK.text(tokens[0, 1:]).split()
    assert prompter.prompt(" ".join(words)) == tokens[0].tolist()
    assert prompter.decode(targets[0].tolist()).split() == [register(" ".join(words[: i + 1])) for i in range(8)]


def test_depth_is_random_with_the_stated_mean():
    depths = [depth_at(step, TrainSettings()) for step in range(2000)]
    assert min(depths) == 3 and max(depths) > 8 and np.mean(depths) == pytest.approx(5, abs=0.15)


@pytest.mark.parametrize(("depth", "reached"), [(2, True), (3, False)])
def test_gradients_stop_before_the_last_recurrences(depth, reached):
    settings = TrainSettings(**TINY)
    model, (tokens, _, state) = untrained(settings), Registers(settings).batch(0)
    logits = truncated_logits(model, tokens, state.requires_grad_(), depth, backprop=2)
    logits.square().sum().backward()
    assert_close(logits, model(tokens, depth, state))
    assert (state.grad is not None) == reached
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_training_resumes_tensor_for_tensor_into_a_loadable_folder(trained, monkeypatch):
    results, whole = trained("whole")
    real, steps = DepthLearner.loss, []

    def failing_once(self, batch):
        steps.append(self.steps_done)
        if len(steps) == 4:
            raise OSError("the power went")
        return real(self, batch)

    monkeypatch.setattr(DepthLearner, "loss", failing_once)
    with pytest.raises(OSError, match="power"):
        trained("resumed")
    assert_close(trained("resumed")[1], whole, atol=0, rtol=0)
    assert steps == [0, 1, 2, 3, 2, 3, 4, 5]
    assert results.summary["passed_gate"] is False
    assert sum(p.numel() for p in huginn_eval.load(results.folder).parameters()) == results.summary["parameters"]


@pytest.mark.parametrize("family", ["ouro", "parcae"])
def test_every_weight_of_the_other_loops_is_trained_and_saved(trained, family):
    options = {"family": family, "width": 32, "steps": 2, "weight_decay": 0, "min_recurrences": 5}
    results, _ = trained("run", **options)
    model, before = huginn_eval.load(results.folder), untrained(TrainSettings(**TINY | options))
    assert type(model) is type(before) and results.summary["family"] == family
    assert not [key for key, value in before.state_dict().items() if torch.equal(value, model.state_dict()[key])]
    (row,) = select(results.trials, kind="test", recurrences=3)
    assert correct(model, Registers(TrainSettings(**TINY | options)).draw("test", 16), 3).tolist() == row["correct"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "ouro", "coda": 2}, "takes no coda"),
        ({"family": "parcae", "core": 3, "width": 32}, "even number of blocks"),
        ({"family": "parcae"}, "width of at least 32"),
    ],
)
def test_sizes_that_a_family_cannot_have_are_refused(trained, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        trained("run", **options)
    assert not (tmp_path / "run").exists()


def test_the_matched_run_has_the_studys_size_and_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    results = compare(MatchedSettings(steps=2, batch_size=4, pairs=6, out=str(tmp_path), logger="none"))
    assert results.summary["parameters"] == pytest.approx(133_000, rel=0.1)
    assert (results.summary["examples"], results.summary["loop_steps"]) == (8, 8)
    for arm, prefix in product(("state", "input"), range(1, 9)):
        rows = select(results.tables["interventions"], arm=arm, differs=prefix, subset="all", outcome="donor")
        assert [(row["step"], row["remaining"], row["total"]) for row in rows] == [(k, 8 - k, 6) for k in range(8)]
    theirs = held_out_pairs(programs.TASK, 6, 8, 3, seed=0)
    ours = select(results.trials, kind="pair", differs=3)
    assert [row["donor"] for row in ours] == list(map(programs.TASK.text, theirs.donor))


def test_a_matched_ouro_has_that_size_too_and_only_a_state_to_swap(tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    size = {"family": "ouro", "core": 3, "mlp_width": 136, "recurrences": 2}
    results = compare(MatchedSettings(steps=2, batch_size=4, pairs=2, out=str(tmp_path), logger="none", **size))
    assert results.summary["parameters"] == pytest.approx(133_000, rel=0.05)
    assert {row["arm"] for row in results.tables["interventions"]} == {"identity", "all_channels", "state"}
    assert "Ouro" in results.title and "Huginn" not in results.title + results.finding


@pytest.mark.slow
def test_two_processes_match_one_on_the_joined_batch(trained, forked, tmp_path):
    options = [f"{key}={value}" for key, value in TINY.items()]
    process = forked("huginn_eval.train", *options, "processes=2", "out=two", "logger=none")
    process.join(300)
    assert process.exitcode == 0, process.log.read_text()
    assert_close(load_file(tmp_path / "two/model.safetensors"), trained("one")[1], atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_trains_as_the_cpu_does(trained):
    assert_close(trained("gpu", device="cuda")[1], trained("cpu")[1], atol=1e-3, rtol=0)


def test_other_code_is_refused(trained, monkeypatch):
    results, _ = trained("run")
    assert huginn_eval.load(results.folder, "bfloat16").wte.weight.dtype == torch.bfloat16
    monkeypatch.setattr("huginn_eval.families.huginn.swiglu", lambda x: x.chunk(2, -1)[0].relu())
    with pytest.raises(ValueError, match="does not compute what was saved"):
        huginn_eval.evaluate(model=str(results.folder), experiment="depth", logger="none")
    huginn_eval.load(results.folder, check_code=False)
    with pytest.raises(ValueError, match="made by other code"):
        trained("run")
