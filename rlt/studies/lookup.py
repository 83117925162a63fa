"""`study=lookup`: which channel carries the register, and which the table."""

from rlt.reporting.glossary import OUTCOMES
from rlt.reporting.opening import INTERCHANGE
from rlt.reporting.parts import Opening
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select
from rlt.studies.spread import capable, checks, each_seed, failures, in_words, spread, trainings

SHOWN = ("output_state", "decoder_kv", "encoder_memory", "all_encoder")


def analyse(trials: list[Row]) -> Report:
    trained, tests = trainings(trials), select(trials, kind="accuracy")
    rows = select(capable(trials, "rlt.intervene"), kind="crossed", subset="jointly_correct")
    table = spread(rows, ["condition", "length", "arm", "outcome"])
    headline = [
        max(members, key=lambda row: row["mean_rate"])
        for key, members in group(table, ["condition", "length", "arm"])
        if key["arm"] in SHOWN and members[0]["seeds"]
    ]
    sentences = [
        f"{key['condition']} (capable seeds: {key['seeds']}): "
        + "; ".join(f"{row['arm']} gives {OUTCOMES[row['outcome']]} in {in_words(row)}" for row in members)
        + "."
        for key, members in group(headline, ["condition", "seeds"])
    ]
    text = (
        "A donor differs in both register and table, so that four answers are distinct: the recipient's, the donor's, "
        "and those with only the donor's register or only its table. Bars are means over the seeds that reach the "
        "required accuracy, on jointly correct pairs. The table of each seed has every model."
    )
    bars = [row | {"rate": row["mean_rate"]} for row in table]
    every = each_seed(select(trials, kind="crossed"), ["length", "step", "arm", "subset", "outcome"])
    sections = [
        Section(
            "Register and table",
            text,
            {"crossed": figures.outcome_bars(bars, panel="condition", first=None)} if bars else {},
            {"crossed_spread": table, "crossed": every},
        ),
        Section(
            "Accuracy by length",
            "The means are over all seeds, also those whose training failed.",
            tables={
                "accuracy_spread": spread(tests, ["condition", "length"]),
                "accuracy": each_seed(tests, ["length"]),
            },
        ),
        trained,
        checks(trials),
    ]
    finding = "\n".join(
        [
            *(sentences or ["No model reached the required accuracy, so no conclusion is drawn."]),
            failures(trained),
        ]
    )
    summary = {f"{row['condition']}/{row['arm']}/{row['outcome']}": row["mean_rate"] for row in headline}
    title = "Which channel carries the register, and which the table?"
    return Report(title, finding, summary, sections, headline, Opening({"The method": INTERCHANGE}))
