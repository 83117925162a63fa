"""From the trials of `suite` to its report."""

from collections.abc import Mapping
from dataclasses import replace

from toolz import groupby

from rlt.mechanism import (
    baseline,
    depth,
    edit,
    exits,
    heads,
    lens,
    lens_noise,
    look,
    patch,
    probe,
    subspace,
    swaps,
    verdict,
)
from rlt.mechanism.bench import by_alignment, shown_subset
from rlt.mechanism.opening import opening, pair_texts
from rlt.reporting.parts import PairText, TrialGroup
from rlt.reporting.sites import site_in_words
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select

# What a plan of format 1 leaves unsaid, with what held for it.
FORMAT_1: Row = {"dtype": None, "gate": 0.5, "over": "depth", "step_name": "recurrence"}
CONCLUSIONS = ("follows", "memory", "memory_low", "memory_high", "smallest_rank")
CONCLUSIONS_BY_MODEL = ("handover", "heads")
# For a run of one experiment. Any other asks the first of these.
QUESTIONS = {
    "swap": "What carries the answer in {model}?",
    "depth": "How does the answer of {model} form as its loop runs?",
    "patch": "Where does {model} use the difference between two prompts?",
    "probe": "Can a prompt's label be read from the state of {model}?",
    "lens": "From which step on can the answer be read in {model}?",
    "edit": "Does {model} use what a lens reads in it?",
    "subspace": "How many dimensions carry a prompt's label in {model}?",
}
CAVEAT = "A model falls short of the required accuracy, so for it this only describes the pairs."
TERMS = {
    "check": (
        "What must hold. Sites have their stored names here, in which recurrences count from 0. An onset is a step at "
        "which a swap is made."
    )
}
SPLITS = (
    "Whatever is fitted uses the calibration pairs, choices are made on the validation pairs, and results are on the "
    "test pairs. Intervals are over pairs, and do not cover how another training of the model would differ."
)
PATCH = "A patch gives the recipient the donor's values at one layer and some tokens, once."
OUTSIDE = "The prelude is the layers before the loop, and the coda those after it."
OVERWRITTEN = (
    "Later steps still reread the recipient's input, and can undo a patch inside the loop. So the map shows from where "
    "a patch reaches the output, which can be later than where the answer is first computed."
)


def analyse(trials: list[Row]) -> Report:
    plan = FORMAT_1 | select(trials, kind="plan")[0]
    summary = {key: plan[key] for key in ("model", "control", "experiments", "recurrences")}
    noise = lens_noise.sentences(select(trials, kind="jacobian"))
    if select(trials, kind="look"):
        return look.report(trials, plan, summary, noise)

    pairs, counts = baseline.section(trials)
    summary |= counts[plan["model"]] | {"by_model": counts}
    sections = []
    for section, numbers in _sections(trials, plan):
        sections.append(section)
        summary |= numbers
    if not select(trials, kind="intervention"):  # the controls are then the run's only interchange
        tables = {"interventions" if name == "controls" else name: rows for name, rows in pairs.tables.items()}
        pairs = replace(pairs, tables=tables)
    notes = " ".join(row["text"] for row in select(trials, kind="note"))
    answer, numbers_found = (sections[0].answer, sections[0].text.partition("\n")[0]) if sections else (notes, "")

    failures = baseline.failures(trials, plan["gate"])
    summary |= {"gate": plan["gate"], "passed_gate": plan["model"] not in failures}
    for name in summary.keys() & CONCLUSIONS_BY_MODEL:
        summary[name] = {model: None if model in failures else found for model, found in summary[name].items()}
    if failures:
        sections = [replace(section, answer="", text=f"{CAVEAT} {section.text}") for section in sections]
    if plan["model"] in failures:
        summary |= dict.fromkeys(summary.keys() & CONCLUSIONS)
        answer, numbers_found = failures.pop(plan["model"]), ""
    details = " ".join(filter(None, [*failures.values(), numbers_found, pairs.text]))
    if noise:
        details += f"\nOne caveat concerns only the results that use a lens. {' '.join(noise)}"
    sections.append(replace(pairs, text="\n".join(filter(None, [pairs.text, notes, SPLITS]))))
    question = QUESTIONS.get(" ".join(plan["experiments"]), QUESTIONS["swap"])
    title = question.format(model=f"the model \u201c{plan['model']}\u201d")
    arms = {row["arm"]: row["meaning"] for row in select(trials, kind="own_arm")}
    headline = _headline(trials, sections)
    finding, start = f"{answer}\n{details}", opening(trials, plan, arms)
    return Report(title, finding, summary, sections, headline, start, TERMS, arms, step_name=plan["step_name"])


def _sections(trials: list[Row], plan: Row) -> list[tuple[Section, Row]]:
    """The first one gives the finding: its answer, and the first paragraph of its text."""
    kinds, pairs, found = groupby("kind", trials), pair_texts(trials), []
    # A loop over tokens has no middle step that all pairs share, and so no verdict.
    if {"injection", "state"} & set(plan["experiments"]) and "intervention" in kinds and plan["over"] != "tokens":
        found.append(verdict.section(kinds["intervention"], plan["step_name"]))
    if "intervention" in kinds:
        found += [(section, {}) for section in swaps.sections(kinds["intervention"], plan, pairs)]
    if "depth" in kinds:
        found.append(depth.section([*kinds["depth"], *kinds.get("convergence", [])], plan))
    if "exit" in kinds:
        found.append(exits.section(kinds["exit"], plan))
    if "patch" in kinds:
        section, numbers = patch.section([*kinds["pair"], *kinds["patch"]], plan)
        text = f"{section.text}\n{_how_to_read_patches(kinds, plan)}"
        found.append((replace(section, text=text, trials=_patches(kinds["patch"], "position", plan, pairs)), numbers))
    if "head" in kinds:
        section, numbers = heads.section([*kinds["head"], *kinds.get("attention", [])], plan["step_name"])
        tested = [row for row in kinds["head"] if row["purpose"] == "map"]
        section = replace(section, trials=_patches(tested, "heads", plan, pairs))
        found.insert(len(found) - (plan["over"] != "depth"), (section, numbers))
    if "probe" in kinds:
        section, numbers = probe.section(kinds["probe"], plan)
        found.append((replace(section, text=section.text + _position(plan, "the prompt's last position")), numbers))
    if "subspace" in kinds:
        section, numbers, sentence = subspace.section(trials)
        where = _position(plan, "the position that predicts the first token in which the answers differ")
        found.append((replace(section, text=f"{sentence}\n{section.text}{where}"), numbers))
    if "lens" in kinds:
        found.append(lens.section([*kinds["lens"], *kinds.get("jacobian", [])], plan))
    if select(kinds.get("edit", []), split="test"):
        found.insert(
            0 if plan["experiments"] == ["edit"] else len(found),
            (edit.section(kinds["edit"], pairs, plan["step_name"]), {}),
        )
    return found


def _how_to_read_patches(kinds: Mapping[str, list[Row]], plan: Row) -> str:
    sentences = [PATCH]
    if any(row["site"].startswith(("prelude", "coda")) for row in kinds["patch"]):
        sentences.append(OUTSIDE)
    if plan["over"] == "depth" and any("reread" in loop["roles"].values() for loop in kinds.get("loop", [])):
        sentences.append(OVERWRITTEN)
    return " ".join(sentences)


def _patches(trials: list[Row], part: str, plan: Row, pairs: Mapping[int | str, PairText]) -> list[TrialGroup]:
    """For the trial browser, where the positions or heads that were patched stand for an arm."""
    groups = []
    for key, rows in group(trials, ["model", part, "site"]):
        arm = f"{part} {key[part]}" + (f" in {key['model']}" if plan["control"] else "")
        groups.append(TrialGroup(arm, site_in_words(key["site"], plan["step_name"]), "donor", rows, pairs))
    return groups


def _position(plan: Row, default: str) -> str:
    place = default if plan["position"] is None else f"position {plan['position']} of the prompt"
    return f" The state is taken at {place}." if plan["over"] == "depth" and not plan["grid"] else ""


def _headline(trials: list[Row], sections: list[Section]) -> list[Row]:
    tables = {name: rows for section in sections for name, rows in section.tables.items()}
    if "memory" in tables:
        return tables["memory"]
    if swapped := select(trials, kind="intervention"):
        return swaps.middle_rows(tables["interventions"], shown_subset(by_alignment(swapped)[0])[0])
    return tables.get("chosen_heads", tables["jointly_correct"])
