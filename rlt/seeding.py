"""Addressed randomness: a draw depends on its seed and address, never on what was drawn before."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


@contextmanager
def repeatable_sums(device: str) -> Iterator[None]:
    """On a GPU, some gradients, such as an embedding's, are otherwise summed in an order that differs by run.

    Torch warns of any operation that has no repeatable form.
    """
    if torch.device(device).type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    memory: Any = torch.utils.deterministic
    fills, memory.fill_uninitialized_memory = memory.fill_uninitialized_memory, False  # a kernel for each new tensor
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        memory.fill_uninitialized_memory = fills
