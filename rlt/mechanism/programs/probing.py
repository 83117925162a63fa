"""`rlt.probe`: probes, lenses and the register's subspace."""

from tqdm import tqdm

from rlt.causal.checks import check_disjoint
from rlt.causal.rates import in_words, rate, rate_table
from rlt.checkpoint import Checkpoint
from rlt.mechanism import accuracy
from rlt.mechanism.programs import readouts, subspace
from rlt.mechanism.programs.pairs import first_occurrences, split_programs
from rlt.mechanism.programs.subject import (
    experiment,
    first_state,
    gate_failure,
    lengths_for,
    open_subject,
    require_channels,
    require_room_for_trials,
    require_room_to_run,
    require_size,
)
from rlt.models.recurrent import Recurrent
from rlt.options import ProbeSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, group, percent, select
from rlt.runs.run import Run

MOST_TOKENS = 2**19  # in each split, all of whose states are held at once: 1 GB for the default model


def probe(settings: ProbeSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    (length,), seed = (
        lengths_for(subject, [settings.length] if settings.length else None, [16]),
        settings.seed,
    )
    require_size(max(settings.fit_programs, settings.programs), length, MOST_TOKENS)
    require_room_to_run(subject, settings.fit_programs + settings.programs, length, states=2)
    require_room_for_trials(settings.programs * length)
    features = subject.model.features(first_state(subject))
    names = list(settings.channels or features)
    require_channels(subject, names, list(features))
    has_output = "output_state" in names
    has_readout = type(subject.model).readout is not Recurrent.readout
    if has_output and max(settings.ranks, default=0) > (width := features["output_state"].shape[1]):
        raise ValueError(f"ranks may not exceed {width}, the width of output_state")
    fit = split_programs(subject.task, settings.fit_programs, length, seed, "calibration")
    test = split_programs(subject.task, settings.programs, length, seed, "test")
    test = test[first_occurrences(test)]

    def read(run: Run) -> list[Row]:
        jacobians = None
        if has_output and has_readout and settings.lens_programs:
            lens = readouts.fit_jacobians(subject, fit[: settings.lens_programs])
            lens.save(run.folder / "lens.safetensors")
            jacobians = lens.mean
        steps = readouts.read(subject, fit, test, names, jacobians, seed)
        return [row for rows in tqdm(steps, "probing", length, disable=None, leave=False) for row in rows]

    def measure(run: Run) -> list[Row]:
        trials = accuracy.measure(subject, [length], settings.programs, seed, run)
        run.hashes["probe_data"] = digest([digest(fit), digest(test)])
        trials.append(check_disjoint(calibration=map(tuple, fit.tolist()), test=map(tuple, test.tolist())))
        trials += run.stage("readings", lambda: read(run))
        if has_output and settings.ranks:
            trials += run.stage("subspaces", lambda: subspace.measure(subject, length, settings, run))
        return trials

    return experiment("probe", settings, subject, measure, analyse)


def analyse(trials: list[Row]) -> Report:
    (about,), (baseline,) = (
        select(trials, kind="subject"),
        rate_table(select(trials, kind="program"), ["length"]),
    )
    table = []
    for site, rows in group(select(trials, kind="reading"), ["step"]):
        seen = {"prefixes_seen": sum(row["prefix_seen"] for row in rows)}
        for key in rows[0]["read"]:
            channel, lens = key.rsplit("/", 1)
            hits = sum(row["read"][key] == row["register"] for row in rows)
            table.append(site | {"channel": channel, "lens": lens} | rate(hits, len(rows)) | seen)
    probes = [row for row in table if row["lens"] in ("probe", "shuffled")]
    sections = [
        Section(
            "Probes",
            "A logistic regression for the register at each step, scored on programs that it was not fitted on, "
            "beside one fitted on shuffled labels. Where states form a few tight clusters, that control labels "
            "whole clusters at random, so it strays further from chance than its interval suggests. There are few "
            "short prefixes, so early steps can be read by recognising the prefix: prefixes_seen counts the test "
            "programs whose prefix the fit also had.",
            {"probes": figures.lines(probes, "step", series="lens", panel="channel", ylabel="register read")},
            {"probes": probes, "baseline": [baseline]},
        )
    ]
    if select(table, lens="jacobian"):
        lenses = [row for row in select(table, channel="output_state") if row["lens"] != "shuffled"]
        text = (
            "Three lenses on the output, scored on the register at that step. The Jacobian lens first maps the "
            "output to the last token's, by the mean Jacobian over calibration programs; at the last step it is "
            "the direct readout. A mean over suffixes that permute the register need not preserve it."
        )
        figure = figures.lines(lenses, "step", series="lens", ylabel="register read")
        sections.append(Section("Lenses", text, {"lenses": figure}, {"lenses": lenses}))

    last = select(table, step=baseline["length"])
    scores = {(row["channel"], row["lens"]): row for row in last}
    best, *others = sorted(select(last, lens="probe"), key=lambda row: -row["rate"])
    finding = (
        f"After {baseline['length']} tokens, a probe reads the register from {best['channel']} in {in_words(best)} of "
        f"held-out programs, against {percent(scores[best['channel'], 'shuffled']['rate'])} with shuffled labels"
        + "".join(f", {percent(row['rate'])} from {row['channel']}" for row in others)
        + "."
    )
    failure = gate_failure(about, baseline)
    summary = {"baseline_accuracy": baseline["rate"], "gate": about["gate"], "passed_gate": not failure}
    summary |= {f"{lens}/{channel}": row["rate"] for (channel, lens), row in scores.items()}
    if searched := select(trials, kind="subspace"):
        section, more, sentence = subspace.report(searched)
        sections.append(section)
        summary |= dict.fromkeys(more) if failure else more
        finding += f" {sentence}"
    return Report(f"Reading the register in {about['checkpoint']}", failure or finding, summary, sections, last)
