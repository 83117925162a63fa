"""The engine's experiments through the command, and the user's own pairs."""

import json

import pytest

import coconut_eval
import rlt
from coconut_eval import stories
from rlt.runs.results import select

BOXES = "Each box holds {} red and {} blue pens. Ann buys {} boxes. How many pens does Ann have?"
LONGER = "Each box holds 2 red and 3 blue pens. Ann buys 4 boxes. Then Ann loses 1. How many pens does Ann have?"


def run(tmp_path, experiment, **options):
    return coconut_eval.run(experiment, out=str(tmp_path / "run"), logger="none", **options)


def pairs_file(tmp_path, *rows):
    columns = ("recipient", "recipient_answer", "donor", "donor_answer", "split")
    (tmp_path / "pairs.jsonl").write_text("\n".join(json.dumps(dict(zip(columns, row, strict=False))) for row in rows))
    return str(tmp_path / "pairs.jsonl")


def test_the_engines_swaps_take_narrowed_arms_and_rebuild(tmp_path):
    arms = {
        "every_head": {"channels": ["question"], "heads": [0, 1, 2, 3], "layers": [0, 1], "parts": ["keys", "values"]},
        "first_word": {"channels": ["question"], "positions": [0]},
        "top": {"channels": ["residual"], "layers": [1]},
    }
    results = run(tmp_path, "swap", pairs=2, extra_arms=arms)

    def answers(arm, **where):
        return [row["output"] for row in select(results.trials, kind="intervention", arm=arm, **where)]

    assert answers("every_head") == answers("only question") != answers("identity") == answers("first_word")
    # The last layer's output is the next slot, and in the end the answer.
    assert answers("top", step=3) == answers("only feedback", step=4)
    assert answers("top", step=6) == answers("all_channels", step=0)
    assert "taught to rely on its slots" in results.finding
    rebuilt = rlt.run("report", f"run={results.folder}")
    assert (rebuilt.finding, rebuilt.tables) == (results.finding, results.tables)


def test_look_shows_each_slot_and_the_answer(tmp_path, small):
    results = run(tmp_path, "look", prompt=BOXES.format(4, 9, 8), top=1, lens={"jacobian": False})
    (solution,) = small.solve([BOXES.format(4, 9, 8)])
    direct = [small.vocabulary.decode([token]) for token in small.network.lm_head(solution.feedback).argmax(1).tolist()]
    assert [row["token"] for row in select(results.tables["top_tokens"], lens="logit")] == direct
    assert select(results.tables["top_tokens"], lens="coda", site="slot.6")[0]["token"] == "104"
    assert results.summary["answer"] == "104"


def test_conflict_takes_pairs_of_unequal_length_and_text_answers(tmp_path):
    rows = [(BOXES.format(4, 9, 8), "$104", LONGER, "19"), (BOXES.format(1, 2, 3), "9", BOXES.format(2, 2, 3), "Ann")]
    results = run(tmp_path, "conflict", prompts=pairs_file(tmp_path, *rows))
    listed = [
        (row["equal_length"], row["identity"], row["feedback_and_answer_question"])
        for row in results.tables["conflict_pairs"]
    ]
    assert listed == [(False, "104", "19"), (True, "9", "12")]
    table = select(results.tables["interventions_by_length"], arm="feedback_and_answer_question", subset="all")
    assert {(row["equal_length"], row["outcome"]) for row in table if row["count"]} == {
        (False, "donor"),
        (True, "other"),
    }
    assert "it solves 3/4" in results.finding and not select(results.tables["interventions"], outcome="hybrid")


def test_conflict_makes_pairs_from_worked_problems(tmp_path):
    lines = [f"{BOXES.format(2, 7, 4)}||<<2+7=9>> <<9*4=36>> #### 36", f"{LONGER}||<<2+3=5>> #### 19"]
    (tmp_path / "mine.txt").write_text("\n".join(lines))
    results = run(tmp_path, "conflict", data=str(tmp_path / "mine.txt"))
    ((made,), (pair,)) = results.tables["minimal_pairs"], results.tables["conflict_pairs"]
    blue = int(made["change"].removeprefix("7 to "))
    assert (pair["donor"], pair["donor_answer"]) == (BOXES.format(2, blue, 4), str((2 + blue) * 4))
    assert results.tables["problems_left_out"] == [
        {"origin": "mine.txt, line 2", "result": "the last step is not the answer"}
    ]
    assert "a pair for 1 of 2 problems" in results.finding
    (tmp_path / "mine.txt").write_text(lines[1])
    with pytest.raises(ValueError, match=r"gives no pair.* 1 where the last step"):
        run(tmp_path, "depth", data=str(tmp_path / "mine.txt"))


@pytest.mark.parametrize("experiment", ["conflict", "depth"])
@pytest.mark.parametrize(
    ("donor", "message"),
    [
        (("Ann has 3 ducks.", "3", "test"), "does not know the word 'ducks'"),
        (("pens " * 50, "3", "test"), "too long"),
        ((LONGER, " ".join(stories.ITEMS * 2), "test"), "needs max_new_tokens=17"),
        ((LONGER, "19", "validation"), "test"),
    ],
)
def test_a_pair_that_cannot_be_scored_is_refused_before_the_run(tmp_path, experiment, donor, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, experiment, prompts=pairs_file(tmp_path, (BOXES.format(4, 9, 8), "104", *donor)))
    assert not (tmp_path / "run").exists()
