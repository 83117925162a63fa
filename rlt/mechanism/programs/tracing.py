"""`rlt.trace`: one program, token by token, before and after a value is written into a channel."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from rlt.checkpoint import Checkpoint
from rlt.engine.arms import Site, Write
from rlt.engine.decoding import best_tokens
from rlt.engine.rollouts import run_arm
from rlt.mechanism import accuracy
from rlt.mechanism.bench import Trials
from rlt.mechanism.programs.interchange import choose_arms, interchange
from rlt.mechanism.programs.pairs import Pairs
from rlt.mechanism.programs.subject import experiment, failure_at, midpoint, open_subject, require_channels, rollout_of
from rlt.options import TraceSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run
from rlt.runs.trials import Trial, as_rows
from rlt.token_loop import TokenLoop

CANDIDATES = 4096  # prefixes searched for one that holds the value
GATE_PROGRAMS = 128
LONGEST = 1024  # tokens; a longer trace cannot be read, and its gate would take minutes


@dataclass(frozen=True)
class Token(Trial):
    kind = "token"
    step: int
    token: str
    exact: str
    decoded: str
    exact_after: str | None  # after the write
    decoded_after: str | None


@dataclass(frozen=True)
class Written(Trial):
    kind = "write"
    channel: str
    step: int
    donor_prefix: str


def trace(settings: TraceSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    model = subject.looped()
    require_channels(subject, [settings.channel], model.channels)
    pair = _pair(model, settings)
    accuracy.require_room_to_measure(subject, [pair.length], GATE_PROGRAMS)

    def measure(run: Run) -> Trials:
        gate = accuracy.measure(subject, [pair.length], GATE_PROGRAMS, settings.seed, run)
        controls = as_rows(interchange(model, pair, choose_arms(model, [], {}), settings.seed))
        written = Written(settings.channel, pair.step, subject.task.text(pair.donor[0, : pair.read]))
        return [*_decode(model, pair, settings.channel), written, *gate, *select(controls, kind="check")]

    return experiment("trace", settings, subject, measure, analyse)


def _pair(model: TokenLoop, settings: TraceSettings) -> Pairs:
    """The user's program, and a natural donor that holds the value at the step and shares any preamble."""
    task = model.task
    if settings.program is None:
        program = task.draw(1, task.fit_length(16), settings.seed, "test")
    else:
        program = np.array([task.parse(settings.program)])
    length = program.shape[1] - task.preamble
    step = settings.step or midpoint(model, length)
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


def _decode(model: TokenLoop, pair: Pairs, channel: str) -> list[Token]:
    task, words, step = model.task, np.array(model.task.answers), model.step_after(pair.step)
    recipient, donor = rollout_of(model, pair.recipient), rollout_of(model, pair.donor)
    changed = run_arm(recipient, [Write(Site(channel, step))], donor=donor)
    before, after = (
        words[best_tokens(model.every_readout(run.state(first), run.inputs, first))[0].tolist()].tolist()
        for run, first in ((recipient, model.step_after(0)), (changed, step))
    )
    exact, predicted = (words[task.solve(one)[0, task.preamble :]].tolist() for one in (pair.recipient, pair.donor))
    symbols = [task.symbols[symbol] for symbol in pair.recipient[0, task.preamble :]]
    predicted[: pair.step - 1], after[:0] = [None] * (pair.step - 1), [None] * pair.step
    return list(map(Token, range(1, pair.length + 1), symbols, exact, before, predicted, after))


def analyse(trials: list[Row]) -> Report:
    (about,), (write,) = select(trials, kind="subject"), select(trials, kind="write")
    (baseline,), tokens = accuracy.table(trials), without_kind(trials, "token")
    site, *later = tokens[write["step"] - 1 :]
    followed, last = sum(row["decoded_after"] == row["exact_after"] for row in later), tokens[-1]
    finding = (
        f"After token {write['step']} the register is {site['exact']}. With {site['exact_after']} written into "
        f"{write['channel']}, the decoded register follows the exact prediction at {followed} of the {len(later)} "
        f"later tokens. The answer goes from {last['decoded']} to {last['decoded_after']}; the prediction is "
        f"{last['exact_after']}."
    )
    failure = failure_at(about, baseline)
    summary = {"followed": followed, "later_tokens": len(later), "passed_gate": not failure}
    summary |= {"answer": last["decoded"], "answer_after": last["decoded_after"], "predicted": last["exact_after"]}
    text = (
        "The register is decoded by the model's own readout after each token. The written value is the "
        f"{write['channel']} that the model itself has after this prefix: {write['donor_prefix']}"
    )
    section = Section(
        "The trace", text, {"trace": _figure(tokens, write["step"])}, {"trace": tokens, "baseline": [baseline]}
    )
    return Report(f"Writing to the register of {about['checkpoint']}", failure or finding, summary, [section], tokens)


def _figure(tokens: list[Row], step: int) -> Figure:
    keys = ("exact", "decoded", "exact_after", "decoded_after")
    values = sorted({row[key] for row in tokens for key in keys} - {None})
    steps = [row["step"] for row in tokens]
    size = min(14, 4.5 + 0.2 * len(tokens)), min(9, 2.6 + 0.13 * len(values))
    with figures.canvas(size=size) as (figure, (axes,)):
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
