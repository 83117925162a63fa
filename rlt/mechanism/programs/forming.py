"""`rlt.forming`: the swaps of `rlt.intervene`, on the same pairs, in every model that a training has kept."""

from functools import partial
from pathlib import Path

from tqdm import tqdm

from rlt.causal.checks import worst_checks
from rlt.causal.outcomes import intervention_table
from rlt.causal.rates import in_words, rate_table
from rlt.checkpoint import Checkpoint, load
from rlt.mechanism.programs.interchange import CHECKED, choose_arms, interchange
from rlt.mechanism.programs.pairs import draw_pairs, require_site
from rlt.mechanism.programs.subject import (
    experiment,
    failure_at,
    lengths_for,
    midpoint,
    open_subject,
    require_room_for_trials,
    require_room_to_run,
    require_size,
)
from rlt.options import FormingSettings
from rlt.runs import figures
from rlt.runs.files import Row, read_json
from rlt.runs.folders import KEPT
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, group, percent, select
from rlt.runs.run import Run
from rlt.runs.trials import as_rows

STATES = 3  # held at once: the recipient's, the donor's, and an arm's


def forming(settings: FormingSettings) -> Results:
    last = open_subject(settings, None)
    last.task.require_one_answer()
    kept, model = _kept_models(settings.checkpoint, last), last.looped()
    (length,) = lengths_for(last, [settings.length] if settings.length else None, [16])
    site, arms = settings.step or midpoint(model, length), choose_arms(model, settings.arms or model.channels, {})
    del arms["donor_replay"]
    require_site(site, length)
    require_size(settings.pairs, length)
    require_room_for_trials(settings.pairs * len(arms) * (len(kept) + 1), 2 * settings.pairs * length)
    require_room_to_run(model, min(settings.pairs, model.batch_size(length)), length, STATES)
    pairs = draw_pairs(last.task, settings.pairs, length, site, settings.seed).distinct()

    def swap(training_step: int) -> list[Row]:
        subject = load(kept[training_step], settings.device, settings.check_code) if training_step in kept else last
        rows = as_rows(interchange(subject.looped(), pairs, arms, settings.seed))
        return [row | {"training_step": training_step} if row["kind"] == "swap" else row for row in rows]

    def measure(run: Run) -> list[Row]:
        run.hashes["data"] = digest([digest(pairs.recipient), digest(pairs.donor)])
        trials = []
        for training_step in tqdm([*kept, last.about["training"]["steps"]], "swapping", disable=None, leave=False):
            trials += run.stage(f"after-{training_step}", partial(swap, training_step))
        return worst_checks(trials)

    weights = {"kept_weights": digest([read_json(folder / "model.json")["weights"] for folder in kept.values()])}
    return experiment("forming", settings, last, measure, analyse, weights)


def _kept_models(name: str, last: Checkpoint) -> dict[int, Path]:
    """The folder for each step before the training's last, in order."""
    training, kept = last.about["training"], {}
    for card in (Path(name).expanduser() / KEPT).glob("*/model.json"):
        theirs = read_json(card).get("training", {})
        if _options(theirs) != _options(training):
            raise ValueError(f"{card.parent} was kept by another training than the one in {name}; move it away")
        if theirs["steps"] < training["steps"]:
            kept[theirs["steps"]] = card.parent
    if not kept:
        raise ValueError(
            f"{name} has no models from before the end of its training. Train with "
            "`python -m rlt.train training.keep_every=25 out=FOLDER`, and give checkpoint=FOLDER"
        )
    return dict(sorted(kept.items()))


def _options(training: Row) -> str:
    """A training's command without its last option, the device, which may change when it resumes."""
    return (training.get("command") or "").rpartition(" device=")[0]


def analyse(trials: list[Row]) -> Report:
    (about,), swaps = select(trials, kind="subject"), select(trials, kind="swap")
    accuracy = rate_table(select(swaps, arm="identity"), ["length", "training_step"], "recipient_correct")
    table = intervention_table(swaps, ["arm", "training_step"])
    donor = select(table, subset="all", outcome="donor")
    by_arm = {key["arm"]: rows for key, rows in group(donor, ["arm"]) if key["arm"] not in CHECKED}
    formed = {arm: _holds_from(rows, [row["low"] > 0.5 for row in rows]) for arm, rows in by_arm.items()}
    capable = _holds_from(accuracy, [row["rate"] >= about["gate"] for row in accuracy])

    failure = failure_at(about, accuracy[-1])
    summary = {"length": accuracy[-1]["length"], "baseline_accuracy": accuracy[-1]["rate"], "gate": about["gate"]}
    summary |= {"passed_gate": not failure, "capable_from": capable}
    summary |= {f"formed_from/{arm}": None if failure else step for arm, step in formed.items()}
    finding = failure or _finding(accuracy, capable, about["gate"], by_arm, formed)

    drawn = [row for row in donor if row["arm"] != "all_channels"]  # which would hide the line of the carrier
    curves = [row | {"panel": "accuracy", "curve": "accuracy"} for row in accuracy]
    curves += [row | {"panel": "donor's answer after a swap", "curve": row["arm"]} for row in drawn]
    figure = figures.lines(curves, "training_step", series="curve", panel="panel", ylabel="share of pairs")
    text = (
        f"Every model gets the same pairs, and a swap after {swaps[0]['step']} tokens. The figure is over all pairs, "
        "since an early model solves few; the table also has the jointly correct ones. `identity` swaps nothing, so "
        "it shows how often the donor's answer comes out by mistake. The 95% intervals cover the choice of pairs at "
        "each step alone, and not the training's seed."
    )
    section = Section("The mechanism forming", text, {"forming": figure}, {"forming": table, "accuracy": accuracy})
    headline = [{"training_step": row["training_step"], "accuracy": row["rate"]} for row in accuracy]
    for arm, rows in by_arm.items():
        for line, row in zip(headline, rows, strict=True):
            line[arm] = row["rate"]
    return Report(f"How the mechanism of {about['checkpoint']} formed", finding, summary, [section], headline)


def _holds_from(rows: list[Row], holds: list[bool]) -> int | None:
    """The first training step from which a claim holds at every later one."""
    first = None
    for row, is_true in zip(reversed(rows), reversed(holds), strict=True):
        if not is_true:
            break
        first = row["training_step"]
    return first


def _finding(
    accuracy: list[Row], capable: int | None, gate: float, by_arm: dict[str, list[Row]], formed: dict[str, int | None]
) -> str:
    sentences = [
        f"Among {len(accuracy)} models of one training, accuracy at length {accuracy[-1]['length']} is at least "
        f"{percent(gate)} from step {capable:,} on."
    ]
    for arm, step in formed.items():
        if step is not None:
            sentences.append(
                f"Swapping {arm} gives the donor's answer in most pairs from step {step:,} on, and at the end in "
                f"{in_words(by_arm[arm][-1])}."
            )
    if others := [f"{arm} {percent(by_arm[arm][-1]['rate'])}" for arm, step in formed.items() if step is None]:
        sentences.append(f"These swaps are not shown to give it in most pairs at the end: {', '.join(others)}.")
    return " ".join(sentences)
