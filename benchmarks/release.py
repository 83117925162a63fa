"""`python -m benchmarks.release COMMIT [PART ...]`: this version beside an earlier commit.

The parts are `steps` and `commands`, and on request `smollm2`, which takes as long as the earlier commit needs for it.
A machine's speed drifts, so training steps take turns many times a second. Whole commands run side by side, on one
thread each, and their CPU times count.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.timing import ROOT

PROCESSES, TURNS = 4, 12  # for each version; each process lays its memory out in another way
SHAPES = ((7, 23), (32, 17), (128, 5), (128, 17), (512, 17), (128, 65))
COMMANDS = ("rlt.trace", "rlt.intervene", "rlt.probe", "coconut_eval", "huginn_eval")
SMOLLM2 = "huginn_eval model=HuggingFaceTB/SmolLM2-135M-Instruct lens.prompts=8"
COMPILES_KERNELS = "rlt.probe fit_programs=102 programs=51 lens_programs=13"
# For each line with a shape, it prints the median seconds of a tenth of a second of steps.
WORKER = """
import statistics, sys, time, torch, rlt
model = rlt.RLT()
optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
for line in sys.stdin:
    tokens, times = torch.randint(5, [*map(int, line.split())]), []
    while sum(times[1:]) < 0.1:
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens)[:, -1], tokens[:, 0]).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]), flush=True)
"""


def start(source: Path) -> subprocess.Popen:
    env, pipe = os.environ | {"PYTHONPATH": str(source)}, subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", WORKER], cwd=source, env=env, stdin=pipe, stdout=pipe, text=True)


def seconds(worker: subprocess.Popen, shape: tuple[int, int]) -> float:
    print(*shape, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def time_steps(earlier: Path, commit: str) -> None:
    turns = defaultdict(list)
    for _ in range(PROCESSES):
        with start(ROOT) as ours, start(earlier) as theirs:
            for shape in SHAPES:
                turns[shape] += [(seconds(ours, shape), seconds(theirs, shape)) for _ in range(TURNS)]
    print(f"| Training step | Times as fast as {commit} |\n|---|---|")
    for (rows, tokens), times in turns.items():
        print(f"| {rows} x {tokens} | {median(then / now for now, then in times):.2f} |")


def cpu_seconds(source: Path, command: str) -> float:
    """Of a whole process, run in an empty folder."""
    env = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    argv = [sys.executable, "-m", *command.split(), "logger=none"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(argv, cwd=folder, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed in {source}:\n{log.read()[-2000:]}")
    return usage.ru_utime + usage.ru_stime


def side_by_side(earlier: Path, command: str) -> list[float]:
    with ThreadPoolExecutor(2) as both:
        return list(both.map(cpu_seconds, (earlier, ROOT), (command, command)))


def time_commands(earlier: Path, commit: str, commands: list[str]) -> None:
    print(f"| Command | {commit}, in CPU seconds | This version | Times as fast |\n|---|---:|---:|---:|")
    for command in commands:
        then, now = side_by_side(earlier, command)
        print(f"| `{command}` | {then:.1f} | {now:.1f} | {then / now:.2f} |", flush=True)


def main(commit: str, *parts: str) -> None:
    parts = parts or ("steps", "commands")
    if unknown := set(parts) - {"steps", "commands", "smollm2"}:
        sys.exit(f"error: there is no part {unknown.pop()!r}; choose from steps, commands, smollm2")
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        compileall.compile_dir(earlier, quiet=1)
        if "steps" in parts:
            time_steps(earlier, commit)
        commands = []
        if "commands" in parts:
            side_by_side(earlier, COMPILES_KERNELS)
            commands += COMMANDS
        if "smollm2" in parts:
            commands.append(SMOLLM2)
        if commands:
            time_commands(earlier, commit, commands)


if __name__ == "__main__":
    main(*sys.argv[1:])
