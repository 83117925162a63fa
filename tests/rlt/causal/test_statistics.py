from math import comb

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlt.causal.checks import check, check_disjoint, largest_difference
from rlt.causal.controls import matched_noise
from rlt.causal.outcomes import difference_table, intervention_table, outcome
from rlt.causal.rates import paired_difference, rate
from rlt.runs.results import percent, select


@given(st.integers(1, 80), st.floats(0, 1))
def test_intervals_leave_exactly_the_binomial_tails(total, share):
    count = round(share * total)
    row = rate(count, total)

    def probability(counts, p):
        return sum(comb(total, k) * p**k * (1 - p) ** (total - k) for k in counts)

    assert row["low"] == 0 if count == 0 else probability(range(count, total + 1), row["low"]) == pytest.approx(0.025)
    assert row["high"] == 1 if count == total else probability(range(count + 1), row["high"]) == pytest.approx(0.025)


def test_the_paired_bootstrap_gives_the_studys_interval():
    """It published 3.24 points, from 1.08 to 5.95, for 6 against 0 of 185 pairs."""
    found = paired_difference(np.arange(185) < 6, np.zeros(185))
    assert [round(100 * found[key], 2) for key in ("difference", "low", "high")] == [3.24, 1.08, 5.95]


def test_differences_match_pairs_and_not_positions():
    def trials(arm, pairs):
        return [
            {"arm": arm, "pair": p, "outcome": "donor" if p % 2 else "other", "jointly_correct": True} for p in pairs
        ]

    row, _ = difference_table(trials("a", range(20)) + trials("b", reversed(range(20))), [], [("a", "b")])
    assert (row["pairs"], row["difference"], row["low"], row["high"]) == (20, 0, 0, 0)


def test_tables_count_both_subsets_and_leave_an_empty_one_null():
    trials = [
        {"arm": arm, "outcome": outcome(answer, 1, 2, 3), "jointly_correct": arm == "a" and answer < 3}
        for arm in "ab"
        for answer in (1, 2, 2, 3, 4)
    ]
    table = intervention_table(trials, ["arm"])
    assert [row["count"] for row in select(table, arm="a", subset="all")] == [1, 2, 1, 1]
    assert [row["rate"] for row in select(table, arm="a", subset="jointly_correct")] == [1 / 3, 2 / 3, 0, 0]
    empty = select(table, arm="b", subset="jointly_correct")
    assert [(row["rate"], row["low"], "No pair" in row["note"]) for row in empty] == [(None, None, True)] * 4


def test_only_exact_rates_read_as_all_or_none():
    assert [percent(x) for x in (0, 1, 0.5, 0.99996, 0.00004)] == ["0%", "100%", "50.0%", "99.996%", "0.004%"]


def test_checks_fail_on_errors_nan_and_overlap():
    assert check("close", 1e-5, 1e-4)["error"] == 1e-5
    for error in (1e-3, float("nan"), largest_difference(torch.tensor([0, torch.nan]), torch.zeros(2))):
        with pytest.raises(ValueError, match="'close' failed"):
            check("close", error, 1e-4)
    with pytest.raises(ValueError, match="share nothing"):
        check_disjoint(calibration=[1, 2], validation=[3], test=[2])


def test_noise_keeps_norms_and_depends_only_on_its_trial():
    values = torch.randn(6, 3, 32)
    noise = matched_noise(values, range(6), 0)
    torch.testing.assert_close(noise.norm(dim=-1), values.norm(dim=-1))
    assert torch.cosine_similarity(noise, values, dim=-1).abs().max() < 0.7
    assert torch.equal(matched_noise(values[4:], [4, 5], 0), noise[4:])
