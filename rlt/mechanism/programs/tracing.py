"""`rlt.trace`: one program, token by token, before and after a value is written into a channel."""

from dataclasses import dataclass

import numpy as np

from rlt.checkpoint import Checkpoint
from rlt.engine.arms import Site, Write
from rlt.engine.decoding import best_tokens
from rlt.engine.rollouts import run_arm
from rlt.mechanism import accuracy
from rlt.mechanism.bench import Trials
from rlt.mechanism.programs.interchange import choose_arms, interchange
from rlt.mechanism.programs.pairs import Pairs
from rlt.mechanism.programs.subject import (
    REGISTER,
    experiment,
    failure_at,
    midpoint,
    open_subject,
    require_channels,
    rollout_of,
)
from rlt.options import TraceSettings
from rlt.reporting import glossary
from rlt.reporting.opening import setting_of
from rlt.reporting.parts import Opening
from rlt.reporting.sheet import Sheet
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run
from rlt.runs.trials import Trial, as_rows
from rlt.token_loop import TokenLoop

CANDIDATES = 4096  # prefixes searched for one that holds the value
GATE_PROGRAMS = 128
LONGEST = 1024  # tokens; a longer trace cannot be read, and measuring the accuracy would take minutes
MOST_VALUES = 24  # on the axis; of more, it has those that occur
TERMS = {
    "token": "The token that was read last.",
    "exact": "The true register after that token.",
    "decoded": "The register as the model reads it out, with nothing changed.",
    "exact_after": "What the register should be, had it held the written value at the write.",
    "decoded_after": "The register as the model reads it out, after the write.",
}
CURVES = {
    "exact": "true value",
    "decoded": "the model's value",
    "exact_after": "true value, after the write",
    "decoded_after": "the model's value, after the write",
}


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
    values: list[str]  # all that the register can hold, unless they are many


def trace(settings: TraceSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    subject.task.require_one_answer()
    model = subject.looped()
    require_channels(subject, [settings.channel], model.channels)
    pair = _pair(model, settings)
    accuracy.require_room_to_measure(subject, [pair.length], GATE_PROGRAMS)

    def measure(run: Run) -> Trials:
        gate = accuracy.measure(subject, [pair.length], GATE_PROGRAMS, settings.seed, run)
        controls = as_rows(interchange(model, pair, choose_arms(model, [], {}), settings.seed))
        values = list(subject.task.answers) if len(subject.task.answers) <= MOST_VALUES else []
        written = Written(settings.channel, pair.step, subject.task.text(pair.donor[0, : pair.read]), values)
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
    read, donors = task.preamble + step, task.draw_alternatives(CANDIDATES, program, settings.seed, "trace donors")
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
    channel = glossary.words(write["channel"])
    answer = f"Yes: with another value written into its {channel}, the model goes on from that value at every token."
    if followed < len(later):
        answer = (
            f"With another value written into its {channel}, the model is where that value would lead at only "
            f"{followed} of the {len(later)} later tokens."
        )
    finding = (
        f"{answer}\nAfter token {write['step']} the register is {site['exact']}. With {site['exact_after']} written "
        f"into {write['channel']}, the decoded register follows the exact prediction at {followed} of the "
        f"{len(later)} later tokens. The answer goes from {last['decoded']} to {last['decoded_after']}; the "
        f"prediction is {last['exact_after']}."
    )
    failure = failure_at(about, baseline)
    summary = {"followed": followed, "later_tokens": len(later), "passed_gate": not failure}
    summary |= {"answer": last["decoded"], "answer_after": last["decoded_after"], "predicted": last["exact_after"]}
    method = (
        f"{REGISTER} The model reads one input, \u201c{' '.join(row['token'] for row in tokens)}\u201d. After token "
        f"{write['step']}, its {channel} is replaced by the one that it has after reading "
        f"\u201c{write['donor_prefix']}\u201d, where the register is {site['exact_after']}. Then it reads on."
    )
    text = (
        "Lines show the true register, and markers show what the model would answer after each token. The table "
        "baseline counts the random inputs of this length that the model solves."
    )
    figure = _figure(tokens, write["step"], write.get("values", []))
    section = Section("The trace", text, {"trace": figure}, {"trace": tokens, "baseline": [baseline]}, terms=TERMS)
    title = f"Does the model \u201c{about['checkpoint']}\u201d go on from a value that is written into it?"
    return Report(title, failure or finding, summary, [section], tokens, Opening(setting_of(trials, method)))


def _axis_values(tokens: list[Row], possible: list[str]) -> list[str]:
    """Every value that the task has. Where those are not recorded, all that occur, and any small numbers between."""
    seen = {row[key] for row in tokens for key in CURVES} - {None}
    if possible or not all(value.isdecimal() and value == str(int(value)) for value in seen):
        return possible or sorted(seen)
    numbers = sorted(map(int, seen))
    between = range(numbers[0], numbers[-1] + 1)
    return [str(number) for number in (between if len(between) <= MOST_VALUES else numbers)]


def _figure(tokens: list[Row], step: int, possible: list[str]) -> Sheet:
    values, steps = _axis_values(tokens, possible), [row["step"] for row in tokens]
    token_width = 0.14 + 0.08 * max(2, *(len(row["token"]) for row in tokens))
    is_spelled = token_width * (len(tokens) + 1) <= 16
    width = max(4.6, token_width * (len(tokens) + 1)) if is_spelled else 12
    with figures.canvas(size=(width, max(1.8, 0.17 * len(values)))) as (figure, (axes,)):
        for (key, label), style in zip(CURVES.items(), ("-", "o", "--", "s"), strict=True):
            heights = [np.nan if row[key] is None else values.index(row[key]) for row in tokens]
            is_after = key.endswith("_after")
            colour = figures.PALETTE[is_after]
            axes.plot(steps, heights, style, color=colour, mfc="white" if is_after else colour, label=label)
        axes.axvline(step, color="grey", linestyle=":", label="the write")
        if is_spelled:
            axes.set_xticks(steps, [f"{figures.label_of(row['token'])}\n{row['step']}" for row in tokens])
        axes.set_yticks(range(len(values)), map(figures.label_of, values))
        axes.set(xlim=(0.5, len(tokens) + 0.5), ylim=(-0.5, len(values) - 0.5), ylabel="register")
        axes.set_xlabel("the latest token, and the number of tokens read" if is_spelled else "tokens read")
        figures.add_legend(figure)
    return figure
