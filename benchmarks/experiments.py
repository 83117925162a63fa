"""The engine's experiments as whole processes, at their usual size and at ten times that. It runs only by name."""

import subprocess
import sys
import tempfile

from benchmarks.timing import ROOT, command

SIZES = (256, 2560)  # test pairs
RUNS = ("experiment=patch", "experiment=depth", "experiment=probe", "experiment=subspace", "model=ouro_small")
EXAMPLE = ROOT / "examples" / "looped_transformer.py"


def own_model() -> dict:
    """Its task has too few programs for ten times the pairs."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, EXAMPLE], cwd=folder, check=True)
        files = f"plugin={EXAMPLE}", f"prompts={folder}/pairs.csv", f"+options.weights={folder}/looped.safetensors"
        return command("rlt", "the example's own model, 200 pairs", "model=looped", *files)


def measure() -> list[dict]:
    rows = [command("huginn_eval", f"`{run}`, {pairs} pairs", run, f"pairs={pairs}") for run in RUNS for pairs in SIZES]
    for tokens in (8, 80):
        rows.append(command("huginn_eval", f"`look`, {tokens} tokens", "experiment=look", f"prompt='{'+1 ' * tokens}'"))
    return [*rows, own_model()]
