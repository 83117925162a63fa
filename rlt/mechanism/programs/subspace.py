"""The smallest subspace of the output that carries the register."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlt.causal.checks import check_disjoint
from rlt.causal.outcomes import intervention_table, outcome
from rlt.causal.rates import in_words
from rlt.causal.subspaces import Interchange, learn_subspace, random_subspaces
from rlt.checkpoint import Checkpoint, choose
from rlt.mechanism.programs.interchange import state_after, suffix
from rlt.mechanism.programs.pairs import SPLITS, Pairs, split_pairs
from rlt.mechanism.programs.subject import midpoint
from rlt.options import ProbeSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, percent, select
from rlt.runs.run import Run
from rlt.runs.weights import write_tensors

BATCH = 64
ENOUGH = 0.95  # of the best rate on validation pairs, the full swap's included


@torch.no_grad()
def measure(subject: Checkpoint, length: int, settings: ProbeSettings, run: Run) -> list[Row]:
    counts = {
        "calibration": settings.fit_programs,
        "validation": settings.programs,
        "test": settings.programs,
    }
    step = midpoint(subject, length)
    pairs = {s: split_pairs(subject.task, counts[s], length, step, settings.seed, s).distinct() for s in SPLITS}
    trials = [check_disjoint(**{f"{s} recipients": map(tuple, one.recipient.tolist()) for s, one in pairs.items()})]
    calibration = [_at_site(subject, batch) for batch in pairs["calibration"].batches(BATCH)]
    bases = {rank: learn_subspace(calibration, rank, settings.subspace_steps) for rank in sorted(set(settings.ranks))}
    write_tensors(
        run.folder / "subspaces.safetensors",
        {f"rank_{r}": basis for r, basis in bases.items()},
        subject.hashes,
    )
    for split in SPLITS[1:]:
        for batch in pairs[split].batches(4 * BATCH):
            trials += [row | {"split": split} for row in _score(subject, batch, bases, settings.seed)]
    return trials


def _at_site(subject: Checkpoint, pairs: Pairs) -> Interchange:
    recipient, donor = (state_after(subject, one, pairs.read) for one in (pairs.recipient, pairs.donor))
    tokens = suffix(subject, pairs)

    difference = donor.output_state - recipient.output_state

    def onward(basis: Tensor) -> Tensor:
        output = recipient.output_state + (difference[:, None] @ basis @ basis.mT)[:, 0]
        return subject.model.step(recipient._replace(output_state=output), tokens)[0][:, -1]

    wanted = torch.from_numpy(_moved(pairs)).to(subject.device)
    return Interchange(difference, onward, wanted)


def _moved(pairs: Pairs) -> np.ndarray:
    """The answer when the register, and nothing else, is the donor's."""
    expected = pairs.expected()
    return expected.get("donor_register", expected["donor"])


def _score(subject: Checkpoint, pairs: Pairs, bases: dict[int, Tensor], seed: int) -> list[Row]:
    site, expected, moved = _at_site(subject, pairs), pairs.expected(), _moved(pairs)
    width = site.differences.shape[1]
    jointly = (subject.answer(pairs.recipient) == expected["recipient"]) & (
        subject.answer(pairs.donor) == expected["donor"]
    )
    logits = {("full", width): site.logits(torch.eye(width).to(site.differences))}
    for rank, basis in bases.items():
        logits["learned", rank] = site.logits(basis)
        logits["random", rank] = site.logits(random_subspaces(width, rank, pairs.ids, seed).to(basis))
    return [
        {"kind": "subspace", "step": pairs.step, "arm": arm, "rank": rank, "pair": int(pair)}
        | {"outcome": outcome(answer, own, other), "jointly_correct": bool(both)}
        for (arm, rank), scores in logits.items()
        for pair, answer, own, other, both in zip(
            pairs.ids, choose(scores), expected["recipient"], moved, jointly, strict=True
        )
    ]


def report(trials: Sequence[Row]) -> tuple[Section, Row, str]:
    """The section, the summary and a sentence. The rank is chosen on validation and reported on test."""
    table = intervention_table(trials, ("split", "step", "arm", "rank"), ("recipient", "donor", "other"))
    validation, test = (select(table, split=split, subset="all", outcome="donor") for split in SPLITS[1:])
    (full,), (full_test,) = select(validation, arm="full"), select(test, arm="full")
    best = max(row["rate"] for row in validation)  # a full swap may move more than the register, such as a table
    passing = [
        row["rank"] for row in select(validation, arm="learned") if row["rate"] >= ENOUGH * best and row["low"] > 0.5
    ]
    rank = min(passing, default=None)
    summary: Row = {"smallest_rank": rank}
    sentence = f"No subspace tried carries the register; the full output moves it in {in_words(full_test)} of pairs."
    if rank is not None:
        (learned,), (random,) = (select(test, arm=arm, rank=rank) for arm in ("learned", "random"))
        summary |= {"learned_subspace_rate": learned["rate"], "random_subspace_rate": random["rate"]}
        sentence = (
            f"Swapping {rank} learned of the output's {full['rank']} dimensions moves the register in "
            f"{in_words(learned)} of test pairs, against {percent(random['rate'])} for random subspaces of "
            f"that rank and {percent(full_test['rate'])} for the full swap."
        )
    level = [full_test | {"arm": "full swap", "rank": row["rank"]} for row in select(test, arm="learned")]
    drawn = [row for row in test if row["arm"] != "full"] + level
    text = (
        f"Distributed alignment search on the output at step {full['step']}, learned on calibration pairs. The "
        f"smallest rank is the first to reach {percent(ENOUGH)} of the best rate, and most pairs, on validation. "
        "The figure shows all test pairs."
    )
    figure = figures.lines(drawn, "rank", series="arm", ylabel="donor answers")
    return (
        Section("The register's subspace", text, {"subspaces": figure}, {"subspaces": table}),
        summary,
        sentence,
    )
