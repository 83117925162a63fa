"""From a run's trials to its report."""

from dataclasses import replace

from huginn_eval.experiments import baseline, depth, edit, headline, interchange, lens, patch
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, select


def analyse(trials: list[Row]) -> Report:
    kinds = {row["kind"] for row in trials}
    (plan,) = select(trials, kind="plan")
    pairs, counts = baseline.section(trials)
    summary = {key: plan[key] for key in ("model", "control", "experiments", "recurrences")}
    summary |= counts[plan["model"]] | {"by_model": counts}
    sections: list[Section] = []

    def add(section: Section, numbers: Row) -> None:
        sections.append(section)
        summary.update(numbers)

    if "intervention" in kinds:
        add(*headline.section(trials))
        sections += interchange.sections(trials)
    else:  # the controls are then the run's only interchange
        tables = {"interventions" if name == "controls" else name: rows for name, rows in pairs.tables.items()}
        pairs = replace(pairs, tables=tables)
    if "depth" in kinds:
        add(*depth.section(trials))
    if "patch" in kinds:
        add(*patch.section(trials))
    if "lens" in kinds:
        add(*lens.section(trials))
    if select(trials, kind="edit", split="test"):
        sections.append(edit.section(trials))
    notes = " ".join(row["text"] for row in select(trials, kind="note"))
    finding = " ".join(filter(None, [sections[0].text if sections else notes, pairs.text]))
    sections.append(replace(pairs, text=f"{pairs.text}\n{notes}".strip()))
    tables = {name: rows for section in sections for name, rows in section.tables.items()}
    title = f"What carries the answer in {plan['model']}?"
    return Report(title, finding, summary, sections, tables.get("memory", tables["jointly_correct"]))
