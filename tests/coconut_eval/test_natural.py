"""The Coconut that is not taught to use its slots: its stories, and the experiment by steps."""

import random
import re

import pytest
import torch

import coconut_eval
from coconut_eval import stories
from coconut_eval.data import varied_stories
from coconut_eval.experiments import steps
from coconut_eval.settings import TrainSettings
from rlt.runs.results import select
from tests.readability import require_readable

HELD_OUT = (*stories.WORDINGS["validation"], *stories.WORDINGS["test"])


def solution(question):
    """The oracle reads the question's text."""
    text = re.sub(
        r"(\d+) [a-z ]*?(?:and|plus) (\d+) (?=blue|large|spare)", lambda m: f"{int(m[1]) + int(m[2])} ", question
    )
    text = re.sub(r"(\d+) \w+ (?:less|minus) (\d+)", lambda m: f"{int(m[1]) - int(m[2])}", text)
    first, second = map(int, re.findall(r"\d+", text)[:2])
    changes = re.findall(r"(finds|wins|loses|sells) (\d+)", text)
    return first * second + sum(int(size) if verb in ("finds", "wins") else -int(size) for verb, size in changes)


def test_a_varied_story_says_what_its_answer_computes_in_known_words():
    rng, known = random.Random(0), set(varied_stories.vocabulary())
    problems = [varied_stories.training_problem(rng, (2, 3, 4)) for _ in range(1000)]
    for problem in problems:
        assert int(problem.answer) == solution(problem.question) > 0
        assert problem.steps[-1] == f"= {problem.answer}"
        assert set(re.findall(r"\w+|\S", " ".join([problem.question, *problem.steps]).lower())) <= known
    assert {len(problem.steps) for problem in problems} == {2, 3, 4}


def test_no_frame_can_be_filled_to_give_a_held_out_wording():
    def sentences(wordings):
        return [sentence for wording in wordings for sentence in re.findall(r"\S[^.]*\.", wording)]

    def is_reached(sentence):
        patterns = (re.sub(r"<\w+>", r"\\w+", re.escape(one)) for one in sentences(varied_stories.FRAMES))
        return any(re.fullmatch(pattern, sentence) for pattern in patterns)

    assert is_reached("Each box holds {amount}.")
    assert not any(all(map(is_reached, sentences([wording]))) for wording in HELD_OUT)


@pytest.mark.parametrize("length", [2, 3, 4])
def test_a_donor_differs_in_one_step_and_in_its_answer(length):
    for number, story in enumerate(stories.stories("test", 192, 0, length)):
        for changed in range(1, length + 1):
            donor = steps.pair_for(number, story, changed, 0).donor
            operands = [[(one.a, one.b), one.c, one.d, one.e] for one in (story, donor)]
            assert [own != other for own, other in zip(*operands, strict=True)] == [
                at == changed for at in (1, 2, 3, 4)
            ]
            assert solution(donor.problem.question) == donor.values[-1] != story.values[-1]


def test_the_shipped_model_solves_unseen_wordings_and_its_swaps_are_those_of_a_plain_pass(plain, tmp_path):
    options = {"checkpoint": "natural", "problem_steps": (2, 3, 4), "pairs": 48}
    results = coconut_eval.run("steps", out=str(tmp_path), logger="none", **options)
    assert results.summary["passed_gate"]
    assert [(row["steps"], row["total"]) for row in results.tables["accuracy_by_steps"]] == [(2, 48), (3, 48), (4, 48)]
    require_readable(results)

    model = coconut_eval.load("natural")
    assert model.blind_share == 0
    words, solved = model.vocabulary, {row["pair"]: row for row in select(results.trials, kind="solved")}
    mark = [words["<|end-latent|>"], *words.encode("###")]
    swaps = select(results.trials, kind="swap")[::11]
    assert {"donor", "recipient"} <= {swap["outcome"] for swap in swaps}
    for swap in swaps:
        own, other = (words.prompt(solved[swap["pair"]][side]) for side in ("recipient", "donor"))
        with torch.no_grad():
            given = plain(model, other)[0]
            outputs = plain(model, own, lambda slot, _, given=given: given[slot - 1], then=mark)[1]
        assert words.decode([model.network.lm_head(outputs[-1]).argmax().item()]) == swap["answer"]


def test_varied_stories_do_not_go_with_a_file():
    with pytest.raises(ValueError, match="varied_steps= is for generated stories"):
        TrainSettings(base="gpt2", data="train.txt", varied_steps=(2,))
