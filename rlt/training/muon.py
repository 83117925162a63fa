"""Muon (Jordan and others, 2024): a hidden matrix moves by its momentum, with every singular value set to about one.

`torch.optim.Muon` takes matrices only, which would need a second optimizer, and computes in bfloat16, which is slow on
most CPUs.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from jaxtyping import Float
from toolz import groupby
from torch import Tensor, nn

MOMENTUM = 0.95
ITERATIONS, POLYNOMIAL = 5, (3.4445, -4.7750, 2.0315)  # they bring a singular value to between 0.7 and 1.2
ADAM_SIZE = 0.2  # the usual root mean square of AdamW's update; matching it lets both share a rate and a decay


def hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """Every matrix but the embeddings and the head, whose rows stand for tokens and not for features."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    named = model.named_parameters()
    return [weight for name, weight in named if weight.ndim == 2 and weight not in embeddings and not _is_head(name)]


def _is_head(name: str) -> bool:
    return any(part.endswith("head") for part in name.split("."))


def orthogonalized(matrices: Float[Tensor, "batch rows columns"]) -> Float[Tensor, "batch rows columns"]:
    """By the Newton-Schulz iteration, which applies an odd polynomial to each singular value."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    linear, cubic, quintic = POLYNOMIAL
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.AdamW):
    """Muon for `matrices`, and AdamW for the other weights."""

    def __init__(self, weights: Iterable[nn.Parameter], matrices: list[nn.Parameter], **options: Any) -> None:
        chosen = set(matrices)
        others = [weight for weight in weights if weight not in chosen]
        super().__init__([{"params": others}, {"params": matrices}], **options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        group = self.param_groups[1]
        with torch.no_grad():
            used = [weight for weight in group["params"] if weight.grad is not None]
            for (rows, columns), alike in groupby(lambda weight: weight.shape, used).items():
                updates = orthogonalized(torch.stack([self._momentum(weight) for weight in alike]))
                rate = group["lr"] * ADAM_SIZE * math.sqrt(max(rows, columns))
                for weight, update in zip(alike, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)
                    weight.grad = None  # so that AdamW leaves it alone
        super().step()
        return loss

    def _momentum(self, weight: Any) -> Tensor:
        """Nesterov's. AdamW expects a `step` in each weight's state when it loads a checkpoint."""
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
