"""Where the register can be read: probes on each channel, and lenses on the output, after each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from toolz import partition_all
from torch import Tensor

from rlt.causal.lenses import JacobianLens, Lens, LensFit, disagreement
from rlt.causal.probes import fit_probe, shuffled
from rlt.engine.decoding import best_tokens
from rlt.mechanism import jacobians
from rlt.mechanism.bench import Bench
from rlt.mechanism.programs.subject import rollout_of
from rlt.runs.provenance import digest
from rlt.runs.trials import Trial
from rlt.tasks import Programs
from rlt.token_loop import OUTPUT, TokenLoop

GRADIENT_COST = 16  # a pass with gradients keeps about so many times what inference does


@dataclass(frozen=True)
class Reading(Trial):
    kind = "reading"
    step: int
    trial: int
    register: str
    prefix_seen: bool
    read: dict[str, str]  # by "channel/lens"


def fit_jacobians(model: TokenLoop, bench: Bench, programs: Programs) -> tuple[LensFit, list[jacobians.Agreement]]:
    """At each step, the Jacobian from the output to the last token's output, with the other channels held.

    With it comes, for each step, how far the fits on two halves of the programs disagree.
    """
    prompts = [(tokens, 0) for tokens in model.task.tokens(programs).tolist()]
    size = model.batch_size(GRADIENT_COST * programs.shape[1])
    halves = [half for half in (prompts[::2], prompts[1::2]) if half]
    totals = []
    for half in halves:
        parts = [jacobians.summed(bench, batch, skip=0) for batch in partition_all(size, half)]
        totals.append(torch.stack(parts).sum(0))
    recipe = f"output to last output; programs {digest(programs)}"
    fit = LensFit(torch.stack(totals).sum(0), tuple(range(len(programs))), bench.run.hashes["weights"], recipe)
    if len(halves) < 2:
        return fit, []
    gaps = map(disagreement, totals[0] / len(halves[0]), totals[1] / len(halves[1]))
    sites = zip(bench.labels, gaps, strict=True)
    return fit, [jacobians.Agreement(bench.name, site, len(programs), gap) for site, gap in sites]


def read(
    model: TokenLoop, fit: Programs, test: Programs, names: Sequence[str], mean_jacobians: Tensor | None, seed: int
) -> Iterator[list[Reading]]:
    """For each step, a trial for each test program: its register, and what each lens and probe reads."""
    task, words = model.task, np.array(model.task.answers)
    labels, registers = torch.from_numpy(task.solve(fit)), words[task.solve(test)].tolist()
    for step, (known, unknown) in enumerate(zip(_features(model, fit), _features(model, test), strict=True), 1):
        end = task.preamble + step
        targets = {"probe": labels[:, end - 1], "shuffled": shuffled(labels[:, end - 1], seed)}
        lenses: dict[tuple[str, str], Lens] = {
            (name, lens): fit_probe(known[name], targets[lens], len(words)) for name in names for lens in targets
        }
        if mean_jacobians is not None:
            lenses[OUTPUT, "direct"] = model.unembed
            lenses[OUTPUT, "jacobian"] = JacobianLens(mean_jacobians[step - 1], model.unembed)
        keys = ["/".join(key) for key in lenses]
        choices = torch.stack([best_tokens(lens(unknown[name])).cpu() for (name, _), lens in lenses.items()], 1)
        seen, prefixes = set(map(tuple, fit[:, :end].tolist())), map(tuple, test[:, :end].tolist())
        yield [
            Reading(step, trial, registers[trial][end - 1], prefix in seen, dict(zip(keys, found, strict=True)))
            for trial, (prefix, found) in enumerate(zip(prefixes, words[choices.numpy()].tolist(), strict=True))
        ]


def _features(model: TokenLoop, programs: Programs) -> Iterator[dict[str, Tensor]]:
    """After each counted token. A rollout would keep every state, and so the square of the length in caches."""
    run = rollout_of(model, programs)
    state = run.state(model.step_after(0))
    for step in range(model.step_after(0), run.steps):
        state = model.step(state, run.inputs, step)
        yield model.features(state)
