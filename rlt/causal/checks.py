"""Checks that a run makes on its own data. A run whose controls fail reports nothing."""

from collections.abc import Hashable, Iterable
from itertools import combinations

import torch
from torch import Tensor

from rlt.runs.files import Row
from rlt.runs.results import group, select

# What the order of sums may change, as a share of the largest value: in float32 or wider, and in 16 bits.
ROUNDING, COARSE_ROUNDING = 2e-5, 2e-2
SMALLEST_SIZE = 10.0  # small logits are differences of larger numbers, and have their rounding


def check(name: str, error: float, tolerance: float) -> Row:
    """A trial that records a check which held."""
    if not error <= tolerance:  # NaN fails too
        raise ValueError(f"the check '{name}' failed: the error is {error:.3g}, and may be {tolerance:.3g}")
    return {"kind": "check", "check": name, "error": float(error), "tolerance": float(tolerance)}


def tolerance_for(expected: Tensor, dtype: torch.dtype) -> float:
    """The one rule for two ways to compute the same logits or vectors, in a model whose weights are of `dtype`."""
    size = max(SMALLEST_SIZE, expected.float().abs().nan_to_num(0, 0).max().item())
    return size * (ROUNDING if torch.finfo(dtype).bits >= 32 else COARSE_ROUNDING)


def check_same(name: str, found: Tensor, expected: Tensor, dtype: torch.dtype) -> Row:
    return check(name, largest_difference(found, expected), tolerance_for(expected, dtype))


def is_same(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    return largest_difference(found, expected) <= tolerance_for(expected, dtype)


def worst_checks(trials: list[Row]) -> list[Row]:
    """The trials, where a check that was made on every batch keeps only its largest error."""
    checks = group(select(trials, kind="check"), ["check"])
    worst = [max(rows, key=lambda row: row["error"]) for _, rows in checks]
    return [row for row in trials if row["kind"] != "check"] + worst


def largest_difference(first: Tensor, second: Tensor) -> float:
    """Infinite if either holds a NaN, so that a later `max` cannot drop it."""
    differences = torch.where(first == second, 0, first.float() - second.float())  # a masked logit is minus infinity
    return differences.abs().nan_to_num(float("inf"), float("inf")).max().item()


def check_disjoint(**splits: Iterable[Hashable]) -> Row:
    sets = [set(items) for items in splits.values()]
    shared = sum(len(first & second) for first, second in combinations(sets, 2))
    return check(f"{', '.join(splits)} share nothing", shared, 0)
