"""For a model that can choose to stop: the step at which it would, beside the step at which its answer settles."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from rlt.causal.rates import in_words, rate_among
from rlt.engine.cases import Case, at_position, rollout
from rlt.engine.decoding import best_tokens
from rlt.mechanism.bench import Bench, Trials
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, select
from rlt.runs.trials import PairId, Trial

EVENTS = {"exits": "the model would stop", "settles": "its answer settles"}


@dataclass(frozen=True)
class Exit(Trial):
    kind = "exit"
    id: PairId
    chances: list[float]  # of stopping after each step, from 1; the last step takes what is left
    exits: int  # the first step by which the chances add up to one half
    settles: int  # the first step from which on the best token is the final one


def measure(bench: Bench, decisions: Sequence[Case]) -> list[Row]:
    return bench.staged("exits", decisions, lambda batch: _batch(bench, batch))


def _batch(bench: Bench, cases: list[Case]) -> Trials:
    run = rollout(bench.model, cases, "recipient")
    stops = [run.stopped(steps) for steps in range(1, run.steps + 1)]
    stopping = torch.stack([stop.finish(run.model.exit_chance).double() for stop in stops], 1)
    stopping[:, -1] = 1
    unspent = (1 - stopping).cumprod(1)
    chances = stopping * torch.cat([torch.ones_like(unspent[:, :1]), unspent[:, :-1]], 1)
    exits = 1 + (unspent > 0.5).sum(1)
    tokens = torch.stack([best_tokens(at_position(stop.logits(), cases)) for stop in stops], 1)
    steady = (tokens == tokens[:, -1:]).flip(1).cumprod(1).sum(1)
    columns = chances.tolist(), exits.tolist(), (run.steps + 1 - steady).tolist()
    return [Exit(case.id, *values) for case, *values in zip(cases, *columns, strict=True)]


def _rate_at(trials: list[Row], event: str, step: int) -> Row:
    return rate_among(trials, lambda trial: trial[event] == step)


def section(trials: list[Row], plan: Row) -> tuple[Section, Row]:
    rows, unit = select(trials, kind="exit"), plan["step_name"]
    table: list[Row] = [
        {f"{unit}s": step, "event": event, "mean_exit_chance": fmean(row["chances"][step - 1] for row in rows)}
        | _rate_at(rows, event, step)
        for step in range(1, len(rows[0]["chances"]) + 1)
        for event in ("exits", "settles")
    ]
    exits, settles = (fmean(row[event] for row in rows) for event in ("exits", "settles"))
    in_time = rate_among(rows, lambda row: row["exits"] >= row["settles"])
    text = (
        f"The answer has settled by the exit in {in_words(in_time)} of recipient prompts.\nThe exit is "
        "the first step by which the model's own chances of stopping add up to one half. An answer settles at the "
        "first step from which on its best token is the final one."
    )
    answer = f"On average the model would stop after {exits:.2f} {unit}s, and its answer settles after {settles:.2f}."
    curves = [row | {"event": EVENTS[row["event"]]} for row in table]
    figure = figures.lines(curves, f"{unit}s", series="event", xlabel=f"{unit}s run", ylabel="share of prompts")
    summary = {"mean_exit_step": exits, "mean_settling_step": settles, "settled_by_exit_rate": in_time["rate"]}
    terms = {f"{unit}s": "How many steps of the loop had run."}
    return Section(
        "When the model would stop", text, {"exit_gate": figure}, {"exit_gate": table}, answer, terms
    ), summary
