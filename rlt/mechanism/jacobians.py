"""The mean Jacobian from each state that a lens reads to the vector that the model finally unembeds.

Where states have positions, it is summed over the target's and averaged over the source's, leaving out each prompt's
first `skip`. It is averaged over calibration prompts. The cost is one backward pass through a batch of prompts for
each dimension of the width, for all sites at once. A small batch is copied, so that one pass serves several dimensions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch
from jaxtyping import Float
from toolz import concat, groupby
from torch import Tensor
from tqdm import tqdm

from rlt.causal.lenses import LensFit, disagreement, summed_by_copies, summed_jacobians
from rlt.engine.arms import Noise, Site, Write
from rlt.engine.cases import Case, rollout
from rlt.engine.looped import Looped
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.bench import Bench
from rlt.mechanism.settings import LensSettings
from rlt.runs.trials import Trial
from rlt.runs.weights import frozen

Jacobians = Float[Tensor, "sites target width"]
Prompt = tuple[Sequence[int], int]  # tokens and seed

DIMENSION_BUDGET, FEWEST_PROMPTS = 8192, 16  # by default prompts = budget / width, but no fewer than this
FINITE_STEPS = (1e-1, 1e-2, 1e-3)  # shares of a vector's length: large ones meet curvature, small ones rounding
SLOPE_TOLERANCE = 0.05
SLOT_ROWS = 384  # prompts times rows of a Jacobian, in one backward pass through slots
BATCH_DIMENSIONS = 4096  # prompts in a batch times width: bounds the activations kept for the backward passes
COPIED_NUMBERS = 2**17  # tokens times width, up to which a batch is copied
DIMENSIONS_A_COPY = 16  # at least, since each copy costs a forward pass
EFFICIENT_TOKENS = 96  # in a pass; where copies of one prompt reach so many, padding would only add work


@dataclass(frozen=True)
class Agreement(Trial):
    kind = "jacobian"
    model: str
    site: str
    prompts: int
    half_sample_disagreement: float


def fit(bench: Bench, cases: Sequence[Case], settings: LensSettings) -> tuple[Jacobians, list[Agreement]]:
    """The Jacobians, and for each site a trial that says how far two halves of the prompts disagree."""
    cases = sorted(cases, key=lambda case: case.pair.key)  # a hash, so topics are mixed
    first = rollout(bench.model, cases[:1], "recipient")
    require_derivative(first, first.channel_steps[bench.readings(first)[0] :])
    width = first.output(0).shape[-1]
    wanted = settings.prompts or max(FEWEST_PROMPTS, DIMENSION_BUDGET // width)
    size = min(bench.batch_size, max(8, BATCH_DIMENSIONS // width))
    # A pair's two prompts are nearly the same, so they go to one half; donors fill up what recipients cannot.
    halves = []
    for half, members in enumerate((cases[::2], cases[1::2])):
        prompts = [(getattr(case, side), case.seed) for side in ("recipient", "donor") for case in members]
        halves.append(_fit_half(bench, half, prompts[: (wanted + 1 - half) // 2], size, settings.skip))
    count = sum(len(half.prompts) for half in halves)
    gaps = map(disagreement, halves[0].mean, halves[1].mean)
    trials = [Agreement(bench.name, label, count, gap) for label, gap in zip(bench.labels, gaps, strict=True)]
    return halves[0].merge(halves[1]).mean, trials


def _fit_half(bench: Bench, half: int, prompts: list[Prompt], size: int, skip: int) -> LensFit:
    path, weights = (
        bench.run.work / f"{bench.role}-jacobians-{half}.safetensors",
        bench.run.hashes[f"{bench.role}_weights"],
    )
    done = LensFit.load(path, weights) if path.exists() else None
    for start in range(len(done.prompts) if done else 0, len(prompts), size):
        batch = prompts[start : start + size]
        label = f"{bench.name}: Jacobians, half {half + 1}, to prompt {start + len(batch)}/{len(prompts)}"
        numbers = tuple(2 * i + half for i in range(start, start + len(batch)))
        part = LensFit(summed(bench, batch, skip, label), numbers, weights, f"skip={skip}")
        done = done.merge(part) if done else part
        done.save(path)
    assert done
    return done


def require_derivative(run: Rollout, steps: range) -> None:
    """A `detach` or a `no_grad` would give wrong Jacobians in silence, so each of these steps is tested alone."""
    if torch.finfo(run.model.dtype).bits < 32:  # rounding would drown the differences
        return
    for step in steps:
        if not any(_slope_error(run, step, size) <= SLOPE_TOLERANCE for size in FINITE_STEPS):
            raise ValueError(
                f"the gradient through step {step} is not what a small change does, so the Jacobians would be wrong. "
                "Remove any detach or no_grad from the model's steps, or set lens.jacobian=false"
            )


def _slope_error(run: Rollout, step: int, size: float) -> float:
    """Between the gradient and a central difference, when all that is carried into one step is nudged."""

    def carried(of: Rollout, steps: int) -> dict[str, list[Tensor]]:
        found = {name: of.tensors(Site(name, steps)) for name in run.model.with_role("carried")}
        return {name: tensors for name, tensors in found.items() if all(map(torch.is_floating_point, tensors))}

    def moved(amount: float | Tensor) -> Tensor:
        nudged = run_arm(run, [Write(Site(name, step), Noise(), "add", amount) for name in carried(run, step)])
        results = [nudged.final_output()] if step == run.steps else concat(carried(nudged, step + 1).values())
        return torch.cat([tensor.flatten() for tensor in results])

    difference = (moved(size) - moved(-size)) / (2 * size)
    with torch.enable_grad():
        amount = difference.new_zeros((), requires_grad=True)
        (slope,) = torch.autograd.grad(moved(amount) @ difference + 0 * amount, amount)
    return abs(slope / (difference @ difference) - 1).item() if difference.any() else 0


@torch.enable_grad()
def summed(bench: Bench, prompts: Sequence[Prompt], skip: int, label: str = "") -> Jacobians:
    """Over `prompts`, which share one pass if they have one length, or if the model never looks at padding."""
    model = bench.model
    assert model.output
    by_position = model.channels[model.output].has("positions")
    shortest = min(len(tokens) for tokens, _ in prompts)
    with torch.no_grad():
        unlooped = Rollout(model, torch.tensor([prompts[0][0]], device=model.device)).stopped(0)
        width = unlooped.output(0).shape[-1]
        may_pad = by_position and model.causal and model.over == "depth"
        may_pad = may_pad and shortest * _copies(model, shortest, width) < EFFICIENT_TOKENS
        if may_pad and model.offers("coda"):  # one that gives only its last position would be read at the padding
            may_pad = unlooped.final_output().ndim == 3
    parts = groupby(lambda prompt: may_pad or len(prompt[0]), prompts).values()
    with frozen(model.module):
        return reduce(torch.add, (_summed_in_one_pass(bench, part, skip * by_position, width, label) for part in parts))


def _copies(model: Looped, tokens: int, width: int) -> int:
    """Of a batch that has so many tokens in all."""
    if model.over != "depth":
        return 1
    return max(1, min(COPIED_NUMBERS // (tokens * width), width // DIMENSIONS_A_COPY))


def _summed_in_one_pass(bench: Bench, prompts: Sequence[Prompt], skip: int, width: int, label: str) -> Jacobians:
    model, device = bench.model, bench.model.device
    assert model.output
    count = len(prompts)
    copies = _copies(model, count * max(len(tokens) for tokens, _ in prompts), width)
    prompts = list(prompts) * copies
    lengths = [len(tokens) for tokens, _ in prompts]
    if min(lengths) <= skip:
        raise ValueError(f"lens.skip={skip} leaves nothing of a calibration prompt of {min(lengths)} tokens")
    ids = torch.tensor([[*tokens, *[0] * (max(lengths) - len(tokens))] for tokens, _ in prompts], device=device)
    clean = Rollout(model, ids, [seed for _, seed in prompts])
    writable = [steps for steps in bench.readings(clean) if steps in clean.channel_steps]
    with torch.no_grad():
        first = clean.output(bench.readings(clean)[0])
    # A zero vector spread evenly over a site's positions: its gradient is the mean over source positions.
    nudges = [torch.zeros(len(prompts), width, device=device, requires_grad=True) for _ in writable]
    spread: list[Tensor] = nudges
    if first.ndim == 3:
        positions = torch.arange(first.shape[1], device=device)
        padding = max(lengths) - torch.tensor(lengths, device=device)[:, None]
        counted = ((positions >= skip) & (positions < first.shape[1] - padding))[..., None]
        spread = [nudge[:, None] * counted / counted.sum(1, keepdim=True) for nudge in nudges]
    writes = [Write(Site(model.output, steps), nudge, "add") for steps, nudge in zip(writable, spread, strict=True)]
    target = run_arm(clean, writes).final_output().float()
    if target.ndim == 3:
        target = (target * counted).sum(1) if first.ndim == 3 else target[:, -1]
    if model.over == "slots":  # a slot has one position, which is too little work for a backward pass of its own
        at_once = max(1, SLOT_ROWS // count)
        rows_of = partial(summed_jacobians, sources=nudges, at_once=at_once > 1)
    else:
        at_once = copies
        rows_of = partial(summed_by_copies, sources=nudges, copies=copies)
    parts = tqdm(target.split(at_once, dim=1), desc=label, unit="pass", delay=2, mininterval=1)
    found = [torch.cat([rows_of(part).cpu() for part in parts], 1)] if nudges else []
    # A loop over tokens unembeds its last state as it is.
    identity = count * torch.eye(target.shape[1]).expand(len(bench.labels) - len(writable), -1, -1)
    return torch.cat([*found, identity] if len(identity) else found)
