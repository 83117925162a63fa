"""The report of `rlt.swap_text`: how much each swap raises the loss, and for how long."""

from collections.abc import Sequence
from statistics import fmean

from rlt.causal.rates import mean_interval
from rlt.mechanism.bench import CLAIMS
from rlt.reporting.glossary import ARMS, listed, words
from rlt.reporting.opening import setting_of
from rlt.reporting.parts import Opening
from rlt.reporting.sheet import Sheet
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select, without_kind

STRETCHES = 20  # neighbouring passages are alike, so an interval draws whole stretches of the text
METHOD = (
    "A channel is a named part of what the model passes from one token to the next. The model reads the first part of "
    "a passage, is given a channel as that stood at the same place in a distant passage, and reads the rest of its "
    "own. The more it relied on that channel, the worse it now predicts, which shows as a rise in its loss."
)
TERMS = {
    "arm": "The channel that was taken from the other passage.",
    "distance": "How many tokens had been read since the swap.",
    "rise": "How much the swap raises the loss of the token at that distance, in nats.",
    "total_rise": "How much it raises the loss of all later tokens together, in nats.",
}


def analyse(trials: list[Row]) -> Report:
    (about,), (plan,) = select(trials, kind="subject"), select(trials, kind="plan")
    passages = without_kind(trials, "passage")
    curves, totals = [], []
    for key, rows in group(select(trials, kind="rise"), ["arm"]):
        stretches = [_stretch(row["pair"], len(rows)) for row in rows]
        totals.append(key | {"pairs": len(rows)} | _mean("total_rise", [row["total"] for row in rows], stretches))
        for index, distance in enumerate(plan["distances"]):
            rises = [row["rises"][index] for row in rows]
            curves.append(key | {"distance": distance} | _mean("rise", rises, stretches))
    loss = fmean(row["loss"] for row in passages)
    summary = {"pairs": len(passages), "length": plan["length"], "step": plan["step"], "loss": loss}
    summary |= {"held_out": plan["held_out"]} | {f"total_rise/{row['arm']}": row["total_rise"] for row in totals}
    text = (
        "The distance counts the tokens read since the swap. A band is a 95% interval, from a bootstrap over at most "
        f"{STRETCHES} stretches of the text."
    )
    figure = rise_figure(curves)
    tables = {"total_rise": totals, "rise": curves}
    sections = [Section("The rise in loss", text, {"rise": figure}, tables, terms=TERMS, arms=arms_in(totals))]
    title = f"What do the channels of {about['checkpoint']} carry through a text?"
    example = _example(passages[0], select(trials, kind="rise", pair=0), plan["step"])
    opening = Opening(setting_of(trials, METHOD) | {"An example": example})
    finding = f"{_answer(plan, totals)}\n{_details(plan, totals, loss)}"
    return Report(title, finding, summary, sections, totals, opening)


def rise_figure(curves: list[Row], panel: str | None = None) -> Sheet:
    drawn = [row for row in curves if row["arm"] != "identity"]
    return figures.lines(
        drawn,
        "distance",
        "rise",
        series="arm",
        panel=panel,
        xlabel="tokens read since the swap",
        ylabel="rise in loss (nats)",
        log="x",
        columns=2,
    )


def arms_in(rows: list[Row]) -> dict[str, str]:
    return {row["arm"]: ARMS.get(row["arm"], "This channel is taken from the other passage.") for row in rows}


def _stretch(pair: int, pairs: int) -> int:
    """Two passages that are each other's donors fall in one stretch."""
    half = pairs // 2
    return pair % half * STRETCHES // half


def _mean(name: str, values: Sequence[float], stretches: Sequence[int]) -> Row:
    low, high = mean_interval(values, stretches)
    return {name: fmean(values), "low": low, "high": high}


def by_cost(totals: list[Row]) -> list[Row]:
    """The arms that are no controls, with the costliest first."""
    return sorted((row for row in totals if row["arm"] not in CLAIMS), key=lambda row: -row["total_rise"])


def _answer(plan: Row, totals: list[Row]) -> str:
    alone = [row for row in by_cost(totals) if plan["arms"][row["arm"]] == [row["arm"]]]
    if not alone:
        return "No whole channel was swapped alone."
    first, *others = alone
    if first["low"] <= 0:
        return "No channel clearly raises the loss when it is swapped alone."
    close = [row for row in others if row["high"] >= first["low"]]
    names = listed([f"the {words(row['arm'])}" for row in (first, *close)], "or")
    if not others:
        return f"The model predicts worse after a swap of {names}."
    return f"Of the channels that were swapped alone, the model depends most on {names}."


def _details(plan: Row, totals: list[Row], loss: float) -> str:
    (everything,) = select(totals, arm="all_channels")
    sentences = [
        f"Swapping every channel raises the loss of the next {plan['length'] - 1 - plan['step']} tokens by "
        f"{_in_words(everything)} in all. With no swap, their loss is {loss:.3f} nats a token.",
        *(f"Swapping the {words(row['arm'])} costs {_in_words(row)}." for row in by_cost(totals)),
    ]
    if plan["held_out"]:
        sentences.append(f"The {everything['pairs']} passages are from the training's test split.")
    else:
        sentences.append(
            f"The {everything['pairs']} passages are from the whole of the given text, since the checkpoint does not "
            "list it among its training's files."
        )
    return " ".join(sentences)


def _example(passage: Row, rises: list[Row], step: int) -> str:
    """The first pair, whatever came of it."""
    costs = listed([f"{row['total']:.2f} for {words(row['arm'])}" for row in rises if row["arm"] != "identity"])
    return (
        f"The first passage's first {step} tokens end in {passage['before']!r}, and its donor's in "
        f"{passage['donor']!r}. After the swap, the model reads on from {passage['after']!r}. In nats, the loss of the "
        f"rest of this passage rises by {costs}."
    )


def _in_words(row: Row) -> str:
    return f"{row['total_rise']:.2f} nats (95% interval {row['low']:.2f} to {row['high']:.2f})"
