import copy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from coconut_eval.latent.tokens import END, START
from coconut_eval.looped import LoopedCoconut, PaddedCoconut
from coconut_eval.settings import LensSettings
from coconut_eval.study import jacobians, lens_fits
from rlt import matmul
from rlt.mechanism.bench import Bench
from rlt.mechanism.jacobians import summed
from rlt.runs.run import Run

PROMPTS = [[number + 1, 5, 9, number + 20][: 2 + number % 3] for number in range(8)]


def fit(model, folder, fits=(), weights="ours", **options):
    start = lens_fits.merged_halves(model, "task", weights, "recipe", map(str, fits))
    settings = LensSettings(**{"first": 2, "most": 8, "tolerance": 0} | options)
    return lens_fits.grow(PaddedCoconut(model), "task", PROMPTS[: settings.most], start, settings, Run(folder, {}))


@pytest.mark.parametrize("small_matrix", [0, matmul.SMALL_MATRIX])
def test_jacobians_are_total_derivatives_of_the_plain_model(tiny, plain, monkeypatch, small_matrix):
    monkeypatch.setattr(matmul, "SMALL_MATRIX", small_matrix)
    monkeypatch.setattr("rlt.mechanism.jacobians.SLOT_ROWS", 5)
    double = replace(tiny, network=copy.deepcopy(tiny.network).double())
    closing = [tiny.vocabulary[END], tiny.vocabulary["###"]]

    def target(nudges):
        return plain(double, PROMPTS[2], lambda slot, vector: vector + nudges[slot - 1], closing)[1][-1]

    expected = torch.autograd.functional.jacobian(target, torch.zeros(3, 16, dtype=torch.double))
    assert_close(
        jacobians.jacobians(PaddedCoconut(tiny), PROMPTS[2]), expected.transpose(0, 1).float(), atol=1e-4, rtol=1e-3
    )


def test_prompts_that_share_a_pass_give_the_sum_of_their_jacobians(tiny, tmp_path):
    bench = Bench(LoopedCoconut(tiny), "tiny", Run(tmp_path, {}), 8, ["slot.1", "slot.2", "slot.3"])
    prompts = [[*prompt, tiny.vocabulary[START]] for prompt in PROMPTS[:4]]
    expected = sum(jacobians.jacobians(PaddedCoconut(tiny), prompt) for prompt in prompts)
    assert_close(summed(bench, [(prompt, 0) for prompt in prompts], skip=1), expected, atol=1e-4, rtol=1e-3)


def test_the_run_time_checks_pass_and_can_fail(tiny, monkeypatch):
    assert all(row["error"] < 0.01 for row in jacobians.check_jacobians(PaddedCoconut(tiny), PROMPTS[2], 0))
    true = jacobians.jacobians
    monkeypatch.setattr(jacobians, "jacobians", lambda *given: true(*given).mT)
    with pytest.raises(ValueError, match="serial"):
        jacobians.check_jacobians(PaddedCoconut(tiny), PROMPTS[2], 0)


@pytest.mark.parametrize(("tolerance", "sizes"), [(0, [2, 4, 8]), (1e6, [2])])
def test_a_fit_doubles_until_its_halves_agree(tiny, tmp_path, tolerance, sizes):
    mean, record = fit(tiny, tmp_path, tolerance=tolerance)
    each = torch.stack([jacobians.jacobians(PaddedCoconut(tiny), prompt) for prompt in PROMPTS[: sizes[-1]]])
    assert [row["prompts"] for row in record if row["slot"] == 1] == sizes
    assert_close(mean, each.mean(0))
    gap = (each[::2, -1].mean(0) - each[1::2, -1].mean(0)).norm() / mean[-1].norm()
    assert record[-1]["disagreement"] == pytest.approx(gap.item(), rel=1e-4)


def test_an_interrupted_fit_resumes_exactly_and_repeats_nothing(tiny, tmp_path, monkeypatch):
    expected, calls = fit(tiny, tmp_path / "whole"), []

    def counted(model, *prompts):
        calls.append(prompts)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return jacobians.jacobians(model, *prompts)

    monkeypatch.setattr(lens_fits, "jacobians", counted)
    with pytest.raises(KeyboardInterrupt):
        fit(tiny, tmp_path / "cut")
    mean, record = fit(tiny, tmp_path / "cut")
    assert torch.equal(mean, expected[0]) and record == expected[1]
    del calls[5]  # the one that was interrupted
    assert sorted(prompt for prompts in calls for prompt in prompts) == sorted(PROMPTS[:8])


def test_shards_merge_into_the_whole_fit(tiny, tmp_path, monkeypatch):
    shards = [tmp_path / name for name in "abc"]
    for shard, folder in enumerate(shards):
        fit(tiny, folder, shard=shard, shards=3)
    whole, _ = fit(tiny, tmp_path / "whole")
    assert_close(fit(tiny, tmp_path / "one missing", shards[:2])[0], whole)
    monkeypatch.delattr(lens_fits, "jacobians")  # nothing is left to compute
    assert_close(fit(tiny, tmp_path / "merged", shards)[0], whole)

    for options, message in [
        ({"fits": shards, "weights": "theirs"}, "other weights"),
        ({"fits": shards * 2}, "count twice"),
        ({"fits": shards, "most": 4}, "Raise lens.most"),
        ({"fits": [tmp_path]}, "not the folder of a finished lens run"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(tiny, tmp_path / "refused", **options)
