"""Mean Jacobians that grow until their two halves agree. Fits resume, and merge across shards."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from toolz import partition_all
from tqdm import tqdm

from coconut_eval.latent.model import Coconut
from coconut_eval.looped import PaddedCoconut
from coconut_eval.settings import LensSettings
from coconut_eval.study.jacobians import jacobians
from rlt.causal.lenses import LensFit, disagreement
from rlt.mechanism.jacobians import SLOT_ROWS, Jacobians
from rlt.runs.files import Row
from rlt.runs.results import select
from rlt.runs.run import Run
from rlt.runs.trials import Trial

LENSES = ("native", "task")
HALVES = ("even", "odd")  # by a prompt's number


@dataclass(frozen=True)
class Stability(Trial):
    kind = "stability"
    lens: str
    prompts: int
    slot: int
    disagreement: float
    tolerance: float
    stable: bool


def lens_file(folder: Path, name: str, half: str) -> Path:
    return folder / "lenses" / f"{name}-{half}.safetensors"


def merged_halves(model: Coconut, name: str, weights: str, recipe: str, folders: Iterable[str]) -> list[LensFit]:
    """What earlier runs have fitted of this lens; with no folders, two empty fits."""
    width = model.network.config.hidden_size
    halves = [LensFit(torch.zeros(model.latents, width, width), (), weights, recipe)] * 2
    for folder in folders:
        for index, half in enumerate(HALVES):
            path = lens_file(Path(folder).expanduser(), name, half)
            if not path.is_file():
                raise ValueError(f"{folder} is not the folder of a finished lens run: it has no lenses/{path.name}.")
            halves[index] = halves[index].merge(LensFit.load(path, weights))
    return halves


def grow(
    model: PaddedCoconut, name: str, prompts: list[list[int]], start: list[LensFit], settings: LensSettings, run: Run
) -> tuple[Jacobians, list[Row]]:
    """Extend the halves in `start` under the stability rule. Gives the mean, and the rule's record."""
    paths = [lens_file(run.work, name, half) for half in HALVES]
    halves = [LensFit.load(path, fit.weights) if path.exists() else fit for path, fit in zip(paths, start, strict=True)]
    # One prompt of a narrow model is too little work for a backward pass.
    at_once = max(1, SLOT_ROWS // model.network.config.hidden_size)

    def extend(numbers: Iterable[int]) -> None:
        missing = [number for number in numbers if number not in halves[number % 2].prompts]
        with tqdm(total=len(missing), desc=f"{name} lens", unit="prompt", delay=5, mininterval=5) as bar:
            for half, path in enumerate(paths):
                for some in partition_all(at_once, [number for number in missing if number % 2 == half]):
                    total = jacobians(model, *(prompts[number] for number in some))
                    halves[half] = halves[half].merge(replace(halves[half], total=total, prompts=some))
                    halves[half].save(path)
                    bar.update(len(some))

    def stability(size: int) -> list[Stability]:
        extend(range(size))
        gaps, limit = map(disagreement, halves[0].mean, halves[1].mean), settings.tolerance
        return [Stability(name, size, slot, gap, limit, gap <= limit) for slot, gap in enumerate(gaps, 1)]

    record: list[Row] = []
    if settings.shards > 1:
        extend(number for number in range(len(prompts)) if number // 2 % settings.shards == settings.shard)
    else:
        given = max((number + 1 for fit in start for number in fit.prompts), default=0)
        for size in _sizes(settings.first, len(prompts), given):
            record += run.stage(f"stability-{name}-{size}", partial(stability, size))
            if all(row["stable"] for row in select(record, prompts=size)):
                break
    for half, fit in zip(HALVES, halves, strict=True):
        fit.save(lens_file(run.folder, name, half))
    return halves[0].merge(halves[1]).mean, record


def _sizes(first: int, most: int, given: int) -> list[int]:
    """The doubling sample sizes, without those that merged fits are already past."""
    if given > most:
        raise ValueError(f"lens.fits go up to prompt {given}, beyond the {most} of this run. Raise lens.most.")
    sizes = [min(first, most)]
    while sizes[-1] < most:
        sizes.append(min(2 * sizes[-1], most))
    return [size for size in sizes if size >= given]
