"""From the trials of `rlt.intervene` to its report."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

from toolz import dissoc, groupby

from rlt.causal.outcomes import difference_table, intervention_table
from rlt.causal.rates import in_words, rate_table
from rlt.mechanism.described import arm_meaning
from rlt.mechanism.programs.interchange import CHECKED
from rlt.mechanism.programs.intervention_finding import commonest, named, of_one_value, of_two_values
from rlt.mechanism.programs.pair_texts import SWAP_MARK, pairs_at
from rlt.mechanism.programs.subject import REGISTER, failure_at
from rlt.options import Arm
from rlt.reporting.diagram import Effect
from rlt.reporting.glossary import counted, listed, words
from rlt.reporting.opening import INTERCHANGE, opening_of, worked_pair
from rlt.reporting.parts import Opening, TrialGroup
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select, without_kind

SITE = ("length", "step", "arm")
CROSSED = ("recipient", "donor", "donor_register", "donor_table", "other")
MOVED = ("donor", "donor_register", "donor_table")  # the answers that owe something to the donor
TERMS = {
    "step": "How many tokens the model had read when the swap was made, counted as the length is.",
    "check": "What must hold. The mixed program is the donor's input: its own beginning, then the recipient's end.",
}
HYBRIDS = (
    "Here the donor has another table as well, so a piece that carries only one of the two gives a hybrid: the answer "
    "with the donor's register and the recipient's table, or the reverse. Pairs are drawn so that all four answers "
    "differ. If the table is given before the operations, counts of tokens leave it out."
)
ONLY_WHOLE = (
    "The donor's answer needs both its register and its table, so an arm that moves only one of them counts as 0 "
    "here. The section \u201cRegister and table\u201d shows those arms' effect."
)
PAIRS = {"all": "all pairs", "jointly_correct": "the jointly correct pairs"}
DONOR_RATE = "pairs that give the donor's answer"


def analyse(trials: list[Row]) -> Report:
    kinds = groupby("kind", trials)
    (about,), swaps, texts = kinds["subject"], kinds["swap"], kinds.get("pair_texts", [])
    arms = {row.pop("arm"): Arm(**row) for row in without_kind(kinds["arm"], "arm")}
    tested = {name: arm for name, arm in arms.items() if arm.source == "donor" and name not in CHECKED}
    table, crossed = intervention_table(swaps, SITE), _crossed(swaps)
    baseline = rate_table(select(swaps, arm="identity"), ["length"], "recipient_correct")
    main = baseline[(len(baseline) - 1) // 2]
    failure = failure_at(about, main)
    subset = "all" if failure else "jointly_correct"

    sections = [_main_section(table, baseline, subset, _groups(swaps, texts, arms)), _differences(swaps, tested)]
    if crossed:
        sections = [replace(section, text=f"{ONLY_WHOLE}\n{section.text}") for section in sections]
        sections.insert(0, _crossed_section(crossed, subset))
    if swept := kinds.get("position"):
        sections.append(_positions(swept, subset, _groups(swept, texts, arms, is_swept=True)))
    if controls := kinds.get("control"):
        sections.append(_controls(controls, subset, _groups(controls, texts, arms)))

    here = select(table, length=main["length"], subset=subset)
    summary = {"length": main["length"], "baseline_accuracy": main["rate"], "passed_gate": not failure}
    summary |= {"carrier": None, "gate": about["gate"]}
    if failure:
        finding = failure
    else:
        found = of_one_value(select(here, outcome="donor"), tested)
        if crossed:
            found = of_two_values(select(crossed, length=main["length"], subset=subset), tested)
        summary["carrier"] = found.carrier
        accuracy = f"With nothing swapped, the model solves {in_words(main)} of the recipients."
        remarks = _remarks(kinds, here, arms, baseline)
        finding = " ".join([f"{found.answer}\nAt length {main['length']}, {found.numbers}", accuracy, *remarks])
    summary |= {f"donor_rate/{row['arm']}": row["rate"] for row in select(here, outcome="donor")}
    headline = select(here, outcome="donor")
    if crossed:
        by_arm = groupby("arm", select(crossed, length=main["length"], subset=subset))
        headline = [commonest(rows) for rows in by_arm.values()]
    headline = [dissoc(row, "note") for row in headline]

    meanings = {name: arm_meaning(arm) for name, arm in arms.items() if name not in CHECKED}
    for loop in kinds.get("loop", []):
        meanings |= {name: arm_meaning(Arm(channels=(name,))) for name in loop["roles"] if name not in meanings}
    title = f"Where does the model \u201c{about['checkpoint']}\u201d keep the value that it is computing?"
    opening = _opening(kinds, arms, meanings, main["length"], subset)
    return Report(title, finding, summary, sections, headline, opening, TERMS, meanings)


def _remarks(
    kinds: Mapping[str, list[Row]], here: list[Row], arms: Mapping[str, Arm], baseline: list[Row]
) -> list[str]:
    remarks = []
    for row in select(here, outcome="recipient"):
        if (arm := arms[row["arm"]]).source != "donor":
            subject = f"The arm {named(row['arm'], arm)}, whose source is {arm.source},"
            remarks.append(f"{subject} keeps the recipient's answer in {in_words(row)}.")
    for row in kinds.get("lag", []):
        if row["tokens"]:
            remarks.append(f"The site is inside a chunk, so output_state lacks the last {row['tokens']} tokens read.")
    if weak := [str(row["length"]) for row in baseline if row["rate"] < kinds["subject"][0]["gate"]]:
        remarks.append(
            f"The model falls short of the required accuracy at length {', '.join(weak)}, where no conclusion is drawn."
        )
    return remarks


def _opening(
    kinds: Mapping[str, list[Row]], arms: Mapping[str, Arm], meanings: Mapping[str, str], length: int, subset: str
) -> Opening:
    swaps = _by_hybrid(select(kinds["swap"], length=length))
    step = swaps[0]["step"]
    swap = (
        f"The model reads the recipient up to the mark {SWAP_MARK}. There, a part of its state is replaced by what it "
        "holds at the same place when it reads the donor. Then it reads the rest, which both inputs share."
    )
    labels = {"identity": "Nothing is swapped."} | {name: meanings[name] for name in arms if name not in CHECKED}
    labels["all_channels"] = "Every channel is replaced by the donor's."
    example = worked_pair(swaps, pairs_at(kinds.get("pair_texts", []), length, step), swap, labels, "answer")

    # A channel that no arm swaps alone is in the sweep, under its own name.
    swept = groupby("arm", _by_hybrid(select(kinds.get("position", []), step=step)))
    alone = {name: rows for name, rows in swept.items() if name not in arms}
    only_swept = dict.fromkeys(alone)
    for name, rows in groupby("arm", swaps).items():
        arm = arms[name]
        if len(arm.channels) == 1 and arm.source == "donor" and not arm.narrowing:
            alone[arm.channels[0]] = rows
            only_swept.pop(arm.channels[0], None)
    effects = {channel: _effect(rows, subset) for channel, rows in alone.items()}
    where = f"after {step} of {counted(length, 'token')} and over {PAIRS[subset]}"
    described = [*kinds.get("described", []), *kinds.get("loop", [])]
    method = f"{INTERCHANGE} {REGISTER}"
    if _has_hybrids(swaps):
        method += f" {HYBRIDS}"
        where += ". Moving it to a hybrid counts too, and each number is for the commonest such answer"
    if only_swept:
        names = listed([words(name) for name in only_swept])
        where += f". For the {names}, the pairs are those of \u201cEvery channel at every position\u201d"
    return opening_of(described, method, example, effects, where)


def _effect(trials: list[Row], subset: str) -> Effect:
    """The commonest of the answers that owe something to the donor."""
    row = commonest(select(intervention_table(trials, ["arm"], MOVED), subset=subset))
    return Effect(row, row["outcome"])


def _has_hybrids(swaps: list[Row]) -> bool:
    return any(row.get("whose") for row in swaps)


def _by_hybrid(swaps: list[Row]) -> list[Row]:
    """The same trials, with each hybrid as an outcome of its own."""
    return [row | {"outcome": row["whose"]} if row.get("whose") else row for row in swaps]


def _groups(trials: list[Row], texts: list[Row], arms: Mapping[str, Arm], is_swept: bool = False) -> list[TrialGroup]:
    groups = []
    for site, members in group(trials, SITE[:2]):
        pairs = pairs_at(texts, site["length"], site["step"], is_swept)
        step = f"after {site['step']} of {counted(site['length'], 'token')}"
        for name, rows in groupby("arm", _by_hybrid(members)).items():
            keeps = (
                name == "identity" or rows[0]["kind"] == "control" or (name in arms and arms[name].source != "donor")
            )
            outcomes = [row["outcome"] for row in rows]
            wanted = "recipient" if keeps else max(MOVED, key=outcomes.count)
            groups.append(TrialGroup(name, step, wanted, rows, pairs))
    return sorted(groups, key=lambda one: one.arm in CHECKED)


def _main_section(table: list[Row], baseline: list[Row], subset: str, groups: list[TrialGroup]) -> Section:
    text = (
        f"Each bar is the share of {PAIRS[subset]} in which an arm gives the donor's answer, with its exact 95% "
        "interval and its counts. The donor always has another register than the recipient at the swap. The table "
        "interventions counts every outcome, and baseline counts the recipients that the model solves unchanged."
    )
    rows = [
        row | {"inputs": f"inputs of {row['length']} tokens"} for row in select(table, subset=subset, outcome="donor")
    ]
    rows.sort(key=lambda row: row["arm"] in CHECKED)
    figure = figures.rate_bars(rows, f"{DONOR_RATE}, with 95% interval", series="inputs")
    figure.panels[0].set_ylabel("taken from the donor")
    tables = {"interventions": table, "baseline": baseline}
    return Section("Whose answer comes out", text, {"interventions": figure}, tables, trials=groups)


def _differences(swaps: list[Row], tested: Mapping[str, Arm]) -> Section:
    table = difference_table(swaps, SITE[:2], combinations([*tested, "identity"], 2))
    text = (
        "Each row says how much more often one arm gives the donor's answer than another does on the same pairs. The "
        "interval is Tango's score interval."
    )
    return Section("Differences between arms", text, tables={"differences": table})


def _crossed(swaps: list[Row]) -> list[Row]:
    return intervention_table(_by_hybrid([row for row in swaps if row.get("whose")]), SITE, CROSSED)


def _crossed_section(crossed: list[Row], subset: str) -> Section:
    text = (
        "The donor differs in both its register and its table, so a swap can give four different answers: the "
        "recipient's, the donor's, and two hybrids that take only the register or only the table from the donor."
    )
    figure = figures.outcome_bars(select(crossed, subset=subset), panel="length", first=None)
    terms = {"outcome": "Whose answer is counted. donor_register and donor_table are the two hybrids."}
    return Section("Register and table", text, {"crossed": figure}, {"crossed": crossed}, terms=terms)


def _positions(trials: list[Row], subset: str, groups: list[TrialGroup]) -> Section:
    table = intervention_table(trials, SITE)
    labels = {"step": "tokens read before the swap", "arm": "taken from the donor"}
    if _has_hybrids(trials):
        rows = [row for row in select(_crossed(trials), subset=subset) if row["outcome"] in MOVED]
        rows.sort(key=lambda row: (row["outcome"] == "donor", row["arm"] in CHECKED, row["step"]))
        figure = figures.heat_map(rows, "step", "arm", panel="outcome", label="share of pairs", axis_labels=labels)
    else:
        rows = select(table, subset=subset, outcome="donor")
        rows.sort(key=lambda row: (row["arm"] in CHECKED, row["step"]))
        figure = figures.heat_map(rows, "step", "arm", label=DONOR_RATE, axis_labels=labels)
    text = (
        f"The same swaps are made after each token of inputs of length {trials[0]['length']}, with new pairs for each "
        f"place. The figure shows {PAIRS[subset]}."
    )
    return Section("Every channel at every position", text, {"positions": figure}, {"positions": table}, trials=groups)


def _controls(trials: list[Row], subset: str, groups: list[TrialGroup]) -> Section:
    table = intervention_table(trials, SITE, ("recipient", "other"))
    text = (
        "These arms test whether any change to a channel would alter the answer. A donor with other tokens but the "
        "same register, and the same correct answer, should leave the answer as it was. The channel's mean over other "
        "inputs, and noise of its own size, remove what it holds, so the answer is lost only if the model needs that "
        "channel. Even then, some answers stay right by chance."
    )
    rows = []
    for row in select(table, subset=subset, outcome="recipient"):
        channel, _, source = row["arm"].rpartition(": ")
        rows.append(row | {"channel": channel, "arm": source})
    figure = figures.rate_bars(rows, "pairs that keep the recipient's answer, with 95% interval", "channel", "arm")
    figure.panels[0].set_ylabel("channel replaced")
    kept = ", ".join(f"{words(row['channel'])} {percent(row['rate'])}" for row in select(rows, arm="mean"))
    answer = f"With a channel replaced by its mean, this share of the answers is kept: {kept}." if kept else ""
    return Section("Controls", text, {"controls": figure}, {"controls": table}, answer, trials=groups)
