"""Each long command, killed at 20 random moments, ends with the results of an uninterrupted run."""

import multiprocessing
import random
import shutil
import time

import pytest

KILLS = 20
TINY = "model.width=16 model.heads=2 model.mlp_width=32 training.batch_size=16 training.validation_programs=32"
COMMANDS = {
    "rlt.train": [*TINY.split(), "training.max_steps=200", "curriculum.promote_at=0.3", "lengths=[4,8]", "programs=64"],
    "rlt.intervene": ["lengths=[6,8]", "pairs=64", "sweep_pairs=32"],
    "rlt.probe": ["length=6", "fit_programs=128", "programs=64", "lens_programs=8", "ranks=[2]", "subspace_steps=20"],
    "rlt.study": [
        *("study=generalization", "study.only=[parity_rlt]", "study.seeds=2", "jobs=1"),
        f"study.extra.rlt_train='{TINY} training.max_steps=100 lengths=[4] programs=64'",
    ],
    "coconut_eval.train": ["stage_steps=[12,8,8,8]", "batch_size=8", "validate_every=4"],
    "coconut_eval": ["experiment=lens", "pairs=16", "lens.first=4", "lens.most=16"],
    "huginn_eval.train": ["steps=40", "batch_size=8", "validate_every=10"],
    "huginn_eval": ["experiment=state", "pairs=32", "batch_size=8", "recurrences=4"],
}
# Forked from a server that has made these imports, a run starts at once, so the kills land in its work.
PRELOAD = [
    "rlt.training.loop",
    "rlt.mechanism.programs.probing",
    "coconut_eval.training.run",
    "huginn_eval.training.run",
    "numba",
]


def results(folder):
    """Every trial, and the weights. The closing record differs, since it names the folder."""
    trials = (folder / "trials.jsonl").read_text().splitlines()[:-1]
    return trials, [path.read_bytes() for path in sorted(folder.rglob("*.safetensors"))]


@pytest.mark.slow
@pytest.mark.parametrize("module", COMMANDS)
def test_every_rerun_ends_the_same(module, tmp_path):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(module)
    context.set_forkserver_preload(PRELOAD)

    def finishes(folder, seconds=None):
        line = [module, *COMMANDS[module], "logger=none", f"out={folder}"]
        script = (
            f"import runpy, sys; sys.argv = {line}; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
        )
        process = context.Process(target=exec, args=(script, {}))
        process.start()
        start = time.monotonic()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return time.monotonic() - start if process.exitcode == 0 else None

    duration, kills = finishes(tmp_path / "whole"), 0
    while kills < KILLS:
        if seconds := finishes(tmp_path / "cut", rng.uniform(0, duration)):
            assert results(tmp_path / "cut") == results(tmp_path / "whole")
            shutil.rmtree(tmp_path / "cut")
        kills += seconds is None
    assert finishes(tmp_path / "cut")
    assert results(tmp_path / "cut") == results(tmp_path / "whole")
