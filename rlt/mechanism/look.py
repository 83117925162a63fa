"""One prompt: the likeliest tokens after each step, under each lens, and the answer that the model gives."""

from dataclasses import dataclass

import torch

from rlt.engine.decoding import next_outputs
from rlt.engine.looped import Looped
from rlt.engine.rollouts import Rollout
from rlt.mechanism import lens
from rlt.mechanism.bench import Bench, Trials
from rlt.mechanism.jacobians import Jacobians
from rlt.runs.files import Row
from rlt.runs.results import Section, group, select, without_kind
from rlt.runs.trials import Trial

ANSWER_TOKENS = 16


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
    for step, (label, steps) in enumerate(zip(bench.labels, bench.readings(run), strict=True)):
        if model.over == "tokens":
            label = f"{label}: {model.prompter.spell(int(run.inputs[0, steps - 1]))}"
        for name, logits in lens.read(run, steps, -1, None if jacobians is None else jacobians[step]).items():
            best = logits[0].float().softmax(-1).topk(min(top, logits.shape[1]))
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


def section(trials: list[Row]) -> tuple[Section, Row]:
    (look,), tokens = select(trials, kind="look"), without_kind(trials, "top_token")
    grid = [
        key
        | {
            f"{name['lens']} lens": "  ".join(f"{row['token']!r} {row['probability']:.0%}" for row in rows)
            for name, rows in group(at_site, ["lens"])
        }
        for key, at_site in group(tokens, ["site"])
    ]
    text = (
        f"The model's answer to {look['prompt']!r} begins {look['answer']!r}. Each row has the likeliest tokens at "
        "the last position after one step, under each lens."
    )
    return Section("One prompt", text, tables={"look": grid, "top_tokens": tokens}), {"answer": look["answer"]}
