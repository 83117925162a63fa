"""Whole processes, start-up, W&B and report included."""

import tempfile

from benchmarks.peer import NAME
from benchmarks.timing import command, process

TEN_SEEDS = ("-m", "seed=range(10)", "hydra/launcher=joblib")


def beside(row: dict, name: str, baseline: dict, times: int = 1) -> dict:
    return row | {"baseline": name, "baseline_seconds": times * baseline["seconds"]}


def measure() -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        cache = {"NUMBA_CACHE_DIR": folder}
        first = command("rlt.train", "first run, empty cache", env=cache)
        later = command("rlt.train", "defaults", env=cache)
        peer = command("benchmarks.peer", "")
        ten = command("rlt.train", "ten seeds", *TEN_SEEDS, env=cache)
    torch = process("", "", "-c", "import torch")
    return [
        beside(first, f"the same, with {NAME}", peer),
        beside(later, f"the same, with {NAME}", peer),
        beside(ten, "ten processes in turn", later, 10),
        beside(command("rlt.train", "`--help`", "--help"), "`import torch`", torch),
        command("rlt.evaluate", "1,024 programs"),
        command("rlt.evaluate", "10,240 programs", "programs=10240"),
        command("rlt.intervene", "512 pairs"),
        command("rlt.intervene", "5,120 pairs", "pairs=5120"),
        command("rlt.probe", "102 programs", "fit_programs=102", "programs=51", "lens_programs=13"),
        command("rlt.probe", "1,024 programs"),
        command("rlt.trace", "16 tokens"),
        command("coconut_eval", "19 pairs", "pairs=19", "lens.first=4", "lens.most=13", "edit.validation_pairs=6"),
        command("coconut_eval", "192 pairs"),
    ]
