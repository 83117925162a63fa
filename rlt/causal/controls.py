"""Stand-ins for a channel that keep its size and drop its content."""

from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from rlt.seeding import generator


def matched_noise(
    values: Float[Tensor, "batch *sites width"], trials: Iterable[int], seed: int, *address: int | str
) -> Float[Tensor, "batch *sites width"]:
    """Each vector replaced by a random direction of the same norm. Row i depends on `trials[i]` alone."""
    draws = [generator(seed, "noise", *address, trial).standard_normal(values.shape[1:]) for trial in trials]
    noise = torch.from_numpy(np.stack(draws)).to(values)
    return noise * values.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True)
