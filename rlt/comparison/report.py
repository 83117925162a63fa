"""From the trials of a comparison to its report."""

from toolz import dissoc

from rlt.comparison import drawing, tables
from rlt.comparison.settings import View
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, cell, group, percent, select, shown_columns, without_kind

MOST_HEADLINE_ROWS = 48
# The rows to show, where the user names none: for each column, the first of these values that the table has.
USUAL: Row = {
    "outcome": ("donor_register", "donor", "recipient"),
    "subset": ("jointly_correct", "all"),
    "split": ("test",),
}
USUAL_IN: dict[str, Row] = {
    "edits": {"outcome": ("hybrid", "donor")},  # an edit of one of Coconut's operands aims at the hybrid answer
    "depth": {"subset": ("all",)},  # the jointly correct pairs are those that the last step solves
}
PAIRS = {"all": "all pairs", "jointly_correct": "the jointly correct pairs"}
TERMS = {
    "steps": "How many steps of the loop ran, or in a table of Coconut's accuracy, how many the problem has.",
    "value": "The intermediate value that was swapped or read.",
    "first": "The first slot that was swapped.",
    "last": "The last slot that was swapped.",
    "null_rate": "The same rate with the donors shuffled.",
    "p_value": "The share of those shuffles that do at least as well as the true donors.",
    "state": "The model's own answer so far.",
    "symbol": "The token that it reads next.",
    "true": "The next state, by the task's rules.",
    "extracted": "The model's commonest next answer.",
    "confirmed": "Whether writing the state into other inputs mostly gave that answer.",
}
MEANS = (
    "Each mean is that of the seeds' own rates, whose counts stand beside it and are never pooled. A seed with no "
    "cases is in no mean. Seeds below the required accuracy count in the mean of an accuracy, and have rows of their "
    "own in every other table; below_gate says how many a row has."
)


def has_measures(trials: list[Row]) -> bool:
    return any(row["kind"] == "rate" or row.get("losses") for row in trials)


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="comparison")
    if not has_measures(trials):
        raise ValueError(f"runs of {about['experiment']} have no rates to compare")
    runs = {row["run"]: row for row in select(trials, kind="compared")}
    spreads, counts, sites = {}, {}, {}
    for key, rates in group(select(trials, kind="rate"), ["table"]):
        name = key["table"]
        sites[name], counts[name] = tables.coordinates(rates), tables.each_run(rates, runs)
        spreads[name] = tables.over_seeds(counts[name], sites[name], mixed=name in tables.ACCURACIES)

    conditions, summaries = without_kind(trials, "condition"), tables.of_summaries(runs)
    view, sections, headline = View(**about["view"]), [], summaries
    widest = max(spreads, key=lambda name: len(group(spreads[name], ["condition"])), default=None)
    if shown := view.table or widest:
        if shown not in spreads:
            raise ValueError(f"these runs have no table of rates named {shown!r}; they have {', '.join(spreads)}")
        section, rows = _shown(shown, spreads[shown], sites[shown], view, conditions)
        sections, headline = [section], rows if len(rows) <= MOST_HEADLINE_ROWS else conditions
    if trained := [run for run in runs.values() if run["losses"]]:
        sections.append(Section("Training", "Each run has its own curve.", {"loss": drawing.losses(trained)}))

    text = "These tables have every setting in which the conditions differ, and the numbers in the runs' summaries."
    options = {name: f"The value of the option {name}." for name in about["differences"]}
    overview = {"conditions": conditions, "runs": tables.of_runs(runs), "summary_spread": summaries}
    sections.append(Section("Conditions and runs", text, tables=overview, terms=options))
    if spreads:
        means = {f"{name}_spread": rows for name, rows in spreads.items()}
        sections.append(Section("Every table, over seeds", MEANS, tables=means))
        sections.append(
            Section("Every table, run by run", "Each rate has its counts and its 95% interval.", tables=counts)
        )

    weak = {row["run"] for row in select(trials, kind="rate", below_gate=True)}
    summary = {"experiment": about["experiment"], "runs": len(runs), "conditions": len(conditions)}
    summary |= {"below_gate": len(select(runs.values(), passed_gate=False))}
    details = " ".join(filter(None, [_seeds(list(runs.values())), _gates(list(runs.values()), weak), sections[0].text]))
    answer = " ".join(filter(None, [_compared(summary, about["differences"]), sections[0].answer]))
    title, finding = f"How do these runs of {about['experiment']} compare?", f"{answer}\n{details}"
    return Report(title, finding, summary, sections, headline, terms=TERMS)


def _shown(
    name: str, spread: list[Row], sites: list[str], view: View, conditions: list[Row]
) -> tuple[Section, list[Row]]:
    """The figure with its rows, and those rows without the columns that its text gives."""
    rows, chosen = _narrowed(name, spread, view)
    label = f"{chosen['outcome']} answers" if "outcome" in chosen else "rate"
    free = [site for site in sites if site not in chosen]
    measure = "accuracy" if name in ("accuracy", "depth") else label
    figure, caption = drawing.rates(rows, free, measure)
    parts = [f"The figure shows the table {name}"]
    if "outcome" in chosen:
        parts.append(f"for {label}")
    if "subset" in chosen:
        parts.append(f"among {PAIRS[chosen['subset']]}")
    text = f"{', '.join(parts)}. {caption}"
    if absent := [one["condition"] for one in conditions if not select(rows, condition=one["condition"])]:
        text += f" It has nothing for: {'; '.join(absent)}."
    section = Section(
        "Over seeds", text, {"comparison": figure}, {"comparison": rows}, _widest_gap(rows, free, measure)
    )
    return section, [dissoc(row, *chosen) for row in rows]


def _widest_gap(rows: list[Row], sites: list[str], measure: str) -> str:
    """A description of the means, and no test: it picks the largest of many differences."""
    measured = [row for row in rows if row["seeds"] and (measure == "accuracy" or not row["below_gate"])]
    extremes = []
    for site, members in group(measured, sites) if sites else [({}, measured)]:
        if len(members) > 1:
            ordered = sorted(members, key=lambda row: row["mean_rate"])
            extremes.append((site, ordered[0], ordered[-1]))
    if not extremes:
        return ""
    site, least, most = max(extremes, key=lambda found: found[2]["mean_rate"] - found[1]["mean_rate"])
    if least["mean_rate"] == most["mean_rate"]:
        return f"Wherever they can be compared, their means ({measure}) are the same."
    where = ", ".join(f"{column} {cell(site, column)}" for column in shown_columns([site]) if site[column] is not None)
    return (
        f"Their means ({measure}) are furthest apart{f' at {where}' if where else ''}: {percent(most['mean_rate'])} "
        f"for {most['condition']}, and {percent(least['mean_rate'])} for {least['condition']}."
    )


def _narrowed(name: str, rows: list[Row], view: View) -> tuple[list[Row], Row]:
    """The rows of one outcome, subset and split, and which those are."""
    chosen = {}
    for column, usual in (USUAL | USUAL_IN.get(name, {})).items():
        held = list(dict.fromkeys(row[column] for row in rows if row.get(column)))
        asked = getattr(view, column, None)
        if asked and asked not in held:
            raise ValueError(f"the table {name} has no {column} {asked!r}; it has {', '.join(held) or 'none at all'}")
        with_cases = [value for value in usual if any(row["seeds"] for row in select(rows, **{column: value}))]
        if value := asked or next((value for value in (*with_cases, *usual) if value in held), None):
            rows, chosen[column] = select(rows, **{column: value}), value
    return rows, chosen


def _compared(summary: Row, differences: list[str]) -> str:
    sentence = f"This compares {_count(summary['runs'], 'run')} of {summary['experiment']}"
    sentence += f" in {_count(summary['conditions'], 'condition')}"
    return f"{sentence}, which differ in {', '.join(differences)}." if differences else f"{sentence}."


def _seeds(runs: list[Row]) -> str:
    """A range over draws of the pairs must not pass for one over trainings."""
    several = [(key["condition"], members) for key, members in group(runs, ["condition"]) if len(members) > 1]
    one_model = [
        label
        for label, members in several
        if not members[0]["is_training"] and len({run["training_seed"] for run in members}) == 1
    ]
    if not one_model:
        return "Each seed is a training of its own." if several else ""
    if len(one_model) == len(several):
        return "The seeds of a condition are the experiment's, on one model."
    return f"Each seed is a training of its own, except on the one model of: {'; '.join(one_model)}."


def _gates(runs: list[Row], weak: set[str]) -> str:
    def named(failing: list[Row]) -> str:
        return "; ".join(
            f"{key['condition']} ({len(members)} of {_count(len(select(runs, **key)), 'run')})"
            for key, members in group(failing, ["condition"])
        )

    sentences = []
    if failed := select(runs, passed_gate=False):
        sentences.append(f"These runs are below the required accuracy, and are marked so: {named(failed)}.")
    if partly := [run for run in select(runs, passed_gate=True) if run["run"] in weak]:
        sentences.append(
            "These are below the required accuracy at some length or in the control model, and are marked there: "
            f"{named(partly)}."
        )
    if ungated := select(runs, passed_gate=None):
        sentences.append(
            "These runs have no required accuracy."
            if ungated == runs
            else f"These have no required accuracy: {named(ungated)}."
        )
    return " ".join(sentences) or "Every run reached its required accuracy."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
