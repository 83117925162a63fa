"""How the answer forms as the loop runs, and how much of that is the luck of the initial state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev

import torch
from jaxtyping import Float
from torch import Tensor

from rlt.causal.outcomes import NO_PAIRS, subsets
from rlt.causal.rates import in_words, rate_among
from rlt.engine.cases import Case, answer_tokens, at_decision, at_position, rollout
from rlt.engine.decoding import Runner, decode
from rlt.engine.rollouts import Rollout, tensors_in
from rlt.mechanism.bench import Bench, Trials, ranks
from rlt.reporting.sheet import Sheet
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, percent, select
from rlt.runs.trials import PairId, Trial
from rlt.seeding import derive

PANELS = [  # label, column, and the column of its noise floor
    ("accuracy", "rate", None),
    ("median rank of the answer", "median_rank", "median_redrawn_rank"),
    ("KL divergence from the final output (nats)", "kl", "kl_floor"),
    ("relative change of the state", "state_change", "state_floor"),
]


@dataclass(frozen=True)
class Stop(Trial):
    kind = "depth"
    id: PairId
    recurrences: int  # the steps that ran; in a loop over tokens, 0 is the whole prompt and -1 all but its last token
    correct: list[bool]  # for each initial state


@dataclass(frozen=True)
class Convergence(Trial):
    """Each floor is the same measure between two initial states, after equally many steps."""

    kind = "convergence"
    id: PairId
    recurrences: int
    rank: int
    kl: float
    redrawn_rank: int | None = None
    kl_floor: float | None = None
    state_change: float | None = None
    state_floor: float | None = None


def measure(bench: Bench, cases: Sequence[Case], draws: int) -> list[Row]:
    first, second = (tensors_in(_clean(bench, cases[:1], draw).state(0)) for draw in (0, 1))
    draws = 1 if all(map(torch.equal, first, second)) else draws
    decisions = at_decision(cases, bench.model)
    return [
        *bench.staged("depth", cases, lambda batch: _accuracy(bench, batch, draws)),
        *bench.staged("convergence", decisions, lambda batch: _convergence(bench, batch, draws)),
    ]


def _clean(bench: Bench, cases: Sequence[Case], draw: int) -> Rollout:
    """Draw 0 is the initial state of every other experiment."""
    redrawn = [replace(case, seed=derive(case.seed, draw)) if draw else case for case in cases]
    return rollout(bench.model, redrawn, "recipient")


def _stops(bench: Bench, run: Rollout) -> dict[int, int]:
    """For each stop, as a trial names it, the steps that run."""
    offset = run.steps if bench.model.over == "tokens" else 0
    return {steps - offset: steps for steps in range(bench.readings(run).start, run.steps + 1)}


def _accuracy(bench: Bench, cases: list[Case], draws: int) -> Trials:
    stops = _stops(bench, _clean(bench, cases[:1], 0))

    def answers(draw: int) -> dict:
        def prepare(batch: list[Case]) -> Runner[int]:
            clean, written = _clean(bench, batch, draw), batch[0].written

            def run(stop: int, rows: list[int]) -> Rollout:
                part = clean.rows(rows)
                if bench.model.over == "tokens" and written:  # the answer goes on from the prompt that was cut short
                    inputs = torch.cat([part.inputs[:, : stops[stop]], part.inputs[:, -written:]], 1)
                    return Rollout(bench.model, inputs, part.seeds)
                return part.stopped(stops[stop])

            return run

        return decode(bench.model, cases, list(stops), prepare)

    by_draw = [answers(draw) for draw in range(draws)]
    return [
        Stop(case.id, stop, [found[stop][row].outcome == "recipient" for found in by_draw])
        for row, case in enumerate(cases)
        for stop in stops
    ]


def _convergence(bench: Bench, cases: list[Case], draws: int) -> Trials:
    first, *others = (_clean(bench, cases, draw) for draw in range(draws))
    tokens = answer_tokens(cases, bench.model.device)[:, :1]
    final, trials = at_position(first.logits(), cases), []
    for stop, steps in _stops(bench, first).items():
        logits, *redrawn = (at_position(run.stopped(steps).logits(), cases) for run in (first, *others))
        columns = {"rank": ranks(logits, tokens)[:, 0], "kl": divergence(final, logits)}
        if others:
            columns["redrawn_rank"] = ranks(redrawn[0], tokens)[:, 0]
            columns["kl_floor"] = torch.stack([divergence(logits, other) for other in redrawn]).mean(0)
        if bench.model.output and steps:
            state = at_position(first.output(steps), cases)
            columns["state_change"] = _distance(state, at_position(first.output(steps - 1), cases))
            if others:
                distances = [_distance(state, at_position(other.output(steps), cases)) for other in others]
                columns["state_floor"] = torch.stack(distances).mean(0)
        values = {name: column.tolist() for name, column in columns.items()}
        trials += [
            Convergence(case.id, stop, **{name: column[row] for name, column in values.items()})
            for row, case in enumerate(cases)
        ]
    return trials


def divergence(p: Float[Tensor, "batch vocab"], q: Float[Tensor, "batch vocab"]) -> Float[Tensor, " batch"]:
    """KL(p || q) in nats, from logits."""
    log_p, log_q = p.double().log_softmax(-1), q.double().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).clamp(min=0)


def _distance(state: Tensor, other: Tensor) -> Float[Tensor, " batch"]:
    return (state.float() - other.float()).norm(dim=-1) / state.float().norm(dim=-1).clamp_min(1e-30)


def _table(trials: list[Row], axis: str) -> list[Row]:
    table, readings = [], select(trials, kind="convergence")
    for key, rows in group(select(trials, kind="depth"), ["recurrences"]):
        for (subset, members), (_, read) in zip(subsets(rows), subsets(select(readings, **key)), strict=True):
            row = {axis: key["recurrences"], "subset": subset} | rate_among(members, lambda one: one["correct"][0])
            by_draw = [fmean(draw) for draw in zip(*(one["correct"] for one in members), strict=True)]
            if len(by_draw) > 1:
                row |= {"draw_min": min(by_draw), "draw_max": max(by_draw), "draw_sd": stdev(by_draw)}
            if not members:
                row["note"] = NO_PAIRS
            row["pairs_read"] = len(read)
            for name in ("rank", "redrawn_rank", "kl", "kl_floor", "state_change", "state_floor"):
                values = [one[name] for one in read if one[name] is not None]
                column, average = (f"median_{name}", median) if name.endswith("rank") else (name, fmean)
                row[column] = average(values) if values else None
            table.append(row)
    return table


def section(trials: list[Row], plan: Row) -> tuple[Section, Row]:
    axis = f"{plan['step_name']}s"
    table = _table(trials, axis)
    rows = select(table, subset="all")
    stops, is_random = [row[axis] for row in rows], "draw_min" in rows[0]
    figure = _figure(rows, stops, "tokens from the prompt's end" if plan["over"] == "tokens" else f"{axis} run")
    early, late = (f"after {stop} of {stops[-1]} {axis}" for stop in (stops[0], stops[-1]))
    if plan["over"] == "tokens":
        early, late = f"{-stops[0]} tokens before their end", "at their end"
    text = (
        f"Accuracy on the recipient prompts is {in_words(rows[0])} {early}, and {in_words(rows[-1])} {late}.\nThe "
        "rank, the KL divergence and the state's change are read at the first token that tells a pair's answers apart."
    )
    if is_random:
        text += (
            " The band spans the initial states. The dashed rank is that from another initial state. The other dashed "
            "lines are the noise floor: a change below them is no larger than that of drawing the initial state again."
        )
    if is_random and plan["dtype"] == "bfloat16":
        text += (
            " In bfloat16 the floor also holds rounding, which keeps two runs apart after they have forgotten their "
            "initial states. Only float32 shows the initial state's own share."
        )
    summary = {"accuracy": rows[-1]["rate"]}
    summary |= {f"accuracy_at_one_{plan['step_name']}": row["rate"] for row in rows if row[axis] == 1}
    answer = (
        f"The model solves {percent(rows[0]['rate'])} of the prompts {early}, and {percent(rows[-1]['rate'])} {late}."
    )
    enough = _enough_steps(rows, axis)
    if plan["over"] != "tokens" and stops[0] < enough < stops[-1]:
        answer += f" From {enough} {axis} on, it solves at least as many as at the end."
    steps = "How many steps of the loop ran before the answer was read."
    terms = {axis: "Where the prompt was cut off: 0 is its end." if plan["over"] == "tokens" else steps}
    return Section("Stopping the loop early", text, {"depth": figure}, {"depth": table}, answer, terms), summary


def _enough_steps(rows: list[Row], axis: str) -> int:
    """The first stop from which on the accuracy is never below the final one."""
    enough = rows[-1]
    for row in reversed(rows):
        if row["count"] < rows[-1]["count"]:
            break
        enough = row
    return enough[axis]


def _figure(rows: list[Row], stops: list[int], xlabel: str) -> Sheet:
    is_random = "draw_min" in rows[0]
    with figures.canvas(4, (2.8, 1.8), columns=2) as (figure, panels):
        for axes, (label, measured, floor) in zip(panels, PANELS, strict=True):
            axes.plot(stops, [row[measured] for row in rows], marker="o", markersize=3.5, label="measured")
            if floor and is_random:
                axes.plot(stops, [row[floor] for row in rows], "--", label="with another initial state")
            axes.set(xlabel=xlabel, ylabel=label)
            axes.locator_params("x", integer=True, nbins=4)
            axes.locator_params("y", nbins=3)
        if is_random:
            least, most = [row["draw_min"] for row in rows], [row["draw_max"] for row in rows]
            panels[0].fill_between(stops, least, most, alpha=0.3)
            figures.add_legend(figure)
        panels[0].set_ylim(-0.04, 1.04)
        figures.as_shares(panels[0].yaxis, 3)
    return figure
