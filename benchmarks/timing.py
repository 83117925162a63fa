"""Clocks for the benchmarks."""

import os
import subprocess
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
    return 2 * 2048**3 / best_of(lambda: matrix @ matrix.T.contiguous(), 5)


def run_process(argv: Sequence[str], env: Mapping[str, str] | None = None) -> tuple[float, int]:
    """The seconds and peak resident bytes of a whole process, run in an empty folder with W&B offline."""
    quiet = {"PYTHONPATH": str(ROOT), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            argv, cwd=folder, env={**os.environ, **quiet, **(env or {})}, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(argv)} failed:\n{log.read()[-2000:]}")
    return seconds, usage.ru_maxrss * 1024  # Linux counts KiB
