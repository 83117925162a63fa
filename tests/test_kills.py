"""Each long command, killed at 20 random moments, ends with the results of an uninterrupted run."""

import random
import shutil
import time

import pytest

KILLS = 20
TINY = "model.width=16 model.heads=2 model.mlp_width=32 training.batch_size=16 training.validation_programs=32"
COMMANDS = {
    "rlt.train": [
        *TINY.split(),
        *("training.max_steps=80", "training.validate_every=10", "training.keep_every=30"),
        *("curriculum.promote_at=0.3", "lengths=[4,8]", "programs=64"),
    ],
    "rlt.intervene": ["lengths=[6,8]", "pairs=64", "sweep_pairs=32"],
    "rlt.probe": ["length=6", "fit_programs=128", "programs=64", "lens_programs=8", "ranks=[2]", "subspace_steps=20"],
    "rlt.study": [
        *("study=generalization", "study.only=[parity_rlt]", "study.seeds=2", "jobs=1"),
        f"study.extra.rlt_train='{TINY} training.max_steps=40 training.validate_every=10 lengths=[4] programs=64'",
    ],
    "coconut_eval.train": [
        "model.width=16",
        "model.layers=1",
        "stage_steps=[9,6,6,6]",
        "batch_size=8",
        "validate_every=4",
    ],
    "coconut_eval": ["experiment=lens", "pairs=16", "lens.first=4", "lens.most=16"],
    "huginn_eval.train": [
        "width=8",
        "heads=2",
        "mlp_width=8",
        "core=1",
        "recurrences=2",
        "steps=40",
        "batch_size=8",
        "validate_every=10",
    ],
    "huginn_eval": ["experiment=state", "pairs=32", "batch_size=8", "recurrences=4"],
}


def results(folder):
    """Every trial, and the weights. The closing record differs, since it names the folder."""
    trials = (folder / "trials.jsonl").read_text().splitlines()[:-1]
    return trials, [path.read_bytes() for path in sorted(folder.rglob("*.safetensors"))]


@pytest.mark.slow
@pytest.mark.parametrize("module", COMMANDS)
def test_every_rerun_ends_the_same(module, forked, tmp_path):
    rng = random.Random(module)

    def finishes(folder, seconds=None):  # a forked run starts at once, so the kills land in its work
        process = forked(module, *COMMANDS[module], "logger=none", f"out={folder}")
        start = time.monotonic()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9), process.log.read_text()
        return time.monotonic() - start if process.exitcode == 0 else None

    duration, kills = finishes(tmp_path / "whole"), 0
    while kills < KILLS:
        is_fresh = not (tmp_path / "cut").exists()
        if seconds := finishes(tmp_path / "cut", rng.uniform(0, duration)):
            assert results(tmp_path / "cut") == results(tmp_path / "whole")
            shutil.rmtree(tmp_path / "cut")
            if is_fresh:  # the first run may have compiled the kernels, and kills drawn by its time would come too late
                duration = seconds
        kills += seconds is None
    assert finishes(tmp_path / "cut")
    assert results(tmp_path / "cut") == results(tmp_path / "whole")
