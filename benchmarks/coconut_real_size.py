"""Every Coconut experiment once at the real size, with the process's time and peak memory.

    python -m benchmarks.coconut_real_size GSM8K_FILE OUT_FOLDER [OVERRIDE ...]

The model is GPT-2 small in the original code's layout. It was never trained as a Coconut and solves nothing, but
every number passes through the real loop.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.timing import run_process
from coconut_eval.loading import sources

# Each of the three latent tokens starts as the mean of two of GPT-2's, as in the parity tests' reference outputs.
TOKEN_PARENTS = ([16791, 4211, 28], [892, 383, 30])
FEW = (
    "latents=6 limit=128 pairs=8 max_new_tokens=3 lens.first=2 lens.most=2 edit.validation_pairs=8 "
    "edit.strengths=[0.5] logger=none"
)


def untrained_coconut() -> dict[str, torch.Tensor]:
    """GPT-2 with three more tokens, under the keys that the original code saves."""
    gpt2 = load_file(sources.find(sources.GPT2).fetch())
    rows = gpt2["wte.weight"]
    gpt2["wte.weight"] = rows = torch.cat([rows, (rows[TOKEN_PARENTS[0]] + rows[TOKEN_PARENTS[1]]) / 2])
    kept = {f"base_causallm.transformer.{key}": value for key, value in gpt2.items() if not key.endswith(".attn.bias")}
    return kept | {"base_causallm.lm_head.weight": rows, "embedding.weight": rows}


if __name__ == "__main__":
    data, out = (Path(argument).resolve() for argument in sys.argv[1:3])
    with tempfile.TemporaryDirectory() as folder:
        torch.save(untrained_coconut(), checkpoint := Path(folder) / "checkpoint_0")
        options = [f"checkpoint={checkpoint}", f"data={data}", f"out={out}", *FEW.split(), *sys.argv[3:]]
        seconds, peak = run_process([sys.executable, "-m", "coconut_eval", *options])
    print(json.dumps(json.loads((out / "results.json").read_text())["summary"], indent=1))
    print(f"{seconds:.0f} s, at most {peak / 1e9:.2f} GB. Report: {out / 'report.html'}")
