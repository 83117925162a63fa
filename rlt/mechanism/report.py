"""From the trials of `suite` to its report."""

from dataclasses import replace

from rlt.mechanism import baseline, depth, edit, exits, heads, lens, look, patch, probe, subspace, swaps, verdict
from rlt.mechanism.bench import by_alignment, shown_subset
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, select, without_kind

# What a plan of format 1 leaves unsaid, with what held for it.
FORMAT_1: Row = {"dtype": None, "gate": 0.5, "over": "depth", "step_name": "recurrence"}
CONCLUSIONS = ("follows", "memory", "memory_low", "memory_high", "smallest_rank")
CONCLUSIONS_BY_MODEL = ("handover", "heads")


def analyse(trials: list[Row]) -> Report:
    plan = FORMAT_1 | select(trials, kind="plan")[0]
    summary = {key: plan[key] for key in ("model", "control", "experiments", "recurrences")}
    if select(trials, kind="look"):
        section, numbers = look.section(trials)
        fits = {"jacobians": rows} if (rows := without_kind(trials, "jacobian")) else {}
        section = replace(section, tables=section.tables | fits)
        return Report(
            f"One prompt in {plan['model']}", section.text, summary | numbers, [section], section.tables["look"]
        )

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
    finding = sections[0].text.partition("\n")[0] if sections else notes

    failures = baseline.failures(trials, plan["gate"])
    summary |= {"gate": plan["gate"], "passed_gate": plan["model"] not in failures}
    for name in summary.keys() & CONCLUSIONS_BY_MODEL:
        summary[name] = {model: None if model in failures else found for model, found in summary[name].items()}
    if failures:
        caveat = "A model fails the capability gate, so for it this only describes the pairs."
        sections = [replace(section, text=f"{caveat} {section.text}") for section in sections]
        finding = " ".join([*failures.values(), *[finding] * (plan["model"] not in failures)])
    if plan["model"] in failures:
        summary |= dict.fromkeys(summary.keys() & CONCLUSIONS)
    sections.append(replace(pairs, text=f"{pairs.text}\n{notes}".strip()))
    title = f"What carries the answer in {plan['model']}?"
    return Report(title, f"{finding} {pairs.text}".strip(), summary, sections, _headline(trials, sections))


def _sections(trials: list[Row], plan: Row) -> list[tuple[Section, Row]]:
    """The first one gives the finding."""
    kinds, found = {row["kind"] for row in trials}, []
    # A loop over tokens has no middle step that all pairs share, and so no verdict.
    if {"injection", "state"} & set(plan["experiments"]) and "intervention" in kinds and plan["over"] != "tokens":
        found.append(verdict.section(trials, plan["step_name"]))
    if "intervention" in kinds:
        found += [(section, {}) for section in swaps.sections(trials, plan)]
    if "depth" in kinds:
        found.append(depth.section(trials, plan))
    if "exit" in kinds:
        found.append(exits.section(trials, plan))
    if "patch" in kinds:
        found.append(patch.section(trials, plan))
    if "head" in kinds:
        found.insert(len(found) - (plan["over"] != "depth"), heads.section(trials))
    if "probe" in kinds:
        section, numbers = probe.section(trials)
        found.append((replace(section, text=section.text + _position(plan, "the prompt's last position")), numbers))
    if "subspace" in kinds:
        section, numbers, sentence = subspace.section(trials)
        where = _position(plan, "the position that predicts the first token in which the answers differ")
        found.append((replace(section, text=f"{sentence} {section.text}{where}"), numbers))
    if "lens" in kinds:
        found.append(lens.section(trials, plan))
    if select(trials, kind="edit", split="test"):
        found.insert(0 if plan["experiments"] == ["edit"] else len(found), (edit.section(trials), {}))
    return found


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
