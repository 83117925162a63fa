"""What the study's interventions share: slots as the engine's sites, and a batch of pairs with its clean runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from coconut_eval.data.pairs import ProblemPair
from coconut_eval.latent.loop import Slots
from rlt.causal.checks import check_same
from rlt.engine.answers import same_answer, whose
from rlt.engine.arms import Site, Write
from rlt.engine.rollouts import Rollout, run_arm
from rlt.reporting.parts import PairText
from rlt.runs.files import Row
from rlt.runs.trials import PairId, Record, Trial


def slot_site(slot: int) -> Site:
    """Slots count from 1, and steps from 0."""
    return Site("feedback", slot - 1)


def slots_of(run: Rollout, before_projector: bool = False) -> Slots:
    """The vectors that a run feeds back; or the outputs that they were made from, which in a Coconut are the same."""
    states = [run.state(step) for step in range(run.steps)]
    return torch.stack([state.output if before_projector else state.feedback for state in states], 1)


def replayed(run: Rollout, slots: Slots) -> Rollout:
    """The run's question, followed by these vectors."""
    return run_arm(run, [Write(slot_site(slot), vector) for slot, vector in enumerate(slots.unbind(1), 1)])


def answers_of(run: Rollout) -> list[str]:
    return run.finish(run.model.write_answers)


def check_reproduces(name: str, run: Rollout, expected: Rollout) -> Row:
    found, wanted = run.state().feedback, expected.state().feedback
    return check_same(f"{name} (after the last latent)", found, wanted, run.model.dtype)


@dataclass(frozen=True)
class Solved(Trial):
    """A pair's clean runs, on which the required accuracy is judged."""

    kind = "solved"
    id: PairId
    recipient: str
    donor: str
    recipient_correct: bool
    donor_correct: bool
    recipient_answer: str
    donor_answer: str


def questions_of(solved: Row) -> PairText:
    """A run of an earlier release did not store the answers here."""
    return PairText.of({"recipient_answer": "not stored", "donor_answer": "not stored"} | solved)


@dataclass(frozen=True)
class Outcome(Record):
    id: PairId
    answer: str
    outcome: str


class PairRuns:
    """Row i of both runs belongs to `pairs[i]`. A row whose pair is None gives no trial."""

    def __init__(self, pairs: Sequence[ProblemPair | None], recipient: Rollout, donor: Rollout) -> None:
        self.recipient, self.donor = recipient, donor
        self.pairs = {row: pair for row, pair in enumerate(pairs) if pair}
        self.solved = []
        own, other = answers_of(recipient), answers_of(donor)
        for row, pair in self.pairs.items():
            correct = same_answer(own[row], pair.recipient.answer), same_answer(other[row], pair.donor.answer)
            pair_id = PairId(pair.name, all(correct), pair.group)
            questions = pair.recipient.question, pair.donor.question
            self.solved.append(Solved(pair_id, *questions, *correct, pair.recipient.answer, pair.donor.answer))

    def outcomes(self, run: Rollout) -> list[Outcome]:
        answers = answers_of(run)
        return [
            Outcome(solved.id, answers[row], whose(answers[row], pair.answers))
            for (row, pair), solved in zip(self.pairs.items(), self.solved, strict=True)
        ]
