"""Distributed alignment search: learn the directions whose interchange gives the donor's answer.

The model is frozen. Only an orthonormal basis is trained, by gradient descent through the rest of the run.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, cycle, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from rlt.seeding import generator

LEARNING_RATE = 0.01
REVIEWS = 4


class Interchange(NamedTuple):
    """A batch of pairs at one site."""

    differences: Float[Tensor, "batch width"]  # the donor's value less the recipient's
    logits: Callable[[Tensor | None], Float[Tensor, "batch classes"]]  # if a basis's span, or all, is the donor's
    wanted: Int[Tensor, " batch"]


def learn_subspace(minibatches: Sequence[Sequence[Interchange]], rank: int, steps: int) -> Float[Tensor, "width rank"]:
    """The basis that does best on these pairs, among the start and a few points along the descent.

    It starts from the directions in which donors differ most, since a random start may see no slope. Gradients
    through a long recurrence are heavy-tailed, and can lead away from a good basis, so the last need not be best.
    Each step takes one minibatch, whose batches only bound the memory.
    """
    batches = list(chain(*minibatches))
    differences = torch.cat([batch.differences for batch in batches])
    directions = torch.linalg.eigh(differences.T @ differences).eigenvectors[:, -rank:].clone().requires_grad_()
    optimizer, candidates = torch.optim.Adam([directions], LEARNING_RATE), []
    with torch.enable_grad():
        for step, minibatch in enumerate(islice(cycle(minibatches), steps)):
            basis = torch.linalg.qr(directions).Q
            if step % math.ceil(steps / REVIEWS) == 0:
                candidates.append(basis.detach())
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
            slope, pairs = torch.zeros_like(basis), sum(len(batch.wanted) for batch in minibatch)
            for batch in minibatch:
                loss = F.cross_entropy(batch.logits(basis), batch.wanted) * (len(batch.wanted) / pairs)
                slope += torch.autograd.grad(loss + 0 * basis.sum(), basis)[0]  # the site may go unread
            (directions.grad,) = torch.autograd.grad(basis, directions, slope)
            optimizer.step()

    return _best([torch.linalg.qr(directions.detach()).Q, *candidates], batches)


@torch.no_grad()
def _best(bases: Sequence[Tensor], batches: Sequence[Interchange]) -> Tensor:
    """The first of those with the fewest misses. A basis is given up as soon as it cannot be that."""
    best, fewest = bases[0], math.inf
    for basis in bases:
        misses = 0
        for batch in batches:
            if misses >= fewest:
                break
            misses += int((batch.logits(basis).argmax(1) != batch.wanted).sum())
        if misses < fewest:
            best, fewest = basis, misses
    return best


def random_subspaces(width: int, rank: int, trials: Iterable[int], seed: int) -> Float[Tensor, "batch width rank"]:
    """One for each trial, so that the trials stay independent and their interval is exact."""
    draws = [generator(seed, "subspace", rank, trial).standard_normal((width, rank)) for trial in trials]
    return torch.linalg.qr(torch.from_numpy(np.stack(draws))).Q.float()
