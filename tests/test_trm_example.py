"""The TRM example, against the original code's outputs."""

import random
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import rlt

EXAMPLE = Path(__file__).parent.parent / "examples" / "trm_sudoku.py"
example = runpy.run_path(str(EXAMPLE))
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.mark.parametrize("kind", ["attention", "mlp_t"])
def test_states_logits_and_a_swap_match_the_original_code(shared, kind):
    folder = shared / "reference" / "trm" / kind
    expected, runs = load_file(folder / "expected.safetensors"), []
    for row, identifier in enumerate(expected["puzzle_identifiers"].tolist()):
        runs.append(rlt.Rollout(example["TRM"](folder / "tiny" / "step_100", identifier), expected["inputs"][[row]]))
    for row, run in enumerate(runs):
        swapped = rlt.run_arm(run, [rlt.Write(rlt.Site("high", 1))], donor=runs[1 - row])
        for steps in (1, 2, 3):
            assert_close(run.state(steps).high[0], expected["high"][steps - 1, row], **CLOSE)
            assert_close(run.state(steps).low[0], expected["low"][steps - 1, row], **CLOSE)
            assert_close(run.stopped(steps).logits()[0], expected["logits"][steps - 1, row], **CLOSE)
        assert_close(swapped.logits()[0], expected["logits_high_swapped_after_1"][-1, row], **CLOSE)
    together = rlt.Rollout(runs[0].model, expected["inputs"]).logits()
    assert_close(together[0], expected["logits"][-1, 0], **CLOSE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("L_layers: 2", "L_layers: 1", "an extra weight"),
        ("L_layers: 2", "L_layers: 3", "lacks"),
        ("trm@", "hrm@", "not a TRM"),
    ],
)
def test_a_look_alike_is_refused(shared, tmp_path, old, new, message):
    tiny = shared / "reference" / "trm" / "attention" / "tiny"
    (tmp_path / "step_100").write_bytes((tiny / "step_100").read_bytes())
    (tmp_path / "all_config.yaml").write_text((tiny / "all_config.yaml").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        example["TRM"](tmp_path / "step_100")


@pytest.mark.parametrize("seed", range(5))
def test_the_pairs_are_sudokus_that_first_differ_in_a_blank(seed):
    recipient, ours, donor, theirs = example["draw_pair"](random.Random(seed))
    for puzzle, solution in ((recipient, ours), (donor, theirs)):
        grid = torch.tensor(list(map(int, solution))).view(9, 9)
        boxes = grid.view(3, 3, 3, 3).transpose(1, 2).reshape(9, 9)
        assert (torch.cat([grid, grid.T, boxes]).sort().values == torch.arange(1, 10)).all()
        assert puzzle.count(".") > 30 and all(
            clue in (".", digit) for clue, digit in zip(puzzle, solution, strict=True)
        )
    assert recipient[next(cell for cell in range(81) if ours[cell] != theirs[cell])] == "."


@pytest.mark.slow
def test_it_conforms_and_gets_every_experiment(shared, tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    splits = ("calibration", "calibration", "validation", "test")
    rows = [",".join([*example["draw_pair"](random.Random(number)), split]) for number, split in enumerate(splits)]
    (tmp_path / "pairs.csv").write_text("\n".join(["recipient,recipient_answer,donor,donor_answer,split", *rows]))
    model = example["TRM"](shared / "reference" / "trm" / "mlp_t" / "tiny" / "step_100")
    small = {"lens": {"prompts": 2, "sites": 1}, "subspace": {"ranks": [1], "descent": 1}, "attenuation": [0.5]}
    results = rlt.examine(model, prompts=str(tmp_path / "pairs.csv"), logger="none", out=str(tmp_path / "run"), **small)
    assert set(results.tables) >= {"interventions", "depth", "patch", "probes", "lens", "edits", "subspaces"}
    assert not results.summary["passed_gate"]  # its weights are random
