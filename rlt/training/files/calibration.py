"""Temperature scaling. A model that has read a short text many times is surer of itself than new text warrants."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from rlt.training.steps import Batch

TEMPERATURES = tuple(twentieths / 20 for twentieths in range(16, 31))  # 0.8 to 1.5


@torch.no_grad()
def calibrate(model: Any, validation: Iterable[Batch]) -> float:
    """Divide the head by the temperature that gives these batches their least loss, and give that temperature."""
    nats = dict.fromkeys(TEMPERATURES, 0.0)
    for tokens, targets in validation:
        logits = model(tokens).flatten(0, 1)
        for temperature in TEMPERATURES:
            nats[temperature] += F.cross_entropy(logits / temperature, targets.flatten(), reduction="sum").item()
    best = min(nats, key=lambda temperature: nats[temperature])
    model.head /= best
    return best
