"""A model's answers in the addition task, which it writes digit by digit."""

import numpy as np
import torch

from rlt.engine.decoding import best_tokens
from rlt.models.recurrent import Recurrent, rows_at_once
from rlt.runs.weights import evaluation_mode
from rlt.tasks import Addition, Programs


@torch.no_grad()
def greedy_sums(model: Recurrent, task: Addition, questions: Programs) -> list[str]:
    """The rest of each sum, where the model reads its own digits and takes the likeliest one each time."""
    sums = []
    for tokens in _batches(model, task, questions):
        limits = [task.answers_left(question) for question in tokens[:, 1:].tolist()]
        state, written = model.initial_state(len(tokens)), []
        with evaluation_mode(model):
            for _ in range(max(limits)):
                logits, state = model.step(state, tokens)
                written.append(best_tokens(logits[:, -1]))
                tokens = written[-1][:, None]  # a digit has one number, as an answer and as a symbol
        rows = torch.stack(written, dim=1).tolist()
        sums += [task.sum_text(row[:limit]) for row, limit in zip(rows, limits, strict=True)]
    return sums


@torch.no_grad()
def forced_answers(model: Recurrent, task: Addition, programs: Programs) -> Programs:
    """The answer after each token, where the model reads the true digits of the sum (teacher forcing)."""
    with evaluation_mode(model):
        parts = [best_tokens(model(tokens)[:, 1:]) for tokens in _batches(model, task, programs)]
    return np.concatenate([part.cpu().numpy() for part in parts])


def _batches(model: Recurrent, task: Addition, programs: Programs) -> tuple[torch.Tensor, ...]:
    tokens = torch.from_numpy(task.tokens(programs)).to(model.device_of_weights())
    return tokens.split(rows_at_once(tokens.shape[1]))
