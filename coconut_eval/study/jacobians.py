"""Answer-targeted Jacobians: from each slot to the output at `###`, which writes the answer.

A Jacobian is the total derivative: a change to one slot also moves every later slot. The question's cache
does not depend on any slot, so a prompt costs one backward pass over `latents + 2` positions for each
dimension of the width, and all slots share those passes.
"""

from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from coconut_eval.looped import PaddedCoconut
from coconut_eval.study.interchange import slot_site, slots_of
from rlt.causal.checks import check, check_same
from rlt.engine.arms import Write
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.bench import Bench, state_labels
from rlt.mechanism.jacobians import Jacobians, summed
from rlt.runs.files import Row
from rlt.runs.run import Run
from rlt.seeding import generator

CHECKED_ROWS = 4
FINITE_STEPS = (1e-2, 1e-3, 1e-4)  # shares of a slot's length: large ones meet curvature, small ones rounding
FINITE_ERROR = 0.05  # of an approximation, and so no matter of rounding


def answer_target(clean: Rollout, nudges: Float[Tensor, "batch latents width"]) -> Float[Tensor, "batch target"]:
    """The output at a forced `###`, when `nudges` are added to the slots as they are fed back."""
    writes = [Write(slot_site(slot), nudge, "add") for slot, nudge in enumerate(nudges.unbind(1), 1)]
    return run_arm(clean, writes).finish(clean.model.coda)


def jacobians(model: PaddedCoconut, *prompts: list[int]) -> Jacobians:
    """Summed over the prompts, on the CPU."""
    unused = Run(Path(), {})  # `summed` stores nothing
    bench = Bench(model, "", unused, len(prompts), state_labels(model, prompts))
    return summed(bench, [(row, 0) for row in model.padded(prompts)], skip=0)


@torch.no_grad()
def check_jacobians(model: PaddedCoconut, prompt: list[int], seed: int) -> list[Row]:
    """Compare some rows with serial backward passes, and each slot with central differences."""
    clean = model.rollout([prompt])
    slots = slots_of(clean)
    batched = jacobians(model, prompt).to(slots)
    rows = generator(seed, "jacobian check").permutation(slots.shape[-1])[:CHECKED_ROWS].tolist()
    with torch.enable_grad():
        nudges = torch.zeros_like(slots, requires_grad=True)
        target = answer_target(clean, nudges)[0]
        serial = torch.stack([torch.autograd.grad(target[row], nudges, retain_graph=True)[0][0] for row in rows], 1)

    # Each slot's most amplified direction, roughly: along a random one, float32 may resolve nothing.
    directions = torch.nn.functional.normalize(batched[:, rows].sum(1), dim=-1)
    predicted, lengths = torch.einsum("stw,sw->st", batched, directions), slots[0].norm(dim=-1, keepdim=True)
    copies, errors = clean.rows([0] * clean.steps), []
    one_slot = torch.eye(clean.steps).to(slots)[:, :, None] * (directions * lengths)
    for step in FINITE_STEPS:
        ahead, behind = (answer_target(copies, sign * step * one_slot) for sign in (1, -1))
        errors.append((((ahead - behind) / (2 * step * lengths) - predicted).norm() / predicted.norm()).item())
    return [
        check_same("batched Jacobian rows equal serial ones", batched[:, rows], serial, model.dtype),
        check("Jacobians predict finite differences (relative, at the best step)", min(errors), FINITE_ERROR),
    ]
