"""Huginn's forward pass, sweep, Jacobians and command, each beside the plain way to get the same numbers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import huginn_eval
from benchmarks.timing import best_of, command
from huginn_eval.channels import CleanRun, intervene
from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.depth.model import draw_state
from huginn_eval.families.huginn import STATE_SIGMA, Huginn
from huginn_eval.prompts import programs
from huginn_eval.settings import Arm
from rlt.engine.rollouts import Rollout
from rlt.mechanism.bench import Bench, state_labels
from rlt.mechanism.jacobians import summed
from rlt.runs.run import Run
from rlt.seeding import generator

LENGTH = 8


def tokens(count: int, seed: int) -> torch.Tensor:
    return programs.examples(programs.draw("test", count, LENGTH, generator(seed)))[0]


def sweep(model: Huginn, ours: torch.Tensor, theirs: torch.Tensor, depth: int) -> list[torch.Tensor]:
    """Both clean answers, and the injection swapped at every onset."""
    recipient, donor = (CleanRun(model, ids, range(len(ids)), depth) for ids in (ours, theirs))
    swaps = [intervene(recipient, donor, Arm(injection="donor"), step) for step in range(depth)]
    return [recipient.logits(), donor.logits(), *swaps]


def rerun_whole(model: Huginn, ours: torch.Tensor, theirs: torch.Tensor, depth: int) -> list[torch.Tensor]:
    """The same logits, with a whole run from the tokens for each onset."""
    shape, context = (ours.shape[1], model.architecture.width), model.context(ours.shape[1])
    state = torch.stack([draw_state(shape, seed, STATE_SIGMA) for seed in range(len(ours))])
    logits = [model(ids, depth, state)[:, -1] for ids in (ours, theirs)]
    for onset in range(depth):
        loop, swapped = model.start(ours, context, state), model.start(theirs, context, state).injection
        for step in range(depth):
            loop = model.step(loop._replace(injection=swapped) if step == onset else loop, context)
        logits.append(model.readout(loop, context)[:, -1])
    return logits


@torch.enable_grad()
def site_by_site(model: LoopedDepth, ids: torch.Tensor) -> torch.Tensor:
    """The same Jacobians, with backward passes of its own for each site."""
    found, clean = [], Rollout(model, ids)
    for steps in model.readings(ids):
        source = clean.state(steps).state.detach().requires_grad_()
        loop = clean.state(steps)._replace(state=source)
        for later in range(steps, clean.steps):
            loop = model.step(loop, ids, later)
        totals = model.coda(loop, ids).sum((0, 1))
        rows = [torch.autograd.grad(total, source, retain_graph=True)[0] for total in totals]
        found.append(torch.stack(rows).mean(2).sum(1))
    return torch.stack(found)


def flops(model: Huginn, rows: int, preludes: int, recurrences: int, codas: int) -> float:
    def weights(*modules: torch.nn.Module) -> int:
        return sum(p.numel() for module in modules for p in module.parameters() if p.ndim == 2)

    total = preludes * weights(model.prelude) + codas * weights(model.coda)
    return 2.0 * rows * (LENGTH + 1) * (total + recurrences * weights(model.adapter, model.core_block))


def row(
    case: str,
    size: str,
    product: Callable[[], object],
    baseline: tuple[str, Callable[[], object]] | None = None,
    work: float | None = None,
) -> dict:
    if baseline:
        torch.testing.assert_close(product(), baseline[1](), atol=1e-3, rtol=1e-3)
    return {
        "case": case,
        "size": size,
        "seconds": best_of(product, 2),
        "baseline": baseline[0] if baseline else None,
        "baseline_seconds": best_of(baseline[1], 2) if baseline else None,
        "flops": work,
    }


@torch.no_grad()
def measure() -> list[dict]:
    model, rows = huginn_eval.load("small"), []
    for count in (64, 640):
        forward = partial(model, tokens(count, 0), 8)
        rows.append(row("huginn forward", f"{count} programs", forward, work=flops(model, count, 1, 8, 1)))
    for count, depth in ((25, 8), (250, 8), (25, 32)):
        arguments = model, tokens(count, 0), tokens(count, 1), depth
        baseline = "each onset rerun whole", partial(rerun_whole, *arguments)
        work = flops(model, count, 2, 2 * depth + depth * (depth - 1) // 2, 0)
        size = f"{count} pairs, {depth} recurrences"
        rows.append(row("huginn sweep over onsets", size, partial(sweep, *arguments), baseline, work))
    looped = LoopedDepth(model, 8)
    bench = Bench(looped, "small", Run(Path(), {}), 64, state_labels(looped, [[0]]))
    for count in (2, 20):
        ids = tokens(count, 0)
        product = partial(summed, bench, list(zip(ids.tolist(), range(count), strict=True)), 0)
        baseline = "site by site", partial(site_by_site, looped, ids)
        rows.append(row("huginn Jacobian lens", f"{count} prompts", product, baseline))
    for count in (25, 250):
        rows.append(command("huginn_eval", f"{count} pairs", f"pairs={count}"))
    return rows
