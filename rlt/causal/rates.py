"""Rates and differences, never without their counts and 95% intervals."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from rlt.runs.files import Row
from rlt.runs.results import group, percent

RESAMPLES = 10_000


def rate(count: int, total: int) -> Row:
    """`count` of `total`, with its exact (Clopper-Pearson) interval. With no cases, there is no rate."""
    low, high = _interval(int(count), int(total)) if total else (None, None)
    share = int(count) / int(total) if total else None
    return {"count": int(count), "total": int(total), "rate": share, "low": low, "high": high}


def rate_table(trials: Iterable[Row], by: Sequence[str], hit: str = "correct") -> list[Row]:
    """The rate of trials whose `hit` is true, for each combination of the coordinates `by`."""
    return [key | rate(sum(row[hit] for row in rows), len(rows)) for key, rows in group(trials, by)]


def in_words(row: Row) -> str:
    """A rate for a sentence."""
    if not row["total"]:
        return "no cases"
    interval = f"95% interval {percent(row['low'])} to {percent(row['high'])}"
    return f"{row['count']}/{row['total']} ({percent(row['rate'])}, {interval})"


def bootstrap(values: ArrayLike, statistic: Callable = np.mean) -> tuple[float, float]:
    """The percentile interval of `statistic(values, axis)`. It is seeded, so a report can be rebuilt."""
    values = np.asarray(values, dtype=float)
    if np.ptp(values) == 0:  # every resample is the sample
        return (float(statistic(values, axis=0)),) * 2
    batch = max(1, 2**22 // len(values))
    found = stats.bootstrap((values,), statistic, n_resamples=RESAMPLES, batch=batch, method="percentile", rng=0)
    return float(found.confidence_interval.low), float(found.confidence_interval.high)


def paired_difference(first: ArrayLike, second: ArrayLike) -> Row:
    """The mean of `first - second` over the same pairs, with its paired bootstrap interval."""
    differences = np.asarray(first, dtype=float) - np.asarray(second, dtype=float)
    if not len(differences):
        return {"pairs": 0, "difference": None, "low": None, "high": None}
    low, high = bootstrap(differences)
    return {"pairs": len(differences), "difference": float(differences.mean()), "low": low, "high": high}


@cache
def _interval(count: int, total: int) -> tuple[float, float]:
    found = stats.binomtest(count, total).proportion_ci(method="exact")
    return float(found.low), float(found.high)
