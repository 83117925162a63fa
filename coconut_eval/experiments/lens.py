"""Can the intermediate sum be read from each slot: by a Jacobian lens, by direct unembedding, by a probe?

Each readout picks one of the 17 sums on test problems. Lenses and probes are fitted on calibration problems.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch

from coconut_eval import stories
from coconut_eval.families.codi import projector_of
from coconut_eval.settings import EvaluationSettings
from coconut_eval.study.materials import Materials
from rlt.causal.lenses import JacobianLens, Lens
from rlt.causal.probes import fit_probe, shuffled
from rlt.causal.rates import in_words, rate_table
from rlt.mechanism import lens_noise
from rlt.mechanism.bench import Trials
from rlt.mechanism.jacobians import Jacobians
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select, without_kind
from rlt.runs.run import Run
from rlt.runs.trials import Trial

SUMS = stories.SUMS


@dataclass(frozen=True)
class Lenses(Trial):
    kind = "lenses"
    from_file: bool
    shard: int
    shards: int

    @staticmethod
    def of(settings: EvaluationSettings) -> "Lenses":
        return Lenses(bool(settings.lens.data or settings.data), settings.lens.shard, settings.lens.shards)


@dataclass(frozen=True)
class Picked(Trial):
    kind: ClassVar[str] = "candidate"
    readout: str
    slot: int
    problem: int
    sum: int
    choice: int
    correct: bool


class PickedOnValidation(Picked):
    kind = "validation_candidate"


SCORED: dict[stories.Split, type[Picked]] = {"validation": PickedOnValidation, "test": Picked}


def measure(materials: Materials, run: Run) -> Trials:
    means, fitting = materials.lenses(run)
    read = run.stage("readouts", partial(_read, materials, means)) if materials.settings.lens.shards == 1 else []
    return [Lenses.of(materials.settings), *fitting, *read]


def _read(materials: Materials, means: dict[str, Jacobians]) -> Trials:
    told = {split: materials.told(split) for split in stories.WORDINGS}
    problems = {split: [story.problem for story in part] for split, part in told.items()}
    slots = {split: materials.slots(part) for split, part in problems.items()}
    outputs = slots
    if projector_of(materials.model.network) is not None:
        outputs = {split: materials.slots(problems[split], before_projector=True) for split in SCORED}
    sums = {split: [story.values[0] for story in part] for split, part in told.items()}
    labels = torch.tensor([SUMS.index(total) for total in sums["calibration"]])
    direct = partial(materials.candidate_scores, SUMS)
    for slot, fitted in enumerate(slots["calibration"].unbind(1)):
        readouts: dict[str, Lens] = {f"{name}_jacobian": JacobianLens(means[name][slot], direct) for name in means}
        readouts["direct"] = direct
        readouts["probe"] = fit_probe(fitted, labels, len(SUMS))
        readouts["shuffled_probe"] = fit_probe(fitted, shuffled(labels, materials.settings.seed), len(SUMS))
        for name, readout in readouts.items():
            read = outputs if name == "direct" else slots
            for split, trial in SCORED.items():
                choices = [SUMS[choice] for choice in readout(read[split][:, slot]).argmax(-1).tolist()]
                for problem, (total, choice) in enumerate(zip(sums[split], choices, strict=True)):
                    yield trial(name, slot + 1, problem, total, choice, choice == total)


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="lenses")
    if about["shards"] > 1:
        finding = (
            f"Shard {about['shard']} of {about['shards']} is fitted. Merge the shards' folders with lens.fits=[...]."
        )
        return Report("A shard of the Jacobian lenses", finding, {}, [])
    candidates = select(trials, kind="candidate")
    table = rate_table(candidates, ["readout", "slot"])
    validation = rate_table(select(trials, kind="validation_candidate"), ["readout", "slot"])
    # A run of format 1 may have no validation trials.
    chosen = [max(rows, key=lambda row: row["rate"]) for _, rows in group(validation or table, ["readout"])]
    best = {row["readout"]: select(table, readout=row["readout"], slot=row["slot"])[0] for row in chosen}
    commonest = max(len(rows) for _, rows in group(candidates, ["sum"])) / len(candidates)
    jacobians = [row for row in chosen if row["readout"].endswith("_jacobian")]
    better = max(jacobians, key=lambda row: row["rate"])
    lens = best[better["readout"]]
    finding = (
        f"Among {len(SUMS)} sums, the better Jacobian lens picks the right one in {in_words(lens)} at its best slot "
        f"({lens['slot']}), direct unembedding in {percent(best['direct']['rate'])} (slot "
        f"{best['direct']['slot']}) and a probe in {percent(best['probe']['rate'])} (slot "
        f"{best['probe']['slot']}); always naming the commonest sum gives {percent(commonest)}."
    )
    choice = "chosen on validation" if validation else "the best on test, which flatters them"
    text = f"{finding} The better lens and each best slot are {choice}. The table has every slot, on test problems."
    figure = figures.lines(table, "slot", series="readout", ylabel="sum read correctly")
    stability = stability_section(trials, about["from_file"])
    summary = {f"best_{name}_accuracy": row["rate"] for name, row in best.items()}
    tables = {"lens": table} | ({"lens_validation": validation} if validation else {})
    answer = (
        f"A probe reads the intermediate sum from a slot in {percent(best['probe']['rate'])} of the problems, and the "
        f"better Jacobian lens in {percent(lens['rate'])}."
    )
    sections = [Section("Reading the sum", text, {"lens": figure}, tables, answer), stability]
    finding = " ".join([f"{answer}\n{finding}", *noise_sentences(trials)])
    return Report("Can the intermediate sum be read from the slots?", finding, summary, sections, list(best.values()))


def noise_sentences(trials: list[Row]) -> list[str]:
    """For each lens whose largest fit is noisy, a sentence that says so."""
    found = []
    for key, rows in group(select(trials, kind="stability"), ["lens"]):
        prompts = rows[-1]["prompts"]
        disagreements = [row["disagreement"] for row in select(rows, prompts=prompts)]
        found.append(lens_noise.sentence(f"The {key['lens']} Jacobian lens", disagreements, "slots", prompts))
    return [sentence for sentence in found if sentence]


def stability_section(trials: list[Row], from_file: bool) -> Section:
    """How far the two halves of each fit agreed."""
    table = without_kind(trials, "stability")
    text = (
        "A fit doubles its prompts until, at every slot, the distance between the mean Jacobians of its "
        f"even and odd prompts is at most {table[0]['tolerance']:g} of the norm of their mean."
    )
    for key, rows in group(table, ["lens"]):
        last = select(rows, prompts=rows[-1]["prompts"])
        verdict = "is stable" if all(row["stable"] for row in last) else "is still not stable"
        worst = max(row["disagreement"] for row in last)
        text += f" The {key['lens']} lens {verdict} at {last[0]['prompts']} prompts (worst slot: {worst:.2f})."
    native = "questions of the given file" if from_file else "generated training stories, since no file was given"
    text += f" The native prompts are {native}; the task's are calibration problems."
    named = [row | {"lens": f"{row['lens']} lens", "prompts": f"{row['prompts']} prompts"} for row in table]
    figure = figures.lines(named, "slot", "disagreement", "prompts", "lens", ylabel="disagreement of the two halves")
    terms = {
        "lens": "Which prompts the lens was fitted on.",
        "tolerance": "The most disagreement that counts as stable.",
    }
    return Section("Are the lenses stable?", text, {"lens_stability": figure}, {"lens_stability": table}, terms=terms)
