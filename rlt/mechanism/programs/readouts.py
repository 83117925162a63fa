"""Where the register can be read: probes on each channel, and lenses on the output, after each token."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlt.causal.lenses import JacobianLens, Lens, LensFit, summed_jacobians
from rlt.causal.probes import fit_probe, shuffled
from rlt.checkpoint import Checkpoint, choose
from rlt.models.recurrent import rows_at_once
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.tasks import Programs


def walk(subject: Checkpoint, programs: Programs) -> Iterator[Any]:
    """The state after each counted token."""
    model, tokens, start = subject.model, subject.tokens(programs), subject.task.preamble + 1
    state = model.step(model.initial_state(len(programs)), tokens[:, :start])[1]
    for token in tokens[:, start:].split(1, dim=1):
        state = model.step(state, token)[1]
        yield state


@torch.inference_mode(False)
def fit_jacobians(subject: Checkpoint, programs: Programs) -> LensFit:
    """At each step, the Jacobian from the output to the last token's output, with the other channels held."""
    model, start, total = subject.model, subject.task.preamble + 1, torch.zeros(())
    rows = rows_at_once(16 * programs.shape[1])  # gradients keep some sixteen times what inference does
    for tokens in subject.tokens(programs).split(rows):
        with torch.enable_grad():
            state, nudges = model.step(model.initial_state(len(tokens)), tokens[:, :start])[1], []
            for token in tokens[:, start:].split(1, dim=1):
                state = model.step(state, token)[1]
                nudges.append(torch.zeros_like(state.output_state, requires_grad=True))
                state = state._replace(output_state=state.output_state + nudges[-1])
            total = total + summed_jacobians(state.output_state, nudges).cpu()
    recipe = f"output to last output; programs {digest(programs)}"
    return LensFit(total, tuple(range(len(programs))), subject.hashes["weights"], recipe)


@torch.no_grad()
def read(
    subject: Checkpoint,
    fit: Programs,
    test: Programs,
    names: Sequence[str],
    jacobians: Tensor | None,
    seed: int,
) -> Iterator[list[Row]]:
    """For each step, a trial for each test program: its register, and what each lens and probe reads."""
    task, model = subject.task, subject.model
    labels, truths = (
        torch.from_numpy(task.solve(fit)[:, task.preamble :]),
        task.solve(test)[:, task.preamble :],
    )
    for index, states in enumerate(zip(walk(subject, fit), walk(subject, test), strict=True)):
        known, unknown = map(model.features, states)
        lenses: dict[tuple[str, str], Lens] = {}
        for name in names:
            for lens, targets in (
                ("probe", labels[:, index]),
                ("shuffled", shuffled(labels[:, index], seed)),
            ):
                lenses[name, lens] = fit_probe(known[name], targets, len(task.answers))
        if jacobians is not None:
            lenses["output_state", "direct"] = model.readout
            lenses["output_state", "jacobian"] = JacobianLens(jacobians[index], model.readout)
        words = np.array(task.answers)
        readings = {
            f"{name}/{kind}": words[choose(lens(unknown[name]))].tolist() for (name, kind), lens in lenses.items()
        }
        end = task.preamble + index + 1
        prefixes = set(map(tuple, fit[:, :end].tolist()))
        yield [
            {
                "kind": "reading",
                "step": index + 1,
                "trial": trial,
                "register": task.answers[truths[trial, index]],
            }
            | {
                "prefix_seen": tuple(prefix) in prefixes,
                "read": {key: one[trial] for key, one in readings.items()},
            }
            for trial, prefix in enumerate(test[:, :end].tolist())
        ]
