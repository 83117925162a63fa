"""Interventions on a depth family's channels, from Python."""

from collections.abc import Sequence

from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.depth.model import DepthModel
from huginn_eval.settings import Arm
from rlt.engine.looped import Inputs, Logits
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.swaps import role_writes


class CleanRun(Rollout):
    """The engine's run of an unpadded batch. Give a recipient and its donor the same seeds.

    It is causal, as the model's forward pass is. In a prefix LM, `bidirectional` lets all the tokens see each other.
    """

    def __init__(
        self, model: DepthModel, input_ids: Inputs, seeds: Sequence[int], recurrences: int, bidirectional: bool = False
    ) -> None:
        super().__init__(LoopedDepth(model, recurrences, bidirectional), input_ids, seeds)


def intervene(recipient: CleanRun, donor: CleanRun, arm: Arm, step: int) -> Logits:
    """The next token's logits when `arm` changes what enters recurrence `step`, counted from 0."""
    if not 0 <= step < recipient.steps:
        raise ValueError(f"there is no recurrence {step}: they are 0 to {recipient.steps - 1}")
    if (recipient.inputs.shape, recipient.seeds, recipient.steps) != (donor.inputs.shape, donor.seeds, donor.steps):
        raise ValueError("recipient and donor must have the same shape, the same seeds and the same recurrences")
    if recipient.model.causal != donor.model.causal:
        raise ValueError("recipient and donor must both be bidirectional, or neither")
    return run_arm(recipient, role_writes(recipient.model, arm, step), donor=donor).logits()
