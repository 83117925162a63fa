"""Distributed alignment search: learn the directions whose interchange gives the donor's answer.

The model is frozen. Only an orthonormal basis is trained, by gradient descent through the rest of the run.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from rlt.seeding import generator

LEARNING_RATE = 0.03


class Interchange(NamedTuple):
    """A batch of pairs at one site."""

    recipient: Float[Tensor, "batch width"]
    donor: Float[Tensor, "batch width"]
    onward: Callable[[Tensor], Float[Tensor, "batch classes"]]  # the rest of the recipient's run
    wanted: Int[Tensor, " batch"]  # the donor's answer

    def logits(self, basis: Float[Tensor, "*batch width rank"]) -> Float[Tensor, "batch classes"]:
        """The answer when the recipient takes the donor's value within the subspace, and keeps the rest."""
        return self.onward(self.recipient + ((self.donor - self.recipient)[:, None] @ basis @ basis.mT)[:, 0])


def learn_subspace(batches: Sequence[Interchange], rank: int, steps: int) -> Float[Tensor, "width rank"]:
    """The search starts from the directions in which donors differ most, since a random start may see no slope."""
    differences = torch.cat([batch.donor - batch.recipient for batch in batches])
    directions = torch.linalg.eigh(differences.T @ differences).eigenvectors[:, -rank:].clone().requires_grad_()
    optimizer = torch.optim.Adam([directions], LEARNING_RATE)
    with torch.enable_grad():
        for step, batch in enumerate(islice(cycle(batches), steps)):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
            loss = F.cross_entropy(batch.logits(torch.linalg.qr(directions).Q), batch.wanted)
            (directions.grad,) = torch.autograd.grad(loss, directions)
            optimizer.step()
    return torch.linalg.qr(directions.detach()).Q


def random_subspaces(width: int, rank: int, trials: Iterable[int], seed: int) -> Float[Tensor, "batch width rank"]:
    """One for each trial, so that the trials stay independent and their interval is exact."""
    draws = [generator(seed, "subspace", rank, trial).standard_normal((width, rank)) for trial in trials]
    return torch.linalg.qr(torch.from_numpy(np.stack(draws))).Q.float()
