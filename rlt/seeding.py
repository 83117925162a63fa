"""Addressed randomness: a draw depends on its seed and address, never on what was drawn before."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, *address: int | str) -> int:
    """A 63-bit seed for one address, such as `("train", step)`."""
    digest = hashlib.sha256(json.dumps([seed, *address], default=int).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def generator(seed: int, *address: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *address))


@contextmanager
def seeded_torch(seed: int, *address: int | str) -> Iterator[None]:
    """Seed torch's CPU generator, which layers use for their first weights, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(seed, *address))
        yield
