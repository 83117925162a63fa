"""The mean Jacobian from each lens site to the residual stream before the final norm.

It is summed over the target's positions, averaged over the source's, and averaged over calibration
prompts, leaving out each prompt's first `skip` positions. The cost is one backward pass through a batch of
prompts for each dimension of the width, for all sites at once.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm import tqdm

from huginn_eval.cases import Case
from huginn_eval.experiments.bench import Bench
from huginn_eval.settings import LensSettings
from huginn_eval.stack import Stack
from rlt.causal.lenses import LensFit, disagreement, summed_jacobians
from rlt.runs.files import Row

Prompt = tuple[Sequence[int], int]  # tokens and seed

DIMENSION_BUDGET, FEWEST_PROMPTS = 8192, 16  # by default prompts = budget / width, but no fewer than this
BATCH_DIMENSIONS = 4096  # prompts in a batch times width: bounds the activations kept for the backward passes


def fit(
    bench: Bench, cases: Sequence[Case], settings: LensSettings
) -> tuple[Float[Tensor, "sites width width"], list[Row]]:
    """The Jacobians, and for each site a trial that says how far two halves of the prompts disagree."""
    stack, width = bench.subject.stack, bench.subject.stack.unembedding.shape[1]
    cases = sorted(cases, key=lambda case: case.pair.key)  # a hash, so topics are mixed
    # A pair's two prompts are nearly the same, so they go to one half; donors fill up what recipients cannot.
    wanted = settings.prompts or max(FEWEST_PROMPTS, DIMENSION_BUDGET // width)
    halves = []
    for half, members in enumerate((cases[::2], cases[1::2])):
        prompts = [(getattr(case, side), case.seed) for side in ("recipient", "donor") for case in members]
        halves.append(_fit_half(bench, half, prompts[: (wanted + 1 - half) // 2], settings.skip))
    count = sum(len(half.prompts) for half in halves)
    trials = [
        {"kind": "jacobian", "model": bench.subject.name, "site": stack.sites[site], "prompts": count}
        | {"half_sample_disagreement": disagreement(*(half.total[i] / len(half.prompts) for half in halves))}
        for i, site in enumerate(stack.lens_sites)
    ]
    return halves[0].merge(halves[1]).mean, trials


def _fit_half(bench: Bench, half: int, prompts: list[Prompt], skip: int) -> LensFit:
    subject, path = bench.subject, bench.run.work / f"{bench.role}-jacobians-{half}.safetensors"
    size = min(bench.batch_size, max(8, BATCH_DIMENSIONS // subject.stack.unembedding.shape[1]))
    done = LensFit.load(path, subject.weights) if path.exists() else None
    for start in range(len(done.prompts) if done else 0, len(prompts), size):
        batch = prompts[start : start + size]
        label = f"{subject.name}: Jacobians, half {half + 1}, to prompt {start + len(batch)}/{len(prompts)}"
        numbers = tuple(2 * i + half for i in range(start, start + len(batch)))
        part = LensFit(summed(subject.stack, batch, skip, label), numbers, subject.weights, f"skip={skip}")
        done = done.merge(part) if done else part
        done.save(path)
    assert done
    return done


@torch.enable_grad()
def summed(stack: Stack, prompts: Sequence[Prompt], skip: int, label: str = "") -> Float[Tensor, "sites width width"]:
    """Over `prompts`. They are padded on the right, where causal attention never looks."""
    device, width = stack.unembedding.device, stack.unembedding.shape[1]
    lengths = [len(tokens) for tokens, _ in prompts]
    if min(lengths) <= skip:
        raise ValueError(f"lens.skip={skip} leaves nothing of a calibration prompt of {min(lengths)} tokens")
    ids = torch.tensor([[*tokens, *[0] * (max(lengths) - len(tokens))] for tokens, _ in prompts], device=device)
    positions = torch.arange(max(lengths), device=device)
    counted = ((positions >= skip) & (positions < torch.tensor(lengths, device=device)[:, None]))[..., None]

    # A zero vector spread evenly over a site's positions: its gradient is the mean over source positions.
    nudges = {site: torch.zeros(len(prompts), width, device=device, requires_grad=True) for site in stack.lens_sites}
    flow = stack.start(ids, [seed for _, seed in prompts])
    for site in range(len(stack.sites)):
        flow = stack.advance(flow, site)
        if site in nudges:
            spread = nudges[site][:, None] * counted / counted.sum(1, keepdim=True)
            flow = flow._replace(residual=flow.residual + spread.to(flow.residual))
    target = (flow.residual.float() * counted).sum(1)
    rows = tqdm(target.split(1, dim=1), desc=label, unit="dimension", delay=2, mininterval=1)
    return torch.cat([summed_jacobians(row, list(nudges.values())).cpu() for row in rows], dim=1)
