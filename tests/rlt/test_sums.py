"""Sums as a model writes them, and the measures of the tasks whose plain accuracy would mislead."""

from typing import NamedTuple

import pytest
import torch

import rlt
from rlt.mechanism.accuracy import evaluate
from rlt.mechanism.intervention import intervene
from rlt.mechanism.programs.probing import probe
from rlt.mechanism.programs.tracing import trace
from rlt.models.recurrent import Recurrent
from rlt.options import EvaluateSettings, InterveneSettings, ProbeSettings, TraceSettings
from rlt.tasks import make_task

ADDITION = make_task("addition")


class Read(NamedTuple):
    tokens: torch.Tensor


class Scripted(Recurrent):
    """Gives `answer(text)` after each token, where the text is all that it has read."""

    def __init__(self, task, answer):
        super().__init__()
        self.task, self.answer = task, answer

    def initial_state(self, batch):
        return Read(torch.zeros(batch, 0, dtype=torch.long))

    def step(self, state, tokens):
        read = torch.cat([state.tokens, tokens], dim=1)
        ends = range(state.tokens.shape[1] + 1, read.shape[1] + 1)
        texts = [[self.task.text(row[1:end]).replace(" ", "") for end in ends] for row in read.tolist()]
        answers = torch.tensor([[self.task.answers.index(self.answer(text)) for text in row] for row in texts])
        return torch.nn.functional.one_hot(answers, len(self.task.answers)).float(), Read(read)


def adds(text):
    question, equals, written = text.partition("=")
    if not equals:
        return "end"
    first, second = question.split("+")
    digits = str(int(first[::-1]) + int(second[::-1])).zfill(len(first))[::-1]
    return digits[len(written)] if len(written) < len(digits) else "end"


def stops_after_one_digit(text):
    return "end" if len(text.partition("=")[2]) == 1 else adds(text)


def measured(task, answer, length, folder):
    settings = EvaluateSettings(lengths=(length,), programs=32, logger="none", out=str(folder))
    return evaluate(settings, rlt.Checkpoint(Scripted(task, answer), task))


def test_predict_writes_whole_sums():
    questions = ["5 2 + 7 9", "12+34", "9 9 9 + 1", "5 2 + 7 9 = 2", "1 + 2 = 3", "1 2 3 + 1 2 3", "7 + 8"]
    sums = rlt.Checkpoint(Scripted(ADDITION, adds), ADDITION).predict(questions)
    assert sums == ["2 2 1", "4 6", "0 0 0 1", "2 1", "", "2 4 6", "5 1"]


def test_digits_are_judged_one_by_one_and_sums_as_they_are_written(tmp_path):
    results = measured(ADDITION, stops_after_one_digit, 3, tmp_path)
    texts = [ADDITION.text(program).replace(" ", "") for program in ADDITION.draw(32, 3, 0, "test")]
    digits = 3 * 32 + sum(adds(text) == "1" for text in texts)
    (whole,), (single,) = results.tables["accuracy"], results.tables["digits"]
    assert (whole["count"], whole["total"]) == (0, 32)
    assert (single["count"], single["total"]) == (digits - 32, digits)


def test_the_majority_rate_is_what_the_best_constant_answer_scores(tmp_path):
    (row,) = measured(make_task("brackets"), lambda text: "0", 24, tmp_path).tables["accuracy"]
    assert row["majority_rate"] == row["rate"] > 0.2


@pytest.mark.parametrize(
    ("experiment", "settings"), [(intervene, InterveneSettings), (probe, ProbeSettings), (trace, TraceSettings)]
)
def test_experiments_on_one_final_answer_refuse_sums(experiment, settings, tmp_path):
    with pytest.raises(ValueError, match=r"addition writes several.*rlt\.patch"):
        experiment(settings(logger="none", out=str(tmp_path)), rlt.Checkpoint(Scripted(ADDITION, adds), ADDITION))
