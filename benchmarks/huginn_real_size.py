"""A depth family at its real size: write random weights in the released layout, load them, run one swap.

    python -m benchmarks.huginn_real_size [SOURCE [DTYPE]]

SOURCE supplies the released config and any shard index: a name such as `huginn` (the default), `ouro` or `parcae`, a
hub id, or a folder. No weights are downloaded. DTYPE is that of the loaded model, by default bfloat16. The files, which
are 16 GB for Huginn, go in the temporary folder and are deleted afterwards. Linux only.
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
from safetensors.torch import save_file

from huginn_eval.channels import CleanRun, intervene
from huginn_eval.loading import checkpoint
from huginn_eval.loading.layout import HEAD, layout_of, released_name, released_shapes
from huginn_eval.loading.sources import locate
from huginn_eval.settings import Arm
from rlt.engine.rollouts import run_arm
from rlt.mechanism.bench import CLAIMS, control
from rlt.runs.tensor_files import PICKLE

LIMIT = 1.3  # times the loaded weights: what loading and the swap may add to the process, at their peak
PROMPTS = ([1, 20, 30, 40, 50, 60], [1, 20, 30, 41, 50, 60])
CHANGED = 3  # the position in which they differ


def write_weights(name: str, folder: Path) -> None:
    source = locate(name)
    for path in source.folder.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    model, config = checkpoint.skeleton(source), source.read_json("config.json")
    sizes, embedding = model.architecture, released_name(model, f"{model.EMBEDDING}.weight")
    dtype = checkpoint.resolve_dtype(config.get("dtype") or config.get("torch_dtype") or "float32")
    shapes = released_shapes(layout_of(model))
    seeds = {key: seed for seed, key in enumerate(shapes)}
    if HEAD not in shapes:  # Huginn and Parcae store their tied head, and their rotations
        shapes |= {HEAD: shapes[embedding], "freqs_cis": [1, sizes.context, 1, sizes.width // sizes.heads // 2, 2]}
        seeds |= {HEAD: seeds[embedding], "freqs_cis": 0}
    bound = math.sqrt(3 * 0.4 / sizes.width)  # uniform, with the variance of Huginn's initialisation

    def tensor(key: str) -> torch.Tensor:
        if len(shapes[key]) == 1:
            return torch.ones(shapes[key], dtype=dtype)
        generator = torch.Generator().manual_seed(seeds[key])
        return torch.empty(shapes[key]).uniform_(-bound, bound, generator=generator).to(dtype)

    index = source.index() or dict.fromkeys(shapes, model.WEIGHT_FILES[0])
    for file in sorted(set(index.values())):
        save = torch.save if file.endswith(PICKLE) else save_file
        save({key: tensor(key) for key in index if index[key] == file}, folder / file)


def memory_gb(name: str) -> float:
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return int(status[name]) * 1024 / 1e9


@torch.no_grad()
def load_and_swap(folder: Path, dtype: str) -> dict[str, float]:
    checkpoint.skeleton(locate(folder))  # which imports the family's libraries
    before, start = memory_gb("VmRSS"), time.perf_counter()
    model = checkpoint.load(folder, dtype)
    loaded, depth = time.perf_counter(), model.architecture.recurrences
    recipient, donor = (CleanRun(model, torch.tensor([prompt]), [0], depth) for prompt in PROMPTS)
    recipient.logits(), donor.logits()  # a run computes nothing until it is asked
    cleaned = time.perf_counter()
    arm = Arm(injection="donor") if "injection" in model.channels else Arm(state="donor", positions=[CHANGED])
    swapped = intervene(recipient, donor, arm, depth // 2)
    finished = time.perf_counter()
    controls = {
        name: run_arm(recipient, control(recipient.model, name, depth - 2), donor=donor).logits() for name in CLAIMS
    }
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 1e9
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "threads": torch.get_num_threads(),
        "load_seconds": loaded - start,
        "two_clean_runs_seconds": cleaned - loaded,
        "swap_seconds": finished - cleaned,
        "weights_gb": weights,
        "before_loading_gb": before,
        "private_gb": memory_gb("RssAnon"),
        "peak_gb": memory_gb("VmHWM"),  # counts mapped files too, so it bounds the private peak
        "added_over_weights": (memory_gb("VmHWM") - before) / weights,
        "swap_to_recipient": (swapped - recipient.logits()).abs().max().item(),
        "swap_to_donor": (swapped - donor.logits()).abs().max().item(),
        "identity_error": (controls["identity"] - recipient.logits()).abs().max().item(),
        "all_channels_error": (controls["all_channels"] - donor.logits()).abs().max().item(),
    }


def main(name: str = "huginn", dtype: str = "bfloat16") -> None:
    # Each step has its own process, so that the peak of the second is that of loading and running alone.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_weights, name, Path(folder)).result()
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        found = {"files_gb": size / 1e9} | pool.submit(load_and_swap, Path(folder), dtype).result()
    print(json.dumps(found, indent=1))
    if not (found["added_over_weights"] <= LIMIT and found["swap_to_recipient"] > 0):
        sys.exit(f"failed: the peak must stay within {LIMIT} times the weights, and the swap must change the logits")
    if found["identity_error"] or found["all_channels_error"]:
        sys.exit("failed: a control does not reproduce its clean run")


if __name__ == "__main__":
    main(*sys.argv[1:])
