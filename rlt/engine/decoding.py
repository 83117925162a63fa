"""Greedy answers under many arms at once, token by token, and only until each outcome is certain.

An intervention is defined on the two prompts followed by the same generated tokens. Arms that have so far
generated the same tokens therefore share their clean runs.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from toolz import partition_all
from torch import Tensor

from rlt.engine.answers import judge, whose
from rlt.engine.cases import Case
from rlt.engine.looped import Logits, Looped
from rlt.engine.rollouts import Rollout

A = TypeVar("A", bound=Hashable)
Runner = Callable[[A, list[int]], Rollout]  # an arm's run, for some rows of a batch
Branch = tuple[int, tuple[int, ...]]  # a case's number, and the tokens that have been generated for it

LOOKAHEAD = 4  # tokens after an answer, enough to see that it goes on as in `7 + 8`
MAX_BLANK_TOKENS = 3  # before an answer; more count as no answer


class Answer(NamedTuple):
    outcome: str
    text: str


def decode(
    model: Looped,
    cases: Sequence[Case],
    arms: Sequence[A],
    prepare: Callable[[list[Case]], Runner[A]],
) -> dict[A, list[Answer]]:
    """Each arm's answer to each case. `prepare` makes the clean runs of a batch of one shape."""
    answers: dict[tuple[A, int], Answer] = {}
    waiting: dict[Branch, set[A]] = {(number, ()): set(arms) for number in range(len(cases))}
    while waiting:
        following: dict[Branch, set[A]] = defaultdict(set)
        for batch in partition_all(len(cases), waiting):
            run = prepare([cases[number].followed_by(tokens) for number, tokens in batch])
            for arm in arms:
                if not (rows := [row for row, branch in enumerate(batch) if arm in waiting[branch]]):
                    continue
                for row, output in zip(rows, next_outputs(run(arm, rows)), strict=True):
                    number, tokens = batch[row]
                    if isinstance(output, str):
                        answers[arm, number] = Answer(whose(output, cases[number].pair.answers), output)
                    elif answer := _verdict(model, cases[number], (*tokens, output)):
                        answers[arm, number] = answer
                    else:
                        following[number, (*tokens, output)].add(arm)
        waiting = following
    return {arm: [answers[arm, number] for number in range(len(cases))] for arm in arms}


def best_tokens(logits: Logits) -> Tensor:
    best = logits.max(-1)
    require_numbers(best.values)
    return best.indices


def require_numbers(best_logits: Tensor) -> None:
    """`argmax` alone would turn NaN into an answer."""
    if best_logits.isnan().any():
        raise ValueError("the model's logits hold NaN, so it has no answer; its weights may be damaged")


def next_outputs(run: Rollout) -> Sequence[int | str]:
    """Each row's next token, or its whole answer if the model gives that at once."""
    model = run.model
    # `write_answers` makes a pass for each token, and a write to the readout's activations is defined on one pass.
    if model.offers("write_answers") and not run.activation_writes(run.steps):
        return run.finish(model.write_answers)
    tokens = best_tokens(run.logits()).tolist()
    return [model.prompter.decode(cells) for cells in tokens] if model.grid else tokens


def _verdict(model: Looped, case: Case, tokens: tuple[int, ...]) -> Answer | None:
    prompter, answers = model.prompter, case.pair.answers
    text = prompter.decode(tokens)
    longest = max(len(answer.encode()) for answer in answers.values())  # a token is at least a byte
    finished = (
        tokens[-1] in prompter.stop
        or len(tokens) > (2 * longest + LOOKAHEAD if text.strip() else 0) + MAX_BLANK_TOKENS
        or max(len(case.recipient), len(case.donor)) + len(tokens) > (model.max_tokens or float("inf"))
    )
    if prompter.whole_words and text:  # such a model has said its answer, unless one has more words
        finished = finished or not any(answer.startswith(f"{text} ") for answer in answers.values())
    outcome = judge(text, answers, finished)
    return Answer(outcome, text) if outcome else None
