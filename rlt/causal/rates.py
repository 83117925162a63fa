"""Rates and differences, never without their counts and 95% intervals.

Cases that share a group are alike, so they are worth less than as many independent ones. Their interval is the usual
one, at the effective number of cases (Korn and Graubard's method).
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache

import numpy as np
import scipy  # it imports `stats` and `optimize` at their first use, which many commands never make
from numpy.typing import ArrayLike
from scipy import special

from rlt.runs.files import Row
from rlt.runs.results import group, percent

RESAMPLES = 10_000
TAIL = 0.025
Groups = Sequence[Hashable | None]  # for each case; None where it stands alone


def rate(count: int, total: int, worth: float = 1.0) -> Row:
    """`count` of `total`, with its exact (Clopper-Pearson) interval. With no cases, there is no rate.

    `worth` is the share of an independent case that each one counts for.
    """
    count, total = int(count), int(total)
    low, high = _interval(count * worth, total * worth) if total else (None, None)
    return {"count": count, "total": total, "rate": count / total if total else None, "low": low, "high": high}


def rate_among(trials: Sequence[Row], is_hit: Callable[[Row], bool]) -> Row:
    """The rate of hits, with an interval that respects the trials' `group` if they have one."""
    hits = [is_hit(trial) for trial in trials]
    return rate(sum(hits), len(hits), _worth(hits, groups_of(trials)))


def rate_table(trials: Iterable[Row], by: Sequence[str], hit: str = "correct") -> list[Row]:
    """The rate of trials whose `hit` is true, for each combination of the coordinates `by`."""
    return [key | rate_among(rows, lambda row: row[hit]) for key, rows in group(trials, by)]


def groups_of(trials: Iterable[Row]) -> Groups:
    return [trial.get("group") for trial in trials]


def in_words(row: Row) -> str:
    """A rate for a sentence."""
    if not row["total"]:
        return "no cases"
    interval = f"95% interval {percent(row['low'])} to {percent(row['high'])}"
    return f"{row['count']}/{row['total']} ({percent(row['rate'])}, {interval})"


def too_few(row: Row) -> bool:
    """Whether even a full count of so many cases would not show a majority."""
    return not row["total"] or rate(row["total"], row["total"])["low"] <= 0.5


def bootstrap(values: ArrayLike, statistic: Callable = np.mean) -> tuple[float, float]:
    """The percentile interval of `statistic(values, axis)`. It is seeded, so a report can be rebuilt."""
    values = np.asarray(values, dtype=float)
    if np.ptp(values) == 0:  # every resample is the sample
        return (float(statistic(values, axis=0)),) * 2
    return _resampled((values,), statistic)


def mean_interval(values: Sequence[float], groups: Groups) -> tuple[float | None, float | None]:
    """A bootstrap of the mean that draws whole groups. One group gives no interval."""
    labels = _labels(groups)
    sums, sizes = np.bincount(labels, values), np.bincount(labels)
    if len(sizes) < 2:
        return None, None
    if np.ptp(sums / sizes) == 0:
        return (float(np.mean(values)),) * 2
    return _resampled((sums, sizes), lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis))


def paired_difference(first: ArrayLike, second: ArrayLike, groups: Groups = ()) -> Row:
    """How much more often `first` is true than `second` on the same pairs, with Tango's score interval.

    Unlike a bootstrap, it has a width even where every pair agrees.
    """
    differences = np.asarray(first, dtype=float) - np.asarray(second, dtype=float)
    if not len(differences):
        return {"pairs": 0, "difference": None, "low": None, "high": None}
    gained, lost = float(np.mean(differences > 0)), float(np.mean(differences < 0))
    cases = len(differences) * _worth(differences.tolist(), groups)
    low, high = _tango_lower(gained, lost, cases), -_tango_lower(lost, gained, cases)
    return {"pairs": len(differences), "difference": float(differences.mean()), "low": low, "high": high}


def _tango_lower(gained: float, lost: float, cases: float) -> float:
    """The least difference that the score test does not reject. `gained` and `lost` are shares of the pairs."""

    def excess(difference: float) -> float:
        linear = difference * (2 - gained + lost) - gained - lost
        likeliest_lost = (math.sqrt(max(0, linear**2 + 8 * lost * difference * (1 - difference))) - linear) / 4
        variance = max(0, 2 * likeliest_lost + difference * (1 - difference)) / cases
        return gained - lost - difference + special.ndtri(TAIL) * math.sqrt(variance)

    return -1.0 if lost == 1 else float(scipy.optimize.brentq(excess, -1, gained - lost - 1e-12))


def _worth(values: Sequence[float], groups: Groups) -> float:
    """The variance that the mean would have over independent cases, as a share of that which its groups give it."""
    if not any(label is not None for label in groups):
        return 1.0
    labels = _labels(groups)
    count, sizes = labels.max() + 1, np.bincount(labels)
    if count == len(labels):
        return 1.0
    residuals = np.asarray(values, dtype=float) - np.mean(values)
    if count == 1 or not residuals.any():  # nothing shows how alike a group is, so it is taken to be one case
        return float(sizes.sum() / np.square(sizes).sum())
    grouped = np.square(np.bincount(labels, residuals)).sum() * count / (count - 1)
    independent = np.square(residuals).sum()
    few_groups = (special.stdtrit(len(labels) - 1, TAIL) / special.stdtrit(count - 1, TAIL)) ** 2
    return float(independent / max(independent, grouped) * few_groups)


def _labels(groups: Groups) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    names = (("alone", index) if label is None else label for index, label in enumerate(groups))
    return np.array([numbers.setdefault(name, len(numbers)) for name in names])


def _resampled(samples: tuple[np.ndarray, ...], statistic: Callable) -> tuple[float, float]:
    options = {"n_resamples": RESAMPLES, "batch": max(1, 2**22 // len(samples[0])), "method": "percentile", "rng": 0}
    found = scipy.stats.bootstrap(samples, statistic, paired=len(samples) > 1, **options).confidence_interval
    return float(found.low), float(found.high)


@cache
def _interval(count: float, total: float) -> tuple[float, float]:
    low = special.betaincinv(count, total - count + 1, TAIL) if count else 0
    high = special.betaincinv(count + 1, total - count, 1 - TAIL) if count < total else 1
    return float(low), float(high)
