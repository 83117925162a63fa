"""Huginn at its real size: write random weights in the released shapes and shards, load them, run one swap.

    python -m benchmarks.huginn_real_size [SOURCE]

SOURCE supplies the released config, shard index and tokenizer: `huginn` (the default; no weights are
downloaded) or a folder. The shards take 16 GB in the temporary folder and are deleted afterwards. Linux only.
"""

import json
import math
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from huginn_eval.architecture import Architecture
from safetensors.torch import save_file

from huginn_eval.channels import CleanRun, intervene
from huginn_eval.families.huginn import Huginn
from huginn_eval.loading import checkpoint
from huginn_eval.loading.sources import locate
from huginn_eval.loading.tokens import depth_prompter
from huginn_eval.settings import Arm
from rlt.engine.rollouts import run_arm
from rlt.mechanism.bench import CLAIMS, control

LIMIT_GB = 10


def write_shards(name: str, folder: Path) -> None:
    source = locate(name)
    for path in source.folder.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    architecture = Architecture.from_config(source.read_json("config.json"), source.name)
    with torch.device("meta"):
        shapes = checkpoint.released_shapes(Huginn(architecture))
    shapes[checkpoint.HEAD] = shapes[checkpoint.EMBEDDING]
    shapes["freqs_cis"] = torch.Size([1, architecture.context, 1, architecture.head_width // 2, 2])
    bound = math.sqrt(3 * 0.4 / architecture.width)  # uniform, with the variance of the initialisation

    def tensor(key: str) -> torch.Tensor:
        if len(shapes[key]) == 1:
            return torch.ones(shapes[key])
        seed = list(shapes).index(checkpoint.EMBEDDING if key == checkpoint.HEAD else key)
        return torch.empty(shapes[key]).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed))

    index = source.index()
    assert index and set(index) == set(shapes)
    for shard in sorted(set(index.values())):
        save_file({key: tensor(key) for key in index if index[key] == shard}, folder / shard)


@torch.no_grad()
def load_and_swap(folder: Path) -> dict[str, float]:
    start = time.perf_counter()
    model = checkpoint.load(folder, "bfloat16")
    loaded = time.perf_counter()
    prompter, depth = depth_prompter(locate(folder), chat=False), model.architecture.recurrences
    recipient, donor = (
        CleanRun(model, torch.tensor([prompter.prompt(f"The capital of {country} is")]), [0], depth)
        for country in ("France", "Italy")
    )
    recipient.logits(), donor.logits()  # a run computes nothing until it is asked
    cleaned = time.perf_counter()
    swapped = intervene(recipient, donor, Arm(injection="donor"), depth // 2)
    finished = time.perf_counter()
    controls = {
        name: run_arm(recipient, control(recipient.model, name, depth - 2), donor=donor).logits() for name in CLAIMS
    }
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "threads": torch.get_num_threads(),
        "load_seconds": loaded - start,
        "two_clean_runs_seconds": cleaned - loaded,
        "swap_seconds": finished - cleaned,
        "private_gb": int(status["RssAnon"]) * 1024 / 1e9,
        "peak_gb": int(status["VmHWM"]) * 1024 / 1e9,  # counts mapped files too, so it bounds the private peak
        "swap_to_recipient": (swapped - recipient.logits()).abs().max().item(),
        "swap_to_donor": (swapped - donor.logits()).abs().max().item(),
        "identity_error": (controls["identity"] - recipient.logits()).abs().max().item(),
        "all_channels_error": (controls["all_channels"] - donor.logits()).abs().max().item(),
    }


def main(name: str = "huginn") -> None:
    # Each step has its own process, so that the peak of the second is that of loading and running alone.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_shards, name, Path(folder)).result()
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
        found = {"shards_gb": size / 1e9} | pool.submit(load_and_swap, Path(folder)).result()
    print(json.dumps(found, indent=1))
    if not (found["peak_gb"] < LIMIT_GB and found["swap_to_recipient"] > 0):
        sys.exit(f"failed: the peak must stay under {LIMIT_GB} GB, and the swap must change the logits")
    if found["identity_error"] or found["all_channels_error"]:
        sys.exit("failed: a control does not reproduce its clean run")


if __name__ == "__main__":
    main(*sys.argv[1:])
