"""CODI on GPT-2 at its real size: write random weights in the released layout, load them, and run one swap.

    python -m benchmarks.coconut_codi

Only GPT-2's config and tokenizer are downloaded. The file takes 0.4 GB in the temporary folder, and is deleted
afterwards. Linux only.
"""

import json
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from coconut_eval import load
from coconut_eval.families import codi, gpt2
from coconut_eval.loading.sources import GPT2
from coconut_eval.looped import LoopedCoconut
from rlt.engine.arms import Site, Write
from rlt.engine.rollouts import Rollout, run_arm

LIMIT = 1.3  # times the weights, in float32
QUESTION = "Each box holds 4 red and {} blue pens. Ann buys 8 boxes. How many pens does Ann have?"


def as_released(network: nn.Module, rank: int = codi.RANK) -> dict[str, Tensor]:
    """A base that has CODI's three rows, in bfloat16, with random adapters and a random projector in float32."""
    tensors = {key: value.bfloat16() for key, value in network.state_dict().items()}
    for name, module in network.named_modules():
        if isinstance(module, Conv1D | nn.Linear) and name != "lm_head":
            outputs, inputs = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
            for part, _ in module.named_parameters():
                tensors[f"{name}.base_layer.{part}"] = tensors.pop(f"{name}.{part}")
            tensors[f"{name}.lora_A.default.weight"] = torch.randn(rank, inputs) / inputs**0.5
            tensors[f"{name}.lora_B.default.weight"] = torch.randn(outputs, rank) * 0.02
    width = network.config.hidden_size
    projector = {"1": nn.Linear(width, width), "3": nn.Linear(width, width), "ln": nn.LayerNorm(width)}
    tensors = {f"codi.base_model.model.{key}": value for key, value in tensors.items()}
    return tensors | nn.ModuleDict(projector).state_dict(prefix="prj.")


def real_size() -> nn.Module:
    return gpt2.new_network(gpt2.VOCABULARY + 3, 1024, 768, 12, n_head=12)


def write(path: Path) -> None:
    torch.manual_seed(0)
    torch.save(as_released(real_size()), path)


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


@torch.no_grad()
def load_and_swap(path: Path) -> dict[str, float]:
    imports, start = resident_bytes("VmRSS"), time.perf_counter()
    model = LoopedCoconut(load(path, latents=6, base=GPT2))
    loaded, after_loading = time.perf_counter(), resident_bytes("VmHWM")
    recipient, donor = (Rollout(model, torch.tensor([model.prompter.prompt(QUESTION.format(n))])) for n in (9, 2))
    swapped = run_arm(recipient, [Write(Site("feedback", 2))], donor=donor)
    change = (swapped.logits() - recipient.logits()).abs().max().item()
    weights, peak = sum(weight.nbytes for weight in model.module.parameters()), resident_bytes("VmHWM")
    return {
        "file_gb": path.stat().st_size / 1e9,
        "weights_gb": weights / 1e9,
        "imports_gb": imports / 1e9,
        "peak_gb": peak / 1e9,
        "loading_over_weights": (after_loading - imports) / weights,
        "peak_over_weights": (peak - imports) / weights,  # beyond the interpreter with its libraries
        "load_seconds": loaded - start,
        "two_runs_and_swap_seconds": time.perf_counter() - loaded,
        "swap_to_recipient": change,
    }


def main() -> None:
    # Each step has its own process, so that the peak of the second is that of loading and running alone.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(write, path := Path(folder) / "pytorch_model.bin").result()
        found = pool.submit(load_and_swap, path).result()
    print(json.dumps(found, indent=1))
    if not (found["peak_over_weights"] <= LIMIT and found["swap_to_recipient"] > 0):
        sys.exit(f"failed: the peak must stay within {LIMIT} times the weights, and the swap must change the logits")


if __name__ == "__main__":
    main()
