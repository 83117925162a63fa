"""The smallest subspace of the output channel that carries a pair's label, by distributed alignment search.

Where a pair's labels differ, swapping the subspace should give the donor's answer. Where they are the same it should
leave the answer alone, which keeps the search from finding the answer itself.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar

import torch
from toolz import concat, partition_all
from torch import Tensor

from rlt.causal.outcomes import intervention_table, outcome
from rlt.causal.rates import in_words, too_few
from rlt.causal.subspaces import Interchange, learn_subspace, random_subspaces
from rlt.engine.arms import Write
from rlt.engine.cases import SIDES, Case, at_position, batches, in_split, rollout
from rlt.engine.decoding import best_tokens
from rlt.engine.pairs import SPLITS
from rlt.engine.rollouts import run_arm
from rlt.mechanism.bench import OUTCOMES, Bench, Trials, output_site, same_swap_steps, swap_steps
from rlt.mechanism.settings import SubspaceSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, percent, select
from rlt.runs.trials import PairId, Trial
from rlt.runs.weights import frozen, write_tensors

MINIBATCH = 64  # calibration pairs for each step of the descent
ENOUGH = 0.95  # of the best rate on validation pairs, the full swap's included


@dataclass(frozen=True)
class Moved(Trial):
    kind: ClassVar[str] = "subspace"
    id: PairId
    split: str
    step: int | None  # none: right after the last token in which the pair differs
    arm: str  # full, learned or random
    rank: int
    outcome: str


@dataclass(frozen=True)
class Kept(Moved):
    """The same for a pair with one label."""

    kind = "same_label"


def differs(case: Case) -> bool:
    return len(set(case.pair.labels.values())) > 1


def require_labels(cases: Sequence[Case]) -> None:
    for split in SPLITS:
        if not any(map(differs, in_split(cases, split))):
            raise ValueError(
                f"a subspace needs pairs whose labels differ in every split, and the {split} split has none that can "
                "be swapped. Give 20 unrelated pairs or more, or a column `split`"
            )


def measure(
    bench: Bench, decisions: Sequence[Case], settings: SubspaceSettings, seed: int, position: int | None = None
) -> list[Row]:
    """The trials. The bases are saved in the run's folder."""
    if bench.model.over == "tokens":
        decisions = [case for case in decisions if case.shared_end]
    if position is not None and position >= 0:  # prompts of unequal length align only at their ends
        decisions = [case for case in decisions if case.aligned]
    require_labels(decisions)
    with frozen(bench.model.module):
        return bench.stage("subspaces", lambda: _search(bench, decisions, settings, seed, position))


def _search(bench: Bench, cases: Sequence[Case], settings: SubspaceSettings, seed: int, position: int | None) -> Trials:
    step = settings.step
    if step is None and bench.model.over != "tokens":
        step = _best_step(bench, in_split(cases, "validation"), position)
    alike = same_swap_steps(bench.model) if step is None else None
    calibration = [
        [_interchange(bench, batch, step, position) for batch in batches(minibatch, bench.batch_size, alike)]
        for minibatch in partition_all(MINIBATCH, in_split(cases, "calibration"))
    ]
    width = calibration[0][0].differences.shape[1]
    if max(settings.ranks) > width:
        raise ValueError(f"ranks may not exceed {width}, the width of {bench.model.output}")
    bases = {rank: learn_subspace(calibration, rank, settings.descent) for rank in sorted(set(settings.ranks))}
    tensors = {f"rank_{rank}": basis for rank, basis in bases.items()}
    weights = bench.run.hashes.get("weights") or bench.run.hashes["model_weights"]
    write_tensors(bench.run.folder / "subspaces.safetensors", tensors, {"weights": weights})
    trials = []
    for batch in concat(batches(in_split(cases, split), bench.batch_size, alike) for split in ("validation", "test")):
        swap = _interchange(bench, batch, step, position).logits
        arms: dict[tuple[str, int], Tensor | None] = {("full", width): None}
        for rank, basis in bases.items():
            arms["learned", rank] = basis
            arms["random", rank] = random_subspaces(width, rank, [case.seed for case in batch], seed).to(basis)
        for (arm, rank), spanned in arms.items():
            for case, answer in zip(batch, best_tokens(swap(spanned)).tolist(), strict=True):
                kind = Moved if differs(case) else Kept
                trials.append(kind(case.id, case.pair.split, step, arm, rank, outcome(answer, *case.tokens)))
    return trials


def _interchange(bench: Bench, cases: list[Case], step: int | None, position: int | None) -> Interchange:
    recipient, donor = (rollout(bench.model, cases, side) for side in SIDES)
    possible = swap_steps(recipient, cases[0])
    if (
        step is not None
        and bench.model.over == "tokens"
        and any(step not in swap_steps(recipient, case) for case in cases)
    ):
        raise ValueError(f"at subspace.step={step}, some pair has tokens to come that differ, or none at all")
    step = possible[0] if step is None else step
    site = output_site(bench.model, step, cases, position)

    def logits(basis: Tensor | None) -> Tensor:
        write = Write(site) if basis is None else Write(site, operation="subspace", basis=basis)
        return at_position(run_arm(recipient, [write], donor=donor).logits(), cases)

    (ours,), (theirs,) = (
        recipient.tensors(site),
        donor.tensors(replace(site, step=step + donor.steps - recipient.steps)),
    )
    wanted = torch.tensor([case.tokens[differs(case)] for case in cases], device=bench.model.device)
    return Interchange((theirs - ours).flatten(1).float(), logits, wanted)


def _best_step(bench: Bench, cases: Sequence[Case], position: int | None) -> int:
    """The earliest at which the whole vector does about as well as anywhere, on the worse of the two kinds of pair."""
    hits: dict[int, dict[bool, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for batch in batches(cases, bench.batch_size):
        recipient, donor = (rollout(bench.model, batch, side) for side in SIDES)
        for step in bench.readings(recipient)[: max(1, bench.inner)]:
            swapped = run_arm(recipient, [Write(output_site(bench.model, step, batch, position))], donor=donor)
            for case, answer in zip(batch, best_tokens(at_position(swapped.logits(), batch)).tolist(), strict=True):
                hits[step][differs(case)].append(answer == case.tokens[differs(case)])
    scores = {step: min(map(fmean, by_kind.values())) for step, by_kind in hits.items()}
    return next(step for step, score in scores.items() if score >= ENOUGH * max(scores.values()))


def section(trials: Sequence[Row], what: str = "label") -> tuple[Section, Row, str]:
    """The section, the summary and a sentence. The rank is chosen on validation and reported on test."""
    by = ("split", "step", "arm", "rank")
    table = intervention_table(select(trials, kind="subspace"), by, OUTCOMES)
    validation, test = (select(table, split=split, subset="all", outcome="donor") for split in ("validation", "test"))
    (full,) = select(test, arm="full")
    tables = {"subspaces": table}
    if same := select(trials, kind="same_label"):
        tables["same_label_subspaces"] = intervention_table(same, by, OUTCOMES)
    kept = select(tables.get("same_label_subspaces", []), arm="learned", subset="all", outcome="recipient")
    best = max(row["rate"] for row in validation)  # a full swap may move more than one value, such as a table too
    learned = select(validation, arm="learned")
    unspecific = {row["rank"] for row in select(kept, split="validation") if row["rate"] <= 0.5}
    passing = {row["rank"] for row in learned if row["rate"] >= ENOUGH * best and row["low"] > 0.5}
    rank = min(passing - unspecific, default=None)
    shown = rank or max(learned, key=lambda row: row["rate"])["rank"]
    (tested,), (random,) = (select(test, arm=arm, rank=shown) for arm in ("learned", "random"))
    summary: Row = {"smallest_rank": rank}
    beside = (
        f"{percent(random['rate'])} for random subspaces of that rank and {percent(full['rate'])} for the full swap"
    )
    if rank:
        summary |= {"learned_subspace_rate": tested["rate"], "random_subspace_rate": random["rate"]}
        sentence = f"Swapping {rank} learned of the output's {full['rank']} dimensions moves the {what} in "
    else:
        why = f"no rank both moves most of them and reaches {percent(ENOUGH)} of the best rate"
        why = "the ranks that move answers also do so where the labels are the same" if passing else why
        why = "they are too few" if too_few(learned[0]) else why
        sentence = (
            f"No subspace tried is shown to carry the {what} on validation pairs, since {why}. Rank {shown} moves most "
            "there, and gives the donor's answer in "
        )
    sentence += f"{in_words(tested)} of test pairs, against {beside}."
    for row in select(kept, split="test", rank=shown):
        sentence += f" Where both labels are the same, the answer stays in {in_words(row)}."
    if what == "label" and not select(kept, split="validation"):
        sentence += " No validation pair has one label on both sides, so the label cannot be told from the answer."
    level = [full | {"arm": "the whole vector", "rank": row["rank"]} for row in select(test, arm="learned")]
    drawn = [row for row in test if row["arm"] != "full"] + level
    where = "after the last token in which a pair differs" if full["step"] is None else f"after {full['step']} steps"
    text = (
        f"Only a few directions of the output are swapped, {where}. They are learned on calibration pairs, by "
        "distributed alignment search, and their number is the rank. The smallest rank is the first that moves most "
        f"validation pairs and reaches {percent(ENOUGH)} of the best rate on them. The figure shows all test pairs."
    )
    figure = figures.lines(
        drawn, "rank", series="arm", xlabel="dimensions swapped", ylabel="pairs that give the donor's answer"
    )
    answer = f"No subspace that was tried is shown to carry the {what}."
    if rank:
        answer = f"A subspace with {rank} of the output's {full['rank']} dimensions is enough to carry the {what}."
    arms = {"random": "A control. A random subspace of the same rank is the donor's."}
    return Section(f"The {what}'s subspace", text, {"subspaces": figure}, tables, answer, arms=arms), summary, sentence
