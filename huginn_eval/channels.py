"""Interventions on Huginn's two channels. Clean runs are kept; only what follows an onset is recomputed."""

from collections.abc import Sequence

from jaxtyping import Float, Int
from torch import Tensor

from huginn_eval.model import Hidden, Huginn, Loop
from huginn_eval.settings import Arm
from huginn_eval.stack import initial_states
from rlt.causal.controls import matched_noise


class CleanRun:
    """An unpadded batch. `states[k]` enters recurrence k, so `states[0]` is the initial state.

    Give a recipient and its donor the same seeds, so that they share their initial states.
    """

    def __init__(
        self, model: Huginn, input_ids: Int[Tensor, "batch time"], seeds: Sequence[int], recurrences: int
    ) -> None:
        self.model, self.seeds, self.recurrences = model, seeds, recurrences
        self.context = model.context(input_ids.shape[1])
        self.injection = model.inject(input_ids, self.context)
        self.states = [initial_states(model, input_ids.shape[1], seeds)]
        for _ in range(recurrences):
            self.states.append(model.step(Loop(self.states[-1], self.injection), self.context).state)

    def logits(self, recurrences: int | None = None) -> Float[Tensor, "batch vocab"]:
        """Of the next token, had the loop stopped after `recurrences`."""
        return self.read(self.states[self.recurrences if recurrences is None else recurrences])

    def read(self, state: Hidden) -> Float[Tensor, "batch vocab"]:
        return self.model.readout(state, self.context, last_only=True)[:, 0]


def intervene(
    recipient: CleanRun, donor: CleanRun, arm: Arm, step: int, rows: list[int] | None = None
) -> Float[Tensor, "rows vocab"]:
    """The next token's logits when `arm` changes what enters recurrence `step`, counted from 0."""
    if not 0 <= step < recipient.recurrences:
        raise ValueError(f"there is no recurrence {step}: they are 0 to {recipient.recurrences - 1}")
    if recipient.injection.shape != donor.injection.shape or list(recipient.seeds) != list(donor.seeds):
        raise ValueError("recipient and donor must have the same shape and the same seeds")
    rows = list(range(len(recipient.seeds))) if rows is None else rows
    source = donor if arm.injection == "donor" else recipient
    if step == 0 and arm.state != arm.injection and arm.strength == 1 and not arm.noise:
        return source.logits()[rows]  # all states are still the initial one; controls are computed regardless
    states = {
        "recipient": recipient.states[step],
        "donor": donor.states[step],
        "initial": recipient.states[0],
    }
    state = states[arm.state][rows]
    if arm.noise:
        state = state + arm.noise * matched_noise(state, [recipient.seeds[row] for row in rows], 0, step)
    loop = Loop(state, arm.strength * source.injection[rows])
    for _ in range(step, recipient.recurrences):
        loop = recipient.model.step(loop, recipient.context)
    return recipient.read(loop.state)
