"""One prompt: the likeliest tokens after each step, under each lens, and the answer that the model gives."""

from dataclasses import dataclass

import torch

from rlt.engine.decoding import next_outputs
from rlt.engine.looped import Looped
from rlt.engine.rollouts import Rollout
from rlt.mechanism import lens
from rlt.mechanism.bench import Bench, Trials
from rlt.mechanism.jacobians import Jacobians
from rlt.mechanism.steps import reading_in_words
from rlt.reporting import glossary
from rlt.reporting.opening import setting_of
from rlt.reporting.parts import Grid, Opening
from rlt.reporting.sites import site_in_words
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select, without_kind
from rlt.runs.trials import Trial

ANSWER_TOKENS = 16
METHOD = (
    "A lens turns the model's state after a step into a probability for each token, without running the later steps."
)
TERMS = {
    "rank": "The token's place among all tokens; 1 is the likeliest.",
    "token": "A token that the model might write next.",
    "probability": "The probability that the lens gives it.",
}


@dataclass(frozen=True)
class TopToken(Trial):
    kind = "top_token"
    site: str
    lens: str
    rank: int
    token: str
    probability: float


@dataclass(frozen=True)
class Look(Trial):
    kind = "look"
    prompt: str
    answer: str


def measure(bench: Bench, prompt: str, top: int, seed: int, jacobians: Jacobians | None) -> Trials:
    model = bench.model
    run = Rollout(model, torch.tensor([model.prompter.prompt(prompt)], device=model.device), [seed])
    trials: list[Trial] = [Look(prompt, _answer(model, run))]
    by_lens = lens.read(run, bench.readings(run), -1, jacobians)
    for step, (label, steps) in enumerate(zip(bench.labels, bench.readings(run), strict=True)):
        if model.over == "tokens":
            label = f"{label}: {model.prompter.spell(int(run.inputs[0, steps - 1]))}"
        for name, logits in by_lens.items():
            best = logits[step, 0].float().softmax(-1).topk(min(top, logits.shape[-1]))
            for rank, (token, share) in enumerate(zip(best.indices.tolist(), best.values.tolist(), strict=True), 1):
                text = model.prompter.decode([token]) or model.prompter.spell(token)
                trials.append(TopToken(label, name, rank, text, share))
    return trials


def _answer(model: Looped, run: Rollout) -> str:
    """A model of whole words answers with one. Any other writes until it stops, or for `ANSWER_TOKENS`."""
    prompter = model.prompter
    tokens: list[int] = []
    room = (model.max_tokens or run.inputs.shape[1] + ANSWER_TOKENS) - run.inputs.shape[1] + 1
    while len(tokens) < (1 if prompter.whole_words else min(ANSWER_TOKENS, room)):
        (output,) = next_outputs(run)
        if isinstance(output, str):
            return output
        if output in prompter.stop:
            break
        tokens.append(output)
        run = Rollout(
            model.answering(len(tokens)), torch.cat([run.inputs, run.inputs.new_tensor([[output]])], 1), run.seeds
        )
    return prompter.decode(tokens)


def report(trials: list[Row], plan: Row, summary: Row, noise: list[str]) -> Report:
    (look,), tokens = select(trials, kind="look"), without_kind(trials, "top_token")
    table = []
    for key, at_site in group(tokens, ["site"]):
        by_lens = {f"{name['lens']} lens": rows for name, rows in group(at_site, ["lens"])}
        table.append(key | {name: "  ".join(map(_with_share, rows)) for name, rows in by_lens.items()})
    text = (
        "Each row of a grid has the likeliest next tokens after one step of the loop, as one lens reads them at the "
        "prompt's last position. The likelier a token is, the darker is its cell."
    )
    tables = {"look": table, "top_tokens": tokens}
    if fits := without_kind(trials, "jacobian"):
        tables["jacobians"] = fits
    grids = [_grid(key["lens"], rows, plan) for key, rows in group(tokens, ["lens"])]
    terms = TERMS | {name: "The likeliest tokens under this lens." for name in table[0] if name != "site"}
    section = Section("The likeliest tokens at each step", text, tables=tables, terms=terms, grids=grids)
    finding = f"The model's answer to {look['prompt']!r} begins {look['answer']!r}.\n{' '.join(noise)}".strip()
    title = f"What would the model \u201c{plan['model']}\u201d say after each step, on one prompt?"
    opening = Opening(setting_of(trials, METHOD))
    return Report(
        title, finding, summary | {"answer": look["answer"]}, [section], table, opening, step_name=plan["step_name"]
    )


def _with_share(row: Row) -> str:
    return f"{row['token']!r} {row['probability']:.0%}"


def _grid(name: str, tokens: list[Row], plan: Row) -> Grid:
    sites = group(tokens, ["site"])
    rows = []
    for place, (key, members) in enumerate(sites, 1):
        step = site_in_words(key["site"], "token") if plan["over"] == "tokens" else reading_in_words(place, plan)
        rows.append((step, [(repr(row["token"]), row["probability"]) for row in members]))
    columns = [f"rank {row['rank']}" for row in sites[0][1]]
    return Grid(f"By the {glossary.words(name)}", "step", columns, rows)
