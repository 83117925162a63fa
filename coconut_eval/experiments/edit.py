"""Can one slot be edited so that the model goes on from the donor's sum, and gives the hybrid answer?

An edit adds `strength * |slot| * direction / |direction|` to one slot, and the loop goes on. With `e` the
unembedding row of the donor's sum less the recipient's, the direction is `J^T e` for the native and the task
lens, and `e` itself for `embedding`. `final_answer` steers by the native lens straight to the hybrid answer,
which needs no arithmetic. `random` is the control. Each arm's slot and strength are chosen on validation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from coconut_eval.data.pairs import StoryPair, conflict_pairs
from coconut_eval.experiments.lens import Lenses, noise_sentences, stability_section
from coconut_eval.latent.loop import Slots
from coconut_eval.stories import Split
from coconut_eval.study.interchange import Outcome, check_reproduces, questions_of, slot_site, slots_of
from coconut_eval.study.materials import Materials
from rlt.causal.checks import worst_checks
from rlt.causal.controls import matched_noise
from rlt.causal.outcomes import NO_PAIRS, difference_table, intervention_table
from rlt.causal.rates import in_words, rate
from rlt.engine.arms import Write
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.bench import Trials, shown_subset
from rlt.mechanism.jacobians import Jacobians
from rlt.reporting.glossary import arm_meaning
from rlt.reporting.opening import worked_pair
from rlt.reporting.parts import Opening, TrialGroup
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select
from rlt.runs.run import Run
from rlt.runs.trials import Trial

ARMS = ("native_jacobian", "task_jacobian", "embedding", "final_answer", "random")
CONTRASTS = [
    *((arm, "embedding") for arm in ("native_jacobian", "task_jacobian", "final_answer")),
    *((arm, "random") for arm in ARMS[:-1]),
]
MEANINGS = {
    "identity": "A control. The edit has the strength 0, so the answer must stay.",
    "native_jacobian": "The slot is moved toward the donor's sum, along the lens fitted on the model's usual data.",
    "task_jacobian": "The slot is moved toward the donor's sum, along the Jacobian lens fitted on these problems.",
    "random": "A control. The slot is moved in a random direction.",
}
Choice = tuple[str, int, float]  # arm, slot, strength


@dataclass(frozen=True)
class Edited(Trial):
    kind = "edit"
    split: str
    arm: str
    slot: int
    strength: float
    outcome: Outcome


def moves(
    materials: Materials, means: dict[str, Jacobians], pairs: Sequence[StoryPair], slots: Slots
) -> dict[str, Slots]:
    """For each arm, the edit of strength 1 for every pair and slot."""
    rows = materials.model.network.lm_head.weight

    def change(step: int) -> Float[Tensor, "batch spelling width"]:
        to = materials.spellings([pair.hybrid.values[step] for pair in pairs if pair.hybrid])
        return rows[to] - rows[materials.spellings([pair.recipient.values[step] for pair in pairs])]

    total, answer = change(0).mean(1), change(-1)[:, 1]  # an answer has the spaced spelling
    found = {f"{name}_jacobian": (total @ mean).transpose(0, 1) for name, mean in means.items()}
    found["embedding"] = total[:, None].expand_as(slots)
    found["final_answer"] = (answer @ means["native"]).transpose(0, 1)
    found["random"] = matched_noise(slots, [pair.number for pair in pairs], materials.settings.seed, "edit")
    return {arm: slots.norm(dim=-1, keepdim=True) * F.normalize(direction, dim=-1) for arm, direction in found.items()}


def edited(clean: Rollout, move: Slots, slot: int, strength: float) -> Rollout:
    return run_arm(clean, [Write(slot_site(slot), move[:, slot - 1], "add", strength)])


def search_table(validation: list[Row]) -> list[Row]:
    """Hybrid answers over all validation pairs, for each choice."""
    choices = group(validation, ["arm", "slot", "strength"])
    return [key | rate(len(select(rows, outcome="hybrid")), len(rows)) for key, rows in choices]


def choose(search: list[Row]) -> list[Row]:
    """Each arm's best choice. Ties go to the weaker edit, then to the earlier slot."""
    order = sorted(search, key=lambda row: (-row["count"], row["strength"], row["slot"]))
    return [select(order, arm=arm)[0] for arm in ARMS]


def measure(materials: Materials, run: Run) -> Trials:
    settings = materials.settings
    means, fitting = materials.lenses(run)

    def on(split: Split, count: int, choices: list[Choice]) -> list[Row]:
        pairs = conflict_pairs(split, count, settings.seed)

        def batch(rows: list[int]) -> Trials:
            runs = materials.pair_runs([pairs[row].problems for row in rows])
            toward = moves(materials, means, [pairs[row] for row in rows], slots_of(runs.recipient))
            yield from runs.solved if split == "test" else ()
            for arm, slot, strength in choices:
                changed = edited(runs.recipient, toward["random" if arm == "identity" else arm], slot, strength)
                if arm == "identity":
                    yield check_reproduces("an edit of strength 0 changes nothing", changed, runs.recipient)
                yield from (Edited(split, arm, slot, strength, outcome) for outcome in runs.outcomes(changed))

        return materials.in_batches(run, f"edit-{split}", [pair.recipient.problem for pair in pairs], batch, copies=2)

    grid = list(product(ARMS, range(1, materials.model.latents + 1), sorted(set(settings.edit.strengths))))
    validation = on("validation", settings.edit.validation_pairs, grid)
    chosen = [(row["arm"], row["slot"], row["strength"]) for row in choose(search_table(validation))]
    test = worst_checks(on("test", settings.pairs, [("identity", 1, 0.0), *chosen]))
    # In the whole study, the lens experiment has already reported the fit.
    return [Lenses.of(settings), *fitting, *validation, *test] if settings.experiment == "edit" else validation + test


def analyse(trials: list[Row]) -> Report:
    search, test = search_table(select(trials, split="validation")), select(trials, split="test")
    table = intervention_table(test, ["arm", "slot", "strength"])
    differences = difference_table(test, [], CONTRASTS, wanted="hybrid")
    hybrids = {row["arm"]: row for row in select(table, subset="jointly_correct", outcome="hybrid")}
    native, (subset, pairs) = hybrids["native_jacobian"], shown_subset(test)
    finding, answer = NO_PAIRS, "This run cannot say whether an edit of one slot changes the sum that the model uses."
    if native["total"]:
        others = ", ".join(f"{arm.replace('_', ' ')} {hybrids[arm]['count']}" for arm in ARMS[1:])
        answer = (
            "An edit of one slot along the Jacobian lens makes the model go on from another sum in "
            f"{percent(native['rate'])} of the pairs, against {percent(hybrids['random']['rate'])} for a random edit."
        )
        finding = (
            f"The native Jacobian edit gives the hybrid answer in {in_words(native)} jointly correct pairs ({others})."
        )
    text = (
        f"{finding} The hybrid answer is the donor's sum times the recipient's multiplier. Each arm's slot and "
        "strength gave the most hybrid answers on validation; the test pairs are new. Differences have Tango's score "
        f"intervals, with no correction for the {len(CONTRASTS)} comparisons. The figure shows {pairs}."
    )
    chosen = choose(search)
    if blind := [row["arm"] for row in chosen if not row["count"]]:
        text += (
            f" Validation saw no hybrid answer for {', '.join(blind)}, so there the weakest edit of slot 1 was tested."
        )
    tables = {"edits": table, "edit_differences": differences, "edit_choices": chosen, "edit_validation": search}
    drawn = {"edit": figures.outcome_bars(select(table, subset=subset), first="hybrid")}
    texts = {row["pair"]: questions_of(row) for row in select(trials, kind="solved")}
    groups = [
        TrialGroup(
            key["arm"], f"slot {key['slot']}", "recipient" if key["arm"] == "identity" else "hybrid", rows, texts
        )
        for key, rows in group(test, ["arm", "slot"])
    ]
    sections = [Section("Editing the sum", text, drawn, tables, answer, arms=MEANINGS, trials=groups)]
    for about in select(trials, kind="lenses"):
        sections.append(stability_section(trials, about["from_file"]))
    summary = {f"{arm}_edit_hybrid_rate": hybrids[arm]["rate"] for arm in ARMS}
    title = "Can one slot be edited so that the model goes on from another sum?"
    finding = " ".join([f"{answer}\n{finding}", *noise_sentences(trials)])
    edit = (
        "One slot of the recipient's run is edited, and the loop goes on. If the model then takes the donor's sum, it "
        "gives the hybrid answer: that sum times the recipient's multiplier."
    )
    labels = {row["arm"]: f"Slot {row['slot']}: {arm_meaning(row['arm'], MEANINGS)}" for row in table}
    opening = Opening(example=worked_pair(test, texts, edit, labels, "answer"))
    return Report(title, finding, summary, sections, select(table, subset=subset, outcome="hybrid"), opening)
