"""`study=text`: whether an RLT that is trained on language uses its channels as the register model does."""

from collections.abc import Sequence
from statistics import fmean

from rlt.mechanism.programs.interchange import STUDY_ARMS
from rlt.mechanism.text.report import METHOD, TERMS, arms_in, by_cost, rise_figure
from rlt.reporting.glossary import listed, words
from rlt.reporting.parts import Opening
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select
from rlt.studies.spread import checks

SPREAD = "A mean is over the seeds, and its range covers the 95% interval of every seed."
OVER_SEEDS = {
    "low": "The lowest end of any seed's 95% interval.",
    "high": "The highest end of any seed's 95% interval.",
    "test_loss": "The loss on the test split, in nats for each token.",
}


def analyse(trials: list[Row]) -> Report:
    trainings = select(trials, kind="summary", command="rlt.train")
    losses = _over_seeds(select(trials, kind="loss", split="test"), ["condition"], "loss")
    totals = _over_seeds(select(trials, kind="total_rise"), ["condition", "arm"], "total_rise")
    curves = _over_seeds(select(trials, kind="rise"), ["condition", "arm", "distance"], "rise")
    figure = rise_figure(curves, panel="condition")
    shown = ("condition", "seed", "parameters", "steps", "examples", "validation_loss", "test_loss")
    sections = [
        Section(
            "The rise in loss after a swap",
            f"The distance counts the tokens read since the swap. Every model reads the same test passages. {SPREAD}",
            {"rise": figure},
            {"total_rise_spread": totals, "rise_spread": curves},
        ),
        Section(
            "Loss",
            f"The test loss is in nats a token. {SPREAD} Each run has its own folder and report under runs/.",
            tables={"loss_spread": losses, "trainings": [{key: row[key] for key in shown} for row in trainings]},
        ),
        checks(trials),
    ]
    headline = [row for row in totals if row["arm"] != "identity"]
    summary = {f"{row['condition']}/test_loss": row["loss"] for row in losses}
    summary |= {f"{row['condition']}/total_rise/{row['arm']}": row["total_rise"] for row in headline}
    sentences = [_sentence(row, select(totals, condition=row["condition"])) for row in losses]
    finding = "\n".join([_answer(totals), *sentences])
    return Report(
        "Which channels does a language model use?",
        finding,
        summary,
        sections,
        headline,
        Opening({"The method": METHOD}),
        terms=TERMS | OVER_SEEDS,
        arms=arms_in(totals),
    )


def _over_seeds(rows: list[Row], by: Sequence[str], value: str) -> list[Row]:
    table = []
    for key, seeds in group(rows, by):
        lows, highs = [row["low"] for row in seeds], [row["high"] for row in seeds]
        span = {"low": None, "high": None} if None in lows else {"low": min(lows), "high": max(highs)}
        table.append(key | {"seeds": len(seeds), value: fmean(row[value] for row in seeds)} | span)
    return table


def _answer(totals: list[Row]) -> str:
    """An arm that joins several channels would win by its size, so only single channels are compared."""
    clauses = []
    for key, rows in group(totals, ["condition"]):
        alone = [row for row in by_cost(rows) if len(STUDY_ARMS.get(row["arm"], ())) < 2]
        clauses += [f"the {words(row['arm'])} in {key['condition']}" for row in alone[:1]]
    return f"On average over the seeds, the channel whose swap raises the loss most is {listed(clauses)}."


def _sentence(loss: Row, totals: list[Row]) -> str:
    (everything,) = select(totals, arm="all_channels")
    each = listed([f"{row['total_rise']:.2f} for the {words(row['arm'])}" for row in by_cost(totals)])
    return (
        f"{loss['condition']} has a test loss of {loss['loss']:.3f} nats a token. Over the rest of a passage, a swap "
        f"costs {everything['total_rise']:.2f} nats for all channels together, and {each}."
    )
