import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

import coconut_eval
from coconut_eval import stories
from coconut_eval.data.problems import Problem
from coconut_eval.latent.tokens import END
from coconut_eval.settings import MatchedSettings, TrainSettings
from coconut_eval.training import registers
from coconut_eval.training import run as training
from coconut_eval.training.curriculum import Curriculum, StagedData
from coconut_eval.training.learner import StagedLearner
from rlt.runs.results import select
from rlt.settings import Recipe

CURRICULUM = Curriculum((3, 2, 4), latents_per_step=2)
PROBLEMS = [Problem("Ann has 4 pens.", ("=13", "=104", "=99"), "99"), Problem("Ben has 2.", ("=5",), "5")]
QUICK = {"model": {"width": 16, "heads": 2}, "stage_steps": (3, 3, 2), "batch_size": 4, "validate_every": 2}


def train(folder, **options):
    return training.train(TrainSettings(out=str(folder), logger="none", **QUICK | options))


def weights(results):
    return load_file(results.folder / "model.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"))


def test_each_stage_drops_a_step_and_the_last_drops_all(tiny):
    texts = [
        tiny.vocabulary.decode(CURRICULUM.continuation(tiny.vocabulary, PROBLEMS[0], stage)[1:-1]) for stage in range(3)
    ]
    assert texts == ["= 13 = 104 = 99 ### 99", "= 104 = 99 ### 99", "### 99"]
    learner = StagedLearner(copy.deepcopy(tiny), Recipe(), CURRICULUM)
    assert [step for step in range(9) if learner.restarts_optimizer(step)] == [0, 3, 5]


def test_the_loss_and_its_gradient_are_the_plain_models(plain):
    model = training.untrained(stories.vocabulary(), TrainSettings(**QUICK).model, 2, seed=1)
    batch = StagedData(model.vocabulary, CURRICULUM, list, [], 2).encode(PROBLEMS, 1)
    learner = StagedLearner(model, Recipe(), CURRICULUM)
    learner.steps_done = 4  # in stage 1, like the step before it
    loss, exact = learner.loss(batch), learner.measure(batch)["validation_exact"]
    logits, targets = [], []
    for problem in PROBLEMS:
        text = CURRICULUM.continuation(model.vocabulary, problem, 1)
        assert text[0] == model.vocabulary[END]
        _, outputs = plain(model, model.vocabulary.prompt(problem.question), then=text[:-1])
        logits.append(model.network.lm_head(outputs[1 - len(text) :]))
        targets += text[1:]
    expected = F.cross_entropy(torch.cat(logits), torch.tensor(targets))
    parameters = list(model.network.parameters())
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, parameters), torch.autograd.grad(expected, parameters), atol=1e-5, rtol=1e-3)
    assert not exact.any()


def test_only_rows_with_latents_and_no_text_step_are_blind(tiny):
    data = StagedData(tiny.vocabulary, Curriculum((3, 2, 4), 2, blind_share=0.8), lambda *_: PROBLEMS, [], 2)
    blind = [data.batch(step)[2].tolist() for step in (2, 3, 7, 8)]
    assert blind == [[False, False], [False, True], [True, True], [False, False]]
    assert TrainSettings(base="gpt2").blind == 0


def test_a_review_teaches_the_stage_before_with_its_own_latents(tiny):
    reviewing = Curriculum((100, 100, 200), 2, review_share=0.25)
    taught = [reviewing.taught(step) for step in range(400)]
    assert [set(taught[:100]), set(taught[100:200]), set(taught[200:])] == [{0}, {0, 1}, {1, 2}]
    assert taught[200:].count(1) == pytest.approx(50, abs=15)

    def loss_at(step):
        learner = StagedLearner(copy.deepcopy(tiny), Recipe(), reviewing)
        learner.steps_done = step
        return learner.loss(StagedData(tiny.vocabulary, reviewing, lambda *_: PROBLEMS, [], 2).batch(step))

    assert loss_at(taught.index(1, 200)) == loss_at(taught.index(1)) != loss_at(taught.index(2))


def test_a_runs_folder_loads_with_its_latents(trained):
    assert coconut_eval.load(trained.folder).latents == 4
    assert trained.summary["steps"] == 8 and trained.summary["passed_gate"] is False
    assert [row["stage"] for row in trained.tables["history"]] == [0, 1, 1, 2]


def test_an_interrupted_run_ends_with_the_same_weights(trained, tmp_path, monkeypatch):
    loss = StagedLearner.loss

    def failing(learner, batch):
        if learner.steps_done == 5:
            raise OSError("cut")
        return loss(learner, batch)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="cut"):
        patch.setattr(StagedLearner, "loss", failing)
        train(tmp_path)
    assert_close(weights(train(tmp_path)), weights(trained), atol=0, rtol=0)


def test_fine_tuning_on_a_file(trained, tmp_path):
    path = tmp_path / "train.txt"
    path.write_text("".join(f"Ann has {count} pens.|| #### {count}\n" for count in range(1, 21)))
    options = {
        "model": {},
        "base": str(trained.folder),
        "data": str(path),
        "stage_steps": (20, 20),
        "validate_every": 20,
    }
    tuned = train(tmp_path / "run", learning_rate=0.1, **options)
    assert tuned.tables["history"][-1]["loss"] < trained.tables["history"][-1]["loss"] / 2
    assert coconut_eval.load(tuned.folder).latents == 2 and len(select(tuned.trials, kind="validation")) == 2

    path.write_text(path.read_text() + "pens " * 70 + "|| #### 1\n")
    with pytest.raises(ValueError, match=r"train.txt, line 21: too long"):
        train(tmp_path / "refused", **options)


def test_an_epoch_shows_each_row_once():
    drawn = [row for step in range(5) for row in training._draw_rows(list(range(10)), 0, 4, step)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10)) and drawn[:10] != drawn[10:]


def test_register_programs_as_problems():
    (problem,) = registers.as_problems(torch.tensor([registers.TASK.parse("+3 neg +1 +4 +2 +2 neg neg")]).numpy())
    assert (problem.steps, problem.answer) == (("2;", "2;", "1;", "1;"), "1")


@pytest.mark.parametrize("prefix", [1, 2, 6, 8])
def test_register_pairs_share_a_suffix_and_are_never_trained_on(prefix):
    pairs = registers.held_out_pairs(registers.TASK, 256, 8, prefix, 0)
    programs, donors = pairs.recipient, pairs.donor
    trained = {row.tobytes() for row in registers.draw_split("train", 50_000, 0, 0)}
    assert programs.shape == (256, 8) and (donors[:, prefix:] == programs[:, prefix:]).all()
    assert (registers.TASK.solve(donors)[:, -1] != registers.TASK.solve(programs)[:, -1]).all()
    assert trained.isdisjoint(row.tobytes() for row in (*programs, *donors))


def test_the_matched_run_has_the_comparisons_fields(tmp_path):
    results = registers.compare(MatchedSettings(steps=10, batch_size=4, pairs=8, out=str(tmp_path), logger="none"))
    assert results.summary["parameters"] == pytest.approx(133_248, rel=0.1)
    assert results.summary["examples"] == 4 * results.tables["history"][-1]["step"] == 40
    rows = select(results.tables["interventions"], subset="all", outcome="donor")
    sites = [(arm, step, 8 - step, 8) for step in range(8) for arm in ("state", "input")]
    assert [(row["arm"], row["step"], row["remaining"], row["total"]) for row in rows] == sites


def test_the_matched_arms_equal_plain_passes_with_a_swapped_slot_or_cache(monkeypatch):
    model, seen = registers._untrained(0), []
    gpt = model.network.eval().transformer
    monkeypatch.setattr(registers.PairRuns, "outcomes", lambda _, run: seen.append(run.state().feedback) or [])
    pairs = registers.held_out_pairs(registers.TASK, 2, 8, 4, 0)
    registers.disagree(model, {4: pairs})

    def thought(programs, steps):
        found = gpt(torch.tensor(model.prompts(registers.as_problems(programs), 1)), use_cache=True)
        return onward(found[1], found.last_hidden_state[:, -1:], steps)

    def onward(cache, slot, steps):
        for _ in range(steps):
            slot = gpt(None, cache, inputs_embeds=slot, use_cache=True).last_hidden_state
        return cache, slot

    with torch.no_grad():  # the first step for this prefix is 2
        (donors, donors_slot), (cache, _) = thought(pairs.donor, 2), thought(pairs.recipient, 2)
        assert_close(seen[0], onward(cache, donors_slot, 6)[1][:, 0])
        cache, slot = thought(pairs.recipient, 2)
        for own, other in zip(cache.layers, donors.layers, strict=True):
            own.keys[:, :, :-2], own.values[:, :, :-2] = other.keys[:, :, :-2], other.values[:, :, :-2]
        assert_close(seen[1], onward(cache, slot, 6)[1][:, 0])


@pytest.mark.slow
def test_two_processes_match_one_on_the_joined_batch(trained, tmp_path):
    shared = train(tmp_path, processes=2)
    losses = [[row["loss"] for row in results.tables["history"]] for results in (shared, trained)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    # Adam turns the rounding in a key bias's gradient, which is zero in theory, into whole steps.
    first, second = (
        {key: value for key, value in weights(one).items() if "c_attn.bias" not in key} for one in (shared, trained)
    )
    assert_close(first, second, atol=2e-5, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_trains_like_the_cpu(trained, tmp_path):
    found = train(tmp_path, device="cuda").tables["history"]
    assert found[-1]["loss"] == pytest.approx(trained.tables["history"][-1]["loss"], rel=1e-3)


def test_other_code_is_refused_unless_it_computes_the_same(trained, monkeypatch):
    mlp = type(coconut_eval.load(trained.folder).network.transformer.h[0].mlp)
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x) + 0)
    coconut_eval.load(trained.folder)
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x) / 2)
    with pytest.raises(ValueError, match="does not compute what was saved"):
        coconut_eval.run("accuracy", checkpoint=str(trained.folder), logger="none")
    coconut_eval.load(trained.folder, check_code=False)
    with pytest.raises(ValueError, match="made by other code"):
        train(trained.folder)


def test_the_control_without_a_curriculum_trains(tmp_path):
    history = train(tmp_path, stage_steps=(0, 0, 0, 4)).tables["history"]
    assert [(row["stage"], row["step"]) for row in history] == [(3, 2), (3, 4)]
    with pytest.raises(ValueError, match="the last stage needs"):
        train(tmp_path, stage_steps=(4, 0))


@pytest.mark.parametrize(
    ("text", "answer"), [("### Paris, France", "Paris, France"), ("=5 ### 1,250", "1250"), ("### C#", "C#"), ("7", "")]
)
def test_an_answer_is_read_as_it_was_taught(tiny, text, answer):
    assert tiny.vocabulary.answer_in(text) == answer
