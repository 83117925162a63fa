"""Interventions on a depth family's state and injection, from Python."""

from collections.abc import Sequence

from huginn_eval.looped import LoopedHuginn
from huginn_eval.model import Huginn
from huginn_eval.settings import Arm
from rlt.engine.looped import Inputs, Logits
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.swaps import role_writes


class CleanRun(Rollout):
    """The engine's run of an unpadded batch. Give a recipient and its donor the same seeds."""

    def __init__(self, model: Huginn, input_ids: Inputs, seeds: Sequence[int], recurrences: int) -> None:
        super().__init__(LoopedHuginn(model, recurrences), input_ids, seeds)


def intervene(recipient: CleanRun, donor: CleanRun, arm: Arm, step: int) -> Logits:
    """The next token's logits when `arm` changes what enters recurrence `step`, counted from 0."""
    if not 0 <= step < recipient.steps:
        raise ValueError(f"there is no recurrence {step}: they are 0 to {recipient.steps - 1}")
    if (recipient.inputs.shape, recipient.seeds, recipient.steps) != (donor.inputs.shape, donor.seeds, donor.steps):
        raise ValueError("recipient and donor must have the same shape, the same seeds and the same recurrences")
    return run_arm(recipient, role_writes(recipient.model, arm, step), donor=donor).logits()
