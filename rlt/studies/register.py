"""`study=register`: the published study, over many seeds and beside its controls."""

from collections import Counter

from rlt.mechanism.programs.interchange import CHECKED
from rlt.mechanism.programs.subject import REGISTER
from rlt.reporting.glossary import words
from rlt.reporting.opening import INTERCHANGE
from rlt.reporting.parts import Opening
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, select
from rlt.studies.spread import capable, checks, drawn, each_seed, failures, in_words, spread, trainings

# Donor answers of jointly correct pairs at length 16, for the two seeds of "What Coconut and a small RLT
# carry through their loops" (phenx.ai, 2026).
PUBLISHED = {
    "output_state": "512/512, 500/501",
    "decoder_kv": "0/512, 0/501",
    "output_state_and_kv": "512/512, 500/501",
    "encoder_memory": "0/512, 1/501",
    "all_encoder": "0/512, 1/501",
    "all_channels": "512/512, 501/501",
}
AXES = {"length": "length of the input", "step": "tokens read before the swap", "arm": "taken from the donor"}


def analyse(trials: list[Row]) -> Report:
    trained, tests = trainings(trials), select(trials, kind="accuracy")
    accuracy = spread(tests, ["condition", "length"])
    sections = [
        Section(
            "Accuracy by length",
            "The mean over all seeds, failures included; a band is the range over seeds.",
            {"accuracy": figures.lines(drawn(accuracy), "length", series="condition", ylabel="test accuracy", log="x")},
            {"accuracy_spread": accuracy, "accuracy": each_seed(tests, ["length"])},
        )
    ]
    swapped, probed = capable(trials, "rlt.intervene"), capable(trials, "rlt.probe")
    if swapped:
        sections.insert(0, _swaps(trials, swapped))
    if probed:
        sections += _readouts(probed)
    finding, headline = _finding(select(trials, kind="summary", command="rlt.intervene"), sections[0])
    summary = {f"donor_rate/{row['arm']}": row["mean_rate"] for row in headline}
    sections += [trained, checks(trials)]
    finding, opening = f"{finding} {failures(trained)}", Opening({"The method": f"{INTERCHANGE} {REGISTER}"})
    return Report("What carries the RLT's register?", finding, summary, sections, headline, opening)


def _finding(runs: list[Row], swaps: Section) -> tuple[str, list[Row]]:
    """About the first condition that was run."""
    if not runs:
        return "No interventions were run.", []
    name = runs[0]["condition"]
    seeds, passed = len(select(runs, condition=name)), select(runs, condition=name, passed_gate=True)
    if not passed:
        return f"No seed of {name} reached the required accuracy, so no conclusion is drawn about it.", []
    carrier, count = Counter(row["carrier"] for row in passed).most_common(1)[0]
    length = passed[0]["length"]
    headline = select(swaps.tables["swap_spread"], condition=name, length=length)
    arms = "; ".join(f"{row['arm']} {in_words(row)}" for row in headline if row["arm"] not in CHECKED)
    return (
        f"{carrier or 'No single arm'} carries the register in {count} of {seeds} seeds of {name}.\nThese are the "
        f"rates of donor answers at length {length}, as the mean and range over the {len(passed)} that reach the "
        f"required accuracy: {arms}."
    ), headline


def _swaps(trials: list[Row], swapped: list[Row]) -> Section:
    def of(kind: str, outcome: str, by: str) -> list[Row]:
        return spread(select(swapped, kind=kind, subset="jointly_correct", outcome=outcome), ["condition", by, "arm"])

    table = of("interventions", "donor", "length")
    positions = of("positions", "donor", "step")
    controls = of("controls", "recipient", "length")
    as_published = all(row.get("as_published", True) for row in select(swapped, condition="rlt"))
    for row in table:
        is_the_study = (row["condition"], row["length"]) == ("rlt", 16) and as_published
        row["published"] = PUBLISHED.get(row["arm"]) if is_the_study else None
    pictures = {
        "swaps": figures.heat_map(
            drawn(table), "length", "arm", panel="condition", label="donor answers", axis_labels=AXES
        )
    }
    if positions:
        pictures["positions"] = figures.heat_map(
            drawn(positions), "step", "arm", panel="condition", label="donor answers", axis_labels=AXES
        )
    text = (
        "The figures show the share of jointly correct pairs that give the donor's answer, as the mean over the "
        "seeds that reach the required accuracy. The controls count recipient answers instead. The table of each "
        "seed has every model, with counts and exact intervals."
    )
    every = each_seed(select(trials, kind="interventions"), ["length", "step", "arm", "subset", "outcome"])
    tables = {
        "swap_spread": table,
        "control_spread": controls,
        "position_spread": positions,
        "interventions": every,
    }
    return Section("Swaps", text, pictures, tables)


def _readouts(probed: list[Row]) -> list[Section]:
    rows = select(probed, kind="probes") + [row for row in select(probed, kind="lenses") if row["lens"] != "probe"]
    table = spread(rows, ["condition", "channel", "lens", "step"])
    curves = [row | {"panel": f"{row['condition']}: {words(row['channel'])}"} for row in drawn(table)]
    figure = figures.lines(
        curves, "step", series="lens", panel="panel", xlabel="tokens read", ylabel="register read correctly"
    )
    text = "The register at each step, read from held-out programs, over the seeds that reach the required accuracy."
    sections = [Section("Probes and lenses", text, {"readouts": figure}, {"readout_spread": table})]
    if searched := select(probed, kind="subspaces", split="test", subset="all", outcome="donor"):
        table = spread(searched, ["condition", "arm", "rank"])
        curves = [row for row in drawn(table) if row["arm"] != "full"]
        figure = figures.lines(
            curves, "rank", series="arm", panel="condition", xlabel="dimensions swapped", ylabel="donor answers"
        )
        ranks = [
            {key: row[key] for key in ("condition", "seed", "smallest_rank")} for row in select(probed, kind="summary")
        ]
        text = "Learned and random subspaces of the output, on test pairs. The smallest rank is chosen on validation."
        sections.append(Section("Subspaces", text, {"subspaces": figure}, {"subspace_spread": table, "ranks": ranks}))
    return sections
