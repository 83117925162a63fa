"""`rlt.trace`: one program, token by token, before and after a value is written into a channel."""

import numpy as np
import torch
from matplotlib.figure import Figure

from rlt.causal.rates import rate_table
from rlt.checkpoint import Checkpoint, choose
from rlt.mechanism import accuracy
from rlt.mechanism.programs.interchange import choose_arms, interchange, state_after, suffix, swap
from rlt.mechanism.programs.pairs import Pairs
from rlt.mechanism.programs.subject import experiment, gate_failure, midpoint, open_subject, require_channels
from rlt.options import TraceSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run

CANDIDATES = 4096  # prefixes searched for one that holds the value
GATE_PROGRAMS = 128
LONGEST = 1024  # tokens; a longer trace cannot be read, and its gate would take minutes


def trace(settings: TraceSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    require_channels(subject, [settings.channel])
    pair = _pair(subject, settings)
    accuracy.require_room_to_measure(subject, [pair.length], GATE_PROGRAMS)

    def measure(run: Run) -> list[Row]:
        gate = accuracy.measure(subject, [pair.length], GATE_PROGRAMS, settings.seed, run)
        controls = interchange(subject, pair, choose_arms(subject, [], {}), settings.seed, "control")
        write = {"kind": "write", "channel": settings.channel, "step": pair.step}
        write["donor_prefix"] = subject.task.text(pair.donor[0, : pair.read])
        return [*_decode(subject, pair, settings.channel), write, *gate, *select(controls, kind="check")]

    return experiment("trace", settings, subject, measure, analyse)


def _pair(subject: Checkpoint, settings: TraceSettings) -> Pairs:
    """The user's program, and a natural donor that holds the value at the step and shares any preamble."""
    task = subject.task
    if settings.program is None:
        program = task.draw(1, task.fit_length(16), settings.seed, "test")
    else:
        program = np.array([task.parse(settings.program)])
    length = program.shape[1] - task.preamble
    step = settings.step or midpoint(subject, length)
    if not 2 <= length <= LONGEST:
        raise ValueError(f"a trace takes a program of 2 to {LONGEST:,} tokens, not {length:,}")
    if step >= length:
        raise ValueError(f"step={step} leaves no token after the write; the program has {length}")
    read, donors = task.preamble + step, task.draw(CANDIDATES, length, settings.seed, "trace donors")
    donors[:, : task.preamble], donors[:, read:] = program[:, : task.preamble], program[:, read:]
    held = task.solve(donors)[:, read - 1]
    if settings.value is None:
        matches, wanted = held != task.solve(program)[0, read - 1], "another value"
    elif settings.value in task.answers:
        matches, wanted = held == task.answers.index(settings.value), f"the value {settings.value}"
    else:
        raise ValueError(
            f"value={settings.value} is not an answer of {task.name}, such as {', '.join(task.answers[:5])}"
        )
    if not matches.any():
        raise ValueError(f"no prefix of {step} tokens turned up that holds {wanted}; try another step")
    return Pairs(task, step, program, donors[matches][:1], np.arange(1))


@torch.no_grad()
def _decode(subject: Checkpoint, pair: Pairs, channel: str) -> list[Row]:
    task, model = subject.task, subject.model
    before = choose(model(subject.tokens(pair.recipient))[0, 1:])
    recipient, donor = (state_after(subject, one, pair.read) for one in (pair.recipient, pair.donor))
    after = choose(model.step(swap(recipient, donor, [channel]), suffix(subject, pair))[0][0])
    exact, predicted = task.solve(pair.recipient)[0], task.solve(pair.donor)[0]
    return [
        {"kind": "token", "step": at + 1 - task.preamble, "token": task.symbols[pair.recipient[0, at]]}
        | {"exact": task.answers[exact[at]], "decoded": task.answers[before[at]]}
        | {"exact_after": task.answers[predicted[at]] if at >= pair.read - 1 else None}
        | {"decoded_after": task.answers[after[at - pair.read]] if at >= pair.read else None}
        for at in range(task.preamble, len(exact))
    ]


def analyse(trials: list[Row]) -> Report:
    (about,), (write,), tokens = (
        select(trials, kind="subject"),
        select(trials, kind="write"),
        without_kind(trials, "token"),
    )
    (baseline,), site, later = (
        rate_table(select(trials, kind="program"), ["length"]),
        tokens[write["step"] - 1],
        tokens[write["step"] :],
    )
    followed, last = sum(row["decoded_after"] == row["exact_after"] for row in later), tokens[-1]
    finding = (
        f"After token {write['step']} the register is {site['exact']}. With {site['exact_after']} written into "
        f"{write['channel']}, the decoded register follows the exact prediction at {followed} of the {len(later)} "
        f"later tokens. The answer goes from {last['decoded']} to {last['decoded_after']}; the prediction is "
        f"{last['exact_after']}."
    )
    failure = gate_failure(about, baseline)
    summary = {"followed": followed, "later_tokens": len(later), "passed_gate": not failure}
    summary |= {
        "answer": last["decoded"],
        "answer_after": last["decoded_after"],
        "predicted": last["exact_after"],
    }
    text = (
        "The register is decoded by the model's own readout after each token. The written value is the "
        f"{write['channel']} that the model itself has after this prefix: {write['donor_prefix']}"
    )
    section = Section(
        "The trace",
        text,
        {"trace": _figure(tokens, write["step"])},
        {"trace": tokens, "baseline": [baseline]},
    )
    return Report(f"Writing to the register of {about['checkpoint']}", failure or finding, summary, [section], tokens)


def _figure(tokens: list[Row], step: int) -> Figure:
    keys = ("exact", "decoded", "exact_after", "decoded_after")
    values = sorted({row[key] for row in tokens for key in keys} - {None})
    steps = [row["step"] for row in tokens]
    with figures.canvas(size=(min(14, 4.5 + 0.2 * len(tokens)), min(9, 2.6 + 0.13 * len(values)))) as (
        figure,
        (axes,),
    ):
        for index, key in enumerate(keys):
            heights = [np.nan if row[key] is None else values.index(row[key]) for row in tokens]
            label = key.replace("_after", ", after the write")
            axes.plot(steps, heights, "o" if index % 2 else "-", color=figures.PALETTE[index // 2], label=label)
        axes.axvline(step, color="grey", linestyle=":")
        if len(tokens) <= 48:
            axes.set_xticks(steps, [f"{row['token']}\n{row['step']}" for row in tokens])
        axes.set_yticks(range(len(values)), values)
        axes.set(xlabel="token and step", ylabel="register")
        figure.legend(loc="outside lower center", ncols=2)
    return figure
