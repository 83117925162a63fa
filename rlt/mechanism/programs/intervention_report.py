"""From the trials of `rlt.intervene` to its tables, figures and finding."""

from itertools import combinations

from rlt.causal.outcomes import difference_table, intervention_table
from rlt.causal.rates import in_words, rate_table, too_few
from rlt.mechanism.programs.interchange import CHECKED
from rlt.mechanism.programs.subject import failure_at
from rlt.options import Arm
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, percent, select, without_kind

SITE = ("length", "step", "arm")


def analyse(trials: list[Row]) -> Report:
    (about,), swaps = select(trials, kind="subject"), select(trials, kind="swap")
    arms = {row.pop("arm"): Arm(**row) for row in without_kind(trials, "arm")}
    tested = {name: arm for name, arm in arms.items() if arm.source == "donor" and name not in CHECKED}
    table = intervention_table(swaps, SITE)
    baseline = rate_table(select(swaps, arm="identity"), ["length"], "recipient_correct")
    main = baseline[(len(baseline) - 1) // 2]
    failure = failure_at(about, main)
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
    sections += _positions(select(trials, kind="position"), subset, pairs)
    sections += _controls(select(trials, kind="control"), subset)

    here = select(table, length=main["length"], subset=subset)
    summary = {"length": main["length"], "baseline_accuracy": main["rate"], "passed_gate": not failure}
    summary |= {"carrier": None, "gate": about["gate"]}
    if failure:
        finding = failure
    elif crossed:
        finding = _crossed_finding(select(crossed, length=main["length"], subset=subset), tested)
    else:
        summary["carrier"], finding = _finding(select(here, outcome="donor"), tested)
    if not failure:
        finding = f"At length {main['length']}, {finding} Baseline accuracy is {in_words(main)}."
        for row in select(here, outcome="recipient"):
            if (arm := arms[row["arm"]]).source != "donor":
                named = f"{_named(row['arm'], arm)}, whose source is {arm.source},"
                finding += f" The arm {named} keeps the recipient's answer in {in_words(row)}."
        for row in select(trials, kind="lag"):
            if row["tokens"]:
                finding += f" The site is inside a chunk, so output_state lacks the last {row['tokens']} tokens read."
        if weak := [str(row["length"]) for row in baseline if row["rate"] < about["gate"]]:
            finding += f" The model fails the gate at length {', '.join(weak)}, where no conclusion is drawn."
    summary |= {f"donor_rate/{row['arm']}": row["rate"] for row in select(here, outcome="donor")}
    headline = [{key: value for key, value in row.items() if key != "note"} for row in select(here, outcome="donor")]
    return Report(f"What carries the register in {about['checkpoint']}?", finding, summary, sections, headline)


def _named(name: str, arm: Arm) -> str:
    """A narrowed arm is never spoken of without its narrowing."""
    chosen = "; ".join(f"{axis} {', '.join(map(str, values))}" for axis, values in arm.narrowing.items())
    return f"{name} ({' and '.join(arm.channels)}, only {chosen})" if chosen else name


def _finding(donor_rows: list[Row], tested: dict[str, Arm]) -> tuple[str | None, str]:
    """An arm carries the register if its interval lies above one half.

    Of those, one with the fewest channels is named, and then the one that is narrowed along most axes.
    """
    rows = {row["arm"]: row for row in donor_rows if row["arm"] in tested}
    names = {name: _named(name, tested[name]) for name in rows}
    enough = [name for name, row in rows.items() if row["total"] and row["low"] > 0.5]
    if not enough:
        return None, _no_carrier({names[name]: row for name, row in rows.items()})
    carrier = min(
        enough, key=lambda name: (len(tested[name].channels), -len(tested[name].narrowing), -rows[name]["rate"])
    )
    sentence = (
        f"{names[carrier]} carries the register: swapping it gives the donor's answer in {in_words(rows[carrier])} "
        "of the jointly correct pairs."
    )
    without = [name for name in rows if not set(tested[carrier].channels) <= set(tested[name].channels)]
    parts = [name for name in rows if name not in (carrier, *without) and tested[name].narrowing]
    for opening, others in (("The arms without it", without), ("Other narrowed arms", parts)):
        if rates := ", ".join(f"{names[name]} {percent(rows[name]['rate'])}" for name in others):
            sentence += f" {opening} give: {rates}."
    return carrier, sentence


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
    rows = [row | {"outcome": row["whose"]} for row in swaps if row.get("whose")]
    return intervention_table(rows, SITE, ("recipient", "donor", "donor_register", "donor_table", "other"))


def _crossed_finding(rows: list[Row], tested: dict[str, Arm]) -> str:
    def commonest(arm: str) -> str:
        row = max(select(rows, arm=arm), key=lambda row: row["count"])
        return f"{_named(arm, tested[arm])} gives {row['outcome']} ({row['count']}/{row['total']})"

    if not tested:
        return _no_carrier({})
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
