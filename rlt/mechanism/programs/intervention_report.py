"""From the trials of `rlt.intervene` to its tables, figures and finding."""

from itertools import combinations

from rlt.causal.outcomes import difference_table, intervention_table
from rlt.causal.rates import in_words, rate_table, too_few
from rlt.mechanism.programs.interchange import CHECKED
from rlt.mechanism.programs.subject import gate_failure
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, percent, select

SITE = ("length", "step", "arm")


def analyse(trials: list[Row]) -> Report:
    (about,), swaps = select(trials, kind="subject"), select(trials, kind="swap")
    tested = {
        row["arm"]: row["channels"] for row in select(trials, kind="arm", source="donor") if row["arm"] not in CHECKED
    }
    table = intervention_table(swaps, SITE)
    baseline = rate_table(select(swaps, arm="identity"), ["length"], "recipient_correct")
    main = baseline[(len(baseline) - 1) // 2]
    failure = gate_failure(about, main)
    subset = "all" if failure else "jointly_correct"
    pairs = "all pairs" if failure else "the jointly correct pairs"
    sections = [
        Section(
            "Whose answer comes out",
            "At the given step, an arm replaces some of the recipient's channels with those of a donor that "
            "has another register. The recipient's remaining tokens follow. A pair is jointly correct if the "
            f"model solves both the recipient's program and the mixed one. The figure shows {pairs}; the "
            "table also has exact 95% intervals.",
            {"interventions": figures.outcome_bars(select(table, subset=subset), panel="length")},
            {"interventions": table, "baseline": baseline},
        ),
        Section(
            "Differences between arms",
            "The difference in donor answers on the same pairs, with Tango's score interval (95%).",
            tables={"differences": difference_table(swaps, SITE[:2], combinations([*tested, "identity"], 2))},
        ),
    ]
    crossed = _crossed(swaps)
    if crossed:
        text = "The two hybrids take only the register, or only the table, from the donor. All four answers differ."
        figure = figures.outcome_bars(select(crossed, subset=subset), panel="length")
        sections.insert(0, Section("Register and table", text, {"crossed": figure}, {"crossed": crossed}))
    sections += _positions(select(trials, kind="position"), subset, pairs) + _controls(
        select(trials, kind="control"), subset
    )

    here = select(table, length=main["length"], subset=subset)
    summary = {
        "length": main["length"],
        "baseline_accuracy": main["rate"],
        "passed_gate": not failure,
        "carrier": None,
    }
    summary["gate"] = about["gate"]
    if failure:
        finding = failure
    elif crossed:
        finding = _crossed_finding(select(crossed, length=main["length"], subset=subset), tested)
    else:
        summary["carrier"], finding = _finding(select(here, outcome="donor"), tested)
    if not failure:
        finding = f"At length {main['length']}, {finding} Baseline accuracy is {in_words(main)}."
        for row in select(trials, kind="lag"):
            if row["tokens"]:
                finding += f" The site is inside a chunk, so output_state lacks the last {row['tokens']} tokens read."
        if weak := [str(row["length"]) for row in baseline if row["rate"] < about["gate"]]:
            finding += f" The model fails the gate at length {', '.join(weak)}, where no conclusion is drawn."
    summary |= {f"donor_rate/{row['arm']}": row["rate"] for row in select(here, outcome="donor")}
    headline = [{key: value for key, value in row.items() if key != "note"} for row in select(here, outcome="donor")]
    return Report(f"What carries the register in {about['checkpoint']}?", finding, summary, sections, headline)


def _finding(donor_rows: list[Row], tested: dict[str, list[str]]) -> tuple[str | None, str]:
    """An arm carries the register if its interval lies above one half. The one with fewest channels is named."""
    rows = {row["arm"]: row for row in donor_rows if row["arm"] in tested}
    enough = [arm for arm, row in rows.items() if row["total"] and row["low"] > 0.5]
    carrier = min(enough, key=lambda arm: (len(tested[arm]), -rows[arm]["rate"]), default=None)
    others = [arm for arm in rows if carrier is None or not set(tested[carrier]) <= set(tested[arm])]
    rest = ", ".join(f"{arm} {percent(rows[arm]['rate'])}" for arm in others)
    if carrier is None:
        return None, _no_carrier(rows)
    sentence = (
        f"{carrier} carries the register: swapping it gives the donor's answer in {in_words(rows[carrier])} "
        "of the jointly correct pairs."
    )
    return carrier, sentence + (f" The arms without it give: {rest}." if rest else "")


def _no_carrier(rows: dict[str, Row]) -> str:
    """Only the arms that ran are spoken of, and only as far as their intervals go."""
    if not rows:
        return "no arm was tested beside the controls."
    rates = ", ".join(f"{arm} {row['count']}/{row['total']}" for arm, row in rows.items())
    if any(map(too_few, rows.values())):
        return f"there are too few jointly correct pairs to name a carrier (donor answers: {rates})."
    if undecided := [arm for arm, row in rows.items() if row["high"] > 0.5]:
        return f"these pairs cannot tell whether {' or '.join(undecided)} moves most answers (donor answers: {rates})."
    if len(rows) == 1:
        return f"{', '.join(rows)} does not move most answers to the donor's ({rates}); no other arm was tested."
    return f"none of the arms tested moves most answers to the donor's ({rates})."


def _crossed(swaps: list[Row]) -> list[Row]:
    rows = [row | {"outcome": row["whose"]} for row in swaps if "whose" in row]
    return intervention_table(rows, SITE, ("recipient", "donor", "donor_register", "donor_table", "other"))


def _crossed_finding(rows: list[Row], tested: dict[str, list[str]]) -> str:
    def commonest(arm: str) -> str:
        row = max(select(rows, arm=arm), key=lambda row: row["count"])
        return f"{arm} gives {row['outcome']} ({row['count']}/{row['total']})"

    return f"the commonest answer of each arm is: {'; '.join(map(commonest, tested))}."


def _positions(trials: list[Row], subset: str, pairs: str) -> list[Section]:
    if not trials:
        return []
    table = intervention_table(trials, SITE)
    figure = figures.heat_map(select(table, subset=subset, outcome="donor"), "step", "arm", label="donor answers")
    text = f"Each channel after each token, at length {trials[0]['length']}, over {pairs}. Each step has its own pairs."
    return [Section("Every channel at every position", text, {"positions": figure}, {"positions": table})]


def _controls(trials: list[Row], subset: str) -> list[Section]:
    if not trials:
        return []
    table = intervention_table(trials, SITE, ("recipient", "other"))
    text = (
        "A same-register donor changes the prefix but not the value, so it should change nothing. The mean "
        "over calibration programs, and noise with the recipient's norm, remove what a channel holds."
    )
    figure = figures.outcome_bars(select(table, subset=subset))
    return [Section("Controls", text, {"controls": figure}, {"controls": table})]
