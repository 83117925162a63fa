"""Clocks for the benchmarks."""

import importlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent


def best_of(function: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of `repeats` calls, in seconds, after one call to warm up."""
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def matmul_rate() -> float:
    """FLOP/s of `torch.matmul` on large float32 matrices."""
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(best_of(lambda other=other: matrix @ other, 5) for other in (matrix, matrix.T))


def onednn_rate() -> float:
    """The same through oneDNN, which on some CPUs is twice as fast as torch's default."""
    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / best_of(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""), 5)


def compare(case: str, size: str, ours: Callable, baseline: str, theirs: Callable, flops: float | None = None) -> dict:
    """A row of the table. The two take turns, so that a slow moment of the machine does not favour either."""
    times = [(best_of(ours, 2), best_of(theirs, 2)) for _ in range(2)]
    seconds, baseline_seconds = map(min, zip(*times, strict=True))
    row = {"case": case, "size": size, "seconds": seconds, "flops": flops}
    return row | {"baseline": baseline, "baseline_seconds": baseline_seconds}


def measure_group(group: str) -> tuple[list[dict], int]:
    """The rows of `benchmarks/<group>.py`, and this process's peak resident bytes."""
    rows = importlib.import_module(f"benchmarks.{group}").measure()
    return rows, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def run_process(argv: Sequence[str], env: Mapping[str, str] | None = None) -> tuple[float, int]:
    """The seconds and peak resident bytes of a whole process, run in an empty folder with W&B offline."""
    quiet = {"PYTHONPATH": str(ROOT), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(argv, cwd=folder, env={**os.environ, **quiet, **(env or {})}, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(argv)} failed:\n{log.read()[-2000:]}")
    return seconds, usage.ru_maxrss * 1024  # Linux counts KiB


def process(case: str, size: str, *arguments: str, env: dict[str, str] | None = None) -> dict:
    seconds, peak = run_process([sys.executable, *arguments], env)
    return {"case": case, "size": size, "seconds": seconds, "peak": peak}


def command(module: str, size: str, *overrides: str, env: dict[str, str] | None = None) -> dict:
    return process(f"`{module}`", size, "-m", module, *overrides, env=env)
