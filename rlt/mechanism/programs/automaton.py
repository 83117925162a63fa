"""The automaton that a model runs, and its states in their main components.

A program's state is the model's own answer to it, and a transition is the commonest answer when a calibration program
in that state reads one more symbol. The task has no part in either. An interchange then tests each transition: a
held-out program in another state gets the output channel of a calibration program in this one, and reads the symbol.
"""

from dataclasses import dataclass

import numpy as np
import torch

from rlt.causal.rates import in_words, rate
from rlt.engine.arms import Site, Write
from rlt.engine.decoding import best_tokens
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.programs.pairs import first_occurrences
from rlt.mechanism.programs.subject import nearest_site, rollout_of
from rlt.reporting.sheet import Sheet
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, percent, select, without_kind
from rlt.runs.trials import Note, Trial
from rlt.tasks import Programs
from rlt.token_loop import TokenLoop

MOST_STATES, MOST_SYMBOLS = 16, 32  # a larger table cannot be read, and leaves few programs for each state
TESTS = 128  # of each transition, at most
COMPONENTS = 4
MOST_NAMED = 3  # transitions, in a sentence
TERMS = {
    "state": "The model's own answer so far.",
    "symbol": "The token that it reads next.",
    "true": "The next state, by the task's rules.",
    "extracted": "The model's commonest next answer.",
    "count": "How many inputs gave that answer once this state had been written into them.",
    "confirmed": "Whether the interval lies above one half.",
}


@dataclass(frozen=True)
class Point(Trial):
    kind = "point"
    register: str
    coordinates: list[float]


@dataclass(frozen=True)
class Components(Trial):
    kind = "components"
    channel: str
    step: int
    shares: list[float]  # of the variance on calibration programs
    states: int  # that the task has


@dataclass(frozen=True)
class Transition(Trial):
    kind = "transition"
    state: str
    symbol: str
    true: str
    extracted: str
    answers: list[str]  # of each held-out program, after the interchange


def measure(model: TokenLoop, fit: Programs, test: Programs) -> list[Trial]:
    task, length = model.task, fit.shape[1] - model.task.preamble
    if len(task.answers) > MOST_STATES:
        return [_left_out(f"{task.name} has {len(task.answers)} states, and the limit is {MOST_STATES}")]
    if not model.output:
        return [_left_out("the model has no carried channel to hold a state")]
    step = nearest_site(model, length, length - 1)
    read, site = task.preamble + step, Site(model.output, model.step_after(step))
    fit, test = (one[first_occurrences(one[:, :read]), : read + 1] for one in (fit, test))
    seen = set(map(tuple, fit[:, :read].tolist()))
    test = test[[prefix not in seen for prefix in map(tuple, test[:, :read].tolist())]]
    if not len(test):
        return [_left_out(f"no test program has a prefix of {step} tokens that calibration lacks")]
    known, unknown = rollout_of(model, fit), rollout_of(model, test)
    points, shares = _project(known, unknown, site)
    trials: list[Trial] = [Components(site.name, step, shares, len(task.answers))]
    trials += map(Point, [task.answers[value] for value in task.solve(test)[:, read - 1]], points)
    if not task.answer_is_state:
        return [*trials, _left_out(f"an answer of {task.name} is not its whole state")]
    if len(task.symbols) > MOST_SYMBOLS:
        return [*trials, _left_out(f"{task.name} has {len(task.symbols)} symbols, and the limit is {MOST_SYMBOLS}")]
    return trials + _transitions(model, known, unknown, site)


def _left_out(reason: str) -> Note:
    return Note(f"No automaton is extracted, since {reason}.")


def _project(known: Rollout, unknown: Rollout, site: Site) -> tuple[list[list[float]], list[float]]:
    """The test programs' coordinates in the calibration programs' principal components, and each one's share."""
    fit, test = (torch.cat([one.flatten(1) for one in run.tensors(site)], 1).double() for run in (known, unknown))
    _, spreads, directions = torch.linalg.svd(fit - fit.mean(0), full_matrices=False)
    shares = spreads.square() / spreads.square().sum().clamp_min(1e-30)
    points = (test - fit.mean(0)) @ directions[:COMPONENTS].T
    return points.round(decimals=4).tolist(), shares[:COMPONENTS].tolist()


def _transitions(model: TokenLoop, known: Rollout, unknown: Rollout, site: Site) -> list[Transition]:
    task, words, trials = model.task, np.array(model.task.answers), []
    symbols = [symbol for symbol in range(len(task.symbols)) if not task.expects(site.step - 1, symbol)]

    def answers(run: Rollout, symbol: int | None = None) -> np.ndarray:
        state, inputs = run.state(site.step), run.inputs.clone()
        if symbol is not None:
            inputs[:, site.step] = symbol
            state = model.step(state, inputs, site.step)
        return best_tokens(model.readout(state, inputs)).cpu().numpy()

    states, held_out = answers(known), answers(unknown)
    following = {symbol: answers(known, symbol) for symbol in symbols}
    for state in np.unique(states):
        donors, recipients = np.flatnonzero(states == state), np.flatnonzero(held_out != state)
        count = min(TESTS, len(donors), len(recipients))  # neither is used twice, so the trials are independent
        recipient, donor = unknown.rows(recipients[:count].tolist()), known.rows(donors[:count].tolist())
        changed = run_arm(recipient, [Write(site)], donor=donor)
        for symbol in symbols:
            true = task.step(np.array([state]), np.array([symbol]))[0]
            extracted = np.bincount(following[symbol][donors]).argmax()
            found = words[answers(changed, symbol)].tolist() if count else []
            before, by_task, by_model = words[[state, true, extracted]].tolist()
            trials.append(Transition(before, task.symbols[symbol], by_task, by_model, found))
    return trials


def sections(trials: list[Row]) -> tuple[list[Section], Row, str]:
    """The sections, the summary and a sentence."""
    found, sentence = [], " ".join(row["text"] for row in select(trials, kind="note"))
    if not select(trials, kind="components"):
        return [], {}, sentence
    (about,) = select(trials, kind="components")
    text = (
        f"Each point is the {about['channel']} after {about['step']} tokens of a held-out program, marked by its true "
        "register. The axes are the principal components over calibration programs, each with its share of their "
        "variance."
    )
    figure = _components_figure(select(trials, kind="point"), about["shares"])
    found.append(Section("The states", text, {"states": figure}))
    if not (table := [_scored(row) for row in without_kind(trials, "transition")]):
        return found, {}, sentence
    text = (
        "A state is the model's own answer, and a transition its commonest answer after one more symbol, both on "
        f"calibration programs. The counts are of an interchange: held-out programs in other states get the "
        f"{about['channel']} of calibration programs in this state, read the symbol, and should give the extracted "
        "answer. A transition is confirmed if its interval lies above one half. In the figure, bold orange marks a "
        "difference from the task, and ? a transition that is not confirmed."
    )
    found.append(Section("The automaton", text, {"automaton": _table_figure(table)}, {"automaton": table}, terms=TERMS))
    wrong = [row for row in table if row["extracted"] != row["true"]]
    summary = {
        "automaton_states": len({row["state"] for row in table}),
        "transitions": len(table),
        "true_transitions": len(table) - len(wrong),
        "confirmed_transitions": sum(row["confirmed"] for row in table),
    }
    named = [f"from {row['state']}, {row['symbol']} gives {row['extracted']} and not {row['true']}" for row in wrong]
    if len(named) > MOST_NAMED:
        named = [*named[:MOST_NAMED], "..."]
    differing = f" ({'; '.join(named)})" if named else ""
    weakest = min(table, key=lambda row: row["low"] or 0)
    sentence = (
        f"The automaton that the model runs has {summary['automaton_states']} of the task's {about['states']} states, "
        f"and {summary['true_transitions']} of its {len(table)} transitions are the task's{differing}. Writing a state "
        f"into {about['channel']} confirms {summary['confirmed_transitions']} of the {len(table)}; the weakest holds "
        f"in {in_words(weakest)}."
    )
    return found, summary, sentence


def _scored(transition: Row) -> Row:
    answers = transition.pop("answers")
    held = rate(answers.count(transition["extracted"]), len(answers))
    return transition | held | {"confirmed": bool(answers) and held["low"] > 0.5}


def _components_figure(points: list[Row], shares: list[float]) -> Sheet:
    planes = range(0, len(shares), 2)
    with figures.canvas(len(planes), (2.6, 2.4)) as (figure, panels):
        for axes, first in zip(panels, planes, strict=True):
            for index, (key, rows) in enumerate(group(sorted(points, key=lambda row: row["register"]), ["register"])):
                xs, ys = np.array([[*row["coordinates"], 0][first : first + 2] for row in rows]).T
                turn, colour = divmod(index, len(figures.PALETTE))
                marker = figures.MARKERS[(colour + turn) % len(figures.MARKERS)]
                axes.plot(xs, ys, marker, color=figures.PALETTE[colour], ms=4, alpha=0.6, label=key["register"])
            for axis, number in zip((axes.xaxis, axes.yaxis), range(first, len(shares)), strict=False):
                axis.set_label_text(f"component {number + 1} ({percent(shares[number])})")
            axes.locator_params(nbins=3)
        figures.add_legend(figure, title="true register")
    return figure


def _table_figure(table: list[Row]) -> Sheet:
    states, symbols = (list(dict.fromkeys(row[key] for row in table)) for key in ("state", "symbol"))
    cell_width = 0.3 + 0.085 * max(len(row[key]) for row in table for key in ("symbol", "true", "extracted"))
    with figures.canvas(2, (max(1.8, cell_width * len(symbols)), 0.26 * len(states))) as (figure, panels):
        for axes, key, title in zip(panels, ("extracted", "true"), ("the model's", "the task's"), strict=True):
            for row in table:
                doubt = "?" if key == "extracted" and not row["confirmed"] else ""
                style: Row = {} if row["extracted"] == row["true"] else {"color": figures.PALETTE[1], "weight": "bold"}
                place = symbols.index(row["symbol"]), states.index(row["state"])
                axes.text(*place, row[key] + doubt, ha="center", va="center", **style)
            axes.set_xticks(range(len(symbols)), symbols)
            axes.set_yticks(range(len(states)), states)
            axes.set(xlim=(-0.5, len(symbols) - 0.5), ylim=(len(states) - 0.5, -0.5))
            axes.set(title=f"{title} next state", xlabel="symbol", ylabel="state")
    return figure
