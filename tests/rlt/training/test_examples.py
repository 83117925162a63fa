"""`task=examples`: reading a user's files, keeping the splits apart, and numbers that a recount confirms."""

import csv
import json
import runpy
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import rlt
from rlt.checkpoint import build
from rlt.data.example_files import read_examples, split_examples
from rlt.options import TrainingRecipe, TrainSettings
from rlt.runs.results import select
from rlt.tasks.examples import Examples, cut
from rlt.training.files.example_batches import ExampleData, ExampleLearner

PLACES = {"hall": "hall", "York": "New York", "new": "New"}  # one answer starts another
SHARES = {"validation": 0.1, "test": 0.1}
QUICK = ("task=examples", "model=gru", "model.width=16", "training.learning_rate=0.02", "logger=none")
STEPS = ("training.max_steps=40", "training.anneal=10", "training.short_first=0", "training.validate_every=10")


def story(places):
    return " ".join(f"To {place}." for place in places) + " Where?", PLACES[places[-1]]


STORIES = [story(places) for count in range(1, 5) for places in product(PLACES, repeat=count)]


def write(path, rows, header=("input", "answer")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read(path):
    return read_examples([str(path)], partial(cut, tokenizer="words"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    odd = [("To Paris. Where?", "hall"), ("To hall. To hall. To hall. To hall. To hall. Where?", "attic")]
    data, test = write(folder / "data.csv", STORIES[:101]), write(folder / "test.csv", STORIES[100:] + odd)
    return f"data={data}", f"test={test}"


@pytest.fixture(scope="module")
def trained(files, tmp_path_factory):
    return rlt.run("train", *QUICK, *STEPS, *files, f"out={tmp_path_factory.mktemp('run')}")


def test_every_test_row_counts_and_what_is_odd_is_said(trained):
    (test,) = select(trained.tables["accuracy"], split="test")
    assert (test["count"], test["total"]) == (20, 22)
    assert (trained.summary["training_examples"], trained.summary["unreadable_tests"]) == (90, 1)
    assert "repeat an input of test: 1 (first: data.csv, line 102)" in trained.finding
    assert "'Paris' in test.csv, line 22" in trained.finding
    assert "'attic' in test.csv, line 23" in trained.finding
    assert rlt.run("report", f"run={trained.folder}").summary == trained.summary


def test_the_checkpoint_alone_predicts_and_names_an_unknown_word(trained):
    model = rlt.load(trained.folder)
    assert model.predict(["To new. To York. Where?", "To York.To new.To hall.  Where ?"]) == ["New York", "hall"]
    with pytest.raises(ValueError, match=r"'Hall', in 'To Hall. Where\?'.*did you mean 'hall'"):
        model.predict(["To Hall. Where?"])


def test_experiments_take_pairs_and_judge_whole_answers(trained, tmp_path):
    rows = [(*story([first, "new"]), *story([first, "York"])) for first in PLACES]
    pairs = write(tmp_path / "pairs.csv", rows, ("recipient", "recipient_answer", "donor", "donor_answer"))
    results = rlt.examine(
        rlt.load(trained.folder), "swap", prompts=str(pairs), logger="none", out=str(tmp_path / "out")
    )
    swapped = select(results.tables["interventions"], arm="all_channels", subset="jointly_correct", outcome="donor")
    assert {(row["count"], row["total"]) for row in swapped} == {(3, 3)}


@pytest.mark.parametrize("command", ["evaluate", "intervene", "probe", "patch", "trace", "examine"])
def test_commands_that_need_a_sampler_refuse(command, trained, tmp_path):
    with pytest.raises(ValueError, match=r"no sampler.*prompts=FILE"):
        if command == "examine":
            rlt.examine(rlt.load(trained.folder), logger="none", out=str(tmp_path))
        else:
            rlt.run(command, f"checkpoint={trained.folder}", "logger=none", f"out={tmp_path}")
    assert not list(tmp_path.iterdir())


def test_padding_changes_no_loss(tmp_path):
    examples = read(write(tmp_path / "data.csv", STORIES[:40:5]))
    task = Examples(sorted({token for one in examples for token in one.tokens}), list(PLACES.values()), "words")
    model = build(rlt.Architecture(width=16), task)
    (batch,) = ExampleData(task, examples, examples, TrainingRecipe(), 0).validation()
    with rlt.plain():
        alone = [model(torch.tensor([[len(task.symbols), *task.parse(text)]]))[0, -1] for text, _ in STORIES[:40:5]]
        expected = F.cross_entropy(
            torch.stack(alone), torch.tensor([task.answers.index(one.answer) for one in examples])
        )
        torch.testing.assert_close(ExampleLearner(TrainSettings(), task, model).loss(batch), expected)


def test_held_out_splits_follow_content_and_keep_groups_whole(tmp_path):
    rows = [(*row, f"story {number // 3}") for number, row in enumerate(STORIES)]

    def groups(rows):
        examples = read(write(tmp_path / "data.csv", rows, ("input", "answer", "group")))
        splits, _ = split_examples({"training": examples}, SHARES)
        return {split: {one.group for one in members} for split, members in splits.items()}

    assert groups(rows) == groups(rows[::-1])
    assert {split: len(names) for split, names in groups(rows).items()} == {"training": 32, "validation": 4, "test": 4}


def test_a_quoted_number_may_end_its_row(tmp_path):
    assert read(write(tmp_path / "data.csv", [("a", "1,250")]))[0].answer == "1,250"


def test_json_lines_and_a_spreadsheets_csv_give_the_same(tmp_path):
    lines = [{"Input": "Café?", "answer": True}, {"input": "1 + 1", "answer": "02"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "a.csv").write_bytes("\ufeffMy data\r\nINPUT;Answer\r\nCafe\u0301?;true \r\n;\r\n1 + 1;02\r\n".encode())
    for name in ("a.jsonl", "a.csv"):
        found = [(one.tokens, one.answer) for one in read(tmp_path / name)]
        assert found == [(("Café", "?"), "true"), (("1", "+", "1"), "02")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,answer\na,b\nc, \n", "line 3: answer is missing"),
        ("input,answer\na,b\nc,d,e\n", "line 3 has more cells"),
        ('input,answer\na,b\n"c,d\ne,f\n', "starts on line 3"),
        ('{"input": "a", "answer": "b"}\n{"input": ["a"], "answer": "b"}', r'line 2: input is \["a"\]'),
        ("input,answer\na b,c\na  b,d\n", "line 3 has the input of data.csv, line 2, but the answer 'd'"),
        ("question,answer\na,b\n", "no header with the columns input, answer"),
        ("input,answer\na,b\nc,d\n", "no example is left for training"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(text, message, tmp_path):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        split_examples({"training": read(tmp_path / "data.csv")}, SHARES)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task=examples"], "needs a file"),
        (["data=a.csv"], "task=register has no use for the option data"),
        (["task=examples", "data=a.csv", "curriculum.longest=9"], "no use for the option curriculum"),
    ],
)
def test_options_must_suit_the_task(overrides, message):
    with pytest.raises(ValueError, match=message):
        rlt.run("train", *overrides)


def test_the_babi_example_gives_each_question_its_story_so_far(tmp_path):
    (tmp_path / "qa.txt").write_text("1 A ran.\n2 Who? \tA\t1\n3 B ran.\n4 Who? \tB\t3\n1 C ran.\n2 Who? \tC\t1\n")
    runpy.run_path(Path(__file__).parents[3] / "examples" / "babi.py")["convert"](
        tmp_path / "qa.txt", tmp_path / "qa.csv"
    )
    assert [(" ".join(one.tokens), one.answer, one.group) for one in read(tmp_path / "qa.csv")] == [
        ("A ran . Who ?", "A", "qa-1"),
        ("A ran . B ran . Who ?", "B", "qa-1"),
        ("C ran . Who ?", "C", "qa-2"),
    ]
