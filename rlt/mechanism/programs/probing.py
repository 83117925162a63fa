"""`rlt.probe`: probes, lenses, the register's subspace, and the automaton."""

from toolz import dissoc
from tqdm import tqdm

from rlt.causal.checks import check_disjoint
from rlt.causal.rates import in_words, rate
from rlt.checkpoint import Checkpoint
from rlt.engine.cases import Case
from rlt.engine.pairs import SPLITS, Pair
from rlt.mechanism import accuracy, lens_noise, subspace
from rlt.mechanism.bench import Bench, Trials
from rlt.mechanism.programs import automaton, readouts
from rlt.mechanism.programs.pairs import Pairs, first_occurrences, split_pairs, split_programs
from rlt.mechanism.programs.subject import (
    REGISTER,
    experiment,
    failure_at,
    lengths_for,
    midpoint,
    open_subject,
    require_channels,
    require_room_for_trials,
    require_room_to_run,
    require_size,
)
from rlt.mechanism.settings import SubspaceSettings
from rlt.options import ProbeSettings
from rlt.reporting import glossary
from rlt.reporting.opening import setting_of
from rlt.reporting.parts import Opening
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, group, percent, select, without_kind
from rlt.runs.run import Run
from rlt.runs.trials import Trial
from rlt.token_loop import OUTPUT, TokenLoop

MOST_TOKENS = 2**19  # in each split, all of whose states are held at once: 1 GB for the default model
DESCENT_BATCH = 64  # pairs, in the search for a subspace
AXES: Row = {"xlabel": "tokens read", "ylabel": "register read correctly"}
METHOD = (
    f"{REGISTER} A channel is a named part of the model's state. A probe is a linear classifier that is fitted to read "
    "the register from a channel, and a lens reads it with the model's own output layer. That a value can be read does "
    "not show that the model uses it. The sections on the subspace and the automaton test that, by giving one input's "
    "run (the recipient) a part of the state from another's (the donor), and seeing whose answer comes out."
)


def probe(settings: ProbeSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    subject.task.require_one_answer()
    model, seed = subject.looped(), settings.seed
    (length,) = lengths_for(subject, [settings.length] if settings.length else None, [16])
    require_size(max(settings.fit_programs, settings.programs), length, MOST_TOKENS)
    require_room_to_run(model, settings.fit_programs + settings.programs, length, states=2)
    require_room_for_trials(settings.programs * length)
    features = subject.model.features(model.sample)
    names = list(settings.channels or features)
    require_channels(subject, names, features)
    has_output = model.output == OUTPUT and OUTPUT in names
    if has_output and max(settings.ranks, default=0) > (width := features[OUTPUT].shape[1]):
        raise ValueError(f"ranks may not exceed {width}, the width of {OUTPUT}")
    fit = split_programs(subject.task, settings.fit_programs, length, seed, "calibration")
    test = split_programs(subject.task, settings.programs, length, seed, "test")
    test = test[first_occurrences(test)]

    def read(bench: Bench) -> Trials:
        jacobians = None
        trials: list[Trial] = []
        if has_output and model.offers("unembed") and settings.lens_programs:
            lens, agreement = readouts.fit_jacobians(model, bench, fit[: settings.lens_programs])
            trials += agreement
            lens.save(bench.run.folder / "lens.safetensors")
            jacobians = lens.mean
        steps = readouts.read(model, fit, test, names, jacobians, seed)
        for readings in tqdm(steps, "probing", length, disable=None, leave=False):
            trials += readings
        return trials

    def measure(run: Run) -> Trials:
        labels = [model.state_label(model.step_after(step)) for step in range(1, length + 1)]
        bench = Bench(model, subject.name, run, DESCENT_BATCH, labels)
        trials = accuracy.measure(subject, [length], settings.programs, seed, run)
        run.hashes["probe_data"] = digest([digest(fit), digest(test)])
        trials.append(check_disjoint(calibration=map(tuple, fit.tolist()), test=map(tuple, test.tolist())))
        trials += run.stage("readings", lambda: read(bench))
        if has_output and settings.ranks:
            trials += _subspaces(subject, model, bench, length, settings)
        if not settings.channels or model.output in names:
            trials += run.stage("automaton", lambda: automaton.measure(model, fit, test))
        return trials

    return experiment("probe", settings, subject, measure, analyse)


def _subspaces(subject: Checkpoint, model: TokenLoop, bench: Bench, length: int, settings: ProbeSettings) -> list[Row]:
    step, counts = midpoint(model, length), (settings.fit_programs, settings.programs, settings.programs)
    pairs = {
        split: split_pairs(subject.task, count, length, step, settings.seed, split).distinct()
        for split, count in zip(SPLITS, counts, strict=True)
    }
    check = check_disjoint(**{f"{split} recipients": map(tuple, pairs[split].recipient.tolist()) for split in SPLITS})
    cases = [case for split in SPLITS for case in _cases(subject, pairs[split], split)]
    search = SubspaceSettings(step=model.step_after(step), ranks=settings.ranks, descent=settings.subspace_steps)
    trials = subspace.measure(bench, cases, search, settings.seed)
    for trial in trials:
        trial["step"] = step  # this command counts neither the start token nor a preamble
    return [check, *trials]


def _cases(subject: Checkpoint, pairs: Pairs, split: str) -> list[Case]:
    """The donor's token is the answer when the register, and nothing else, is the donor's."""
    task, expected, cases = subject.task, pairs.expected(), []
    wanted = zip(
        expected["recipient"].tolist(), expected.get("donor_register", expected["donor"]).tolist(), strict=True
    )
    jointly = [False] * len(pairs.ids)  # no trial is of a calibration pair
    if split != "calibration":
        solved = [subject.answer(getattr(pairs, side)) == expected[side] for side in ("recipient", "donor")]
        jointly = (solved[0] & solved[1]).tolist()
    recipients, donors = (map(tuple, task.tokens(programs).tolist()) for programs in (pairs.recipient, pairs.donor))
    for seed, recipient, donor, both, tokens in zip(
        pairs.ids.tolist(), recipients, donors, jointly, wanted, strict=True
    ):
        pair = Pair(task.text(recipient[1:]), str(tokens[0]), task.text(donor[1:]), str(tokens[1]), split=split)
        cases.append(Case(pair, recipient, donor, seed, both, tokens=tokens))
    return cases


def analyse(trials: list[Row]) -> Report:
    (about,), (baseline,) = select(trials, kind="subject"), accuracy.table(trials)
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
            "Each probe is a logistic regression for the register at one step, and is scored on programs that it was "
            "not fitted on. Its control is a probe that was fitted on shuffled labels. Where states form a few tight "
            "clusters, that control labels whole clusters at random, so it strays further from chance than its "
            "interval suggests. There are few short prefixes, so early steps can be read by recognising the prefix: "
            "prefixes_seen counts the test programs whose prefix the fit also had.",
            {"probes": figures.lines(probes, "step", series="lens", panel="channel", **AXES)},
            {"probes": probes, "baseline": [baseline]},
        )
    ]
    fits = without_kind(trials, "jacobian")
    noise = lens_noise.sentences(fits)
    if select(table, lens="jacobian"):
        lenses = [row for row in select(table, channel="output_state") if row["lens"] != "shuffled"]
        text = (
            "Each lens reads the output, and is scored on the register at that step. The Jacobian lens first maps the "
            "output to the last token's, by the mean Jacobian over calibration programs; at the last step it is "
            "the direct readout. A mean over suffixes that permute the register need not preserve it."
        )
        figure = figures.lines(lenses, "step", series="lens", **AXES)
        tables = {"lenses": lenses} | ({"jacobians": [dissoc(row, "model") for row in fits]} if fits else {})
        sections.append(Section("Lenses", " ".join([text, *noise]), {"lenses": figure}, tables))

    last = select(table, step=baseline["length"])
    scores = {(row["channel"], row["lens"]): row for row in last}
    best, *others = sorted(select(last, lens="probe"), key=lambda row: -row["rate"])
    readable = [row for row in (best, *others) if row["low"] > max(0.5, scores[row["channel"], "shuffled"]["high"])]
    channels = glossary.listed([glossary.words(row["channel"]) for row in readable])
    answer = f"At the end of an input, the value can usually be read from the model's {channels}."
    if not readable:
        answer = "At the end of an input, no probe is shown to read the value from most inputs and beat its control."
    finding = (
        f"{answer}\nAfter {baseline['length']} tokens, a probe reads the register from {best['channel']} in "
        f"{in_words(best)} of held-out programs, against {percent(scores[best['channel'], 'shuffled']['rate'])} with "
        "shuffled labels" + "".join(f", {percent(row['rate'])} from {row['channel']}" for row in others) + "."
    )
    failure = failure_at(about, baseline)
    summary = {"baseline_accuracy": baseline["rate"], "gate": about["gate"], "passed_gate": not failure}
    summary |= {f"{lens}/{channel}": row["rate"] for (channel, lens), row in scores.items()}
    if select(trials, kind="subspace"):
        section, more, sentence = subspace.section(trials, "register")
        sections.append(section)
        summary |= dict.fromkeys(more) if failure else more
        finding += f" {sentence}"
    drawn, more, sentence = automaton.sections(trials)
    sections += drawn
    summary |= dict.fromkeys(more) if failure else more
    finding = " ".join(filter(None, [finding, sentence, *noise]))
    title = f"Where can the value that the model \u201c{about['checkpoint']}\u201d is computing be read?"
    own: Row = {str(row["channel"]): "A channel of this model." for row in table if row["channel"] not in glossary.ARMS}
    return Report(title, failure or finding, summary, sections, last, Opening(setting_of(trials, METHOD)), arms=own)
