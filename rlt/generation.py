"""Text from a language model, one token at a time."""

import torch
from torch import Tensor

from rlt.models.recurrent import Recurrent
from rlt.runs.weights import evaluation_mode
from rlt.seeding import derive
from rlt.tasks import Text


@torch.no_grad()
def generate(model: Recurrent, task: Text, prompt: str, tokens: int, temperature: float, seed: int) -> str:
    """The model never reads more than it was trained to. When its context is full, it rereads the newer half."""
    if not (tokens >= 0 and temperature >= 0):
        raise ValueError(f"tokens and temperature must be at least 0, not {tokens} and {temperature}")
    given, start = task.parse(prompt), len(task.symbols)
    ids, state, room, device = list(given), None, 0, model.device_of_weights()
    with evaluation_mode(model):
        for number in range(tokens):
            if not room:
                kept = (task.context - 1) // (2 if number else 1)
                state, unread, room = model.initial_state(1), [start, *ids[max(0, len(ids) - kept) :]], task.context
            logits, state = model.step(state, torch.tensor([unread], device=device))
            room -= len(unread)
            unread = [_draw(logits[0, -1].cpu(), temperature, derive(seed, "generate", number))]
            ids += unread
    # Decoded together, since a token's text may depend on the one before it. The prompt stays as it was typed.
    return prompt + task.text(ids).removeprefix(task.text(given))


def _draw(logits: Tensor, temperature: float, seed: int) -> int:
    if logits.isnan().any():
        raise ValueError("the model's logits hold NaN, so it has no next token")
    if not temperature:
        return int(logits.argmax())
    chances = (logits.double() / temperature).softmax(0)
    return int(torch.multinomial(chances, 1, generator=torch.Generator().manual_seed(seed)))
