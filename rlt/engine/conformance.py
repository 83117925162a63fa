"""Say in words what an adapter gets wrong, before an experiment turns that into a number."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from toolz import groupby
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlt.causal.checks import is_same
from rlt.engine.arms import Site, Write
from rlt.engine.layouts import Layout
from rlt.engine.looped import Inputs, Looped, State
from rlt.engine.rollouts import Rollout, run_arm, tensors_in
from rlt.runs.weights import evaluation_mode

SEEDS = (7, 8, 9)


def check_model(model: Looped, prompts: Sequence[str]) -> None:
    """Raise a `ValueError` that lists the model's faults. Two of the prompts should have one length."""
    required = ("start", "steps", "step", "readout")
    missing = [name for name in required if not model.offers(name)]
    missing += [name for name in ("channels", "prompter") if not getattr(model, name, None)]
    if "prompter" not in missing and not hasattr(model.prompter, "whole_words"):
        missing.append("prompter.whole_words (false if a token may extend the one before it, as a digit does)")
    if missing:
        raise ValueError(f"{type(model).__name__} lacks {' and '.join(missing)}, which every Looped model needs")
    distinct = dict.fromkeys(tuple(model.prompter.prompt(text)) for text in prompts)
    first, second, *_ = max(groupby(len, distinct).values(), key=len) * 2
    if found := faults(model, torch.tensor([first, second, first], device=model.device)):
        raise ValueError(f"{type(model).__name__} does not keep to the protocol. {' '.join(found)}")


@torch.no_grad()
def faults(model: Looped, inputs: Inputs) -> list[str]:
    """Those of the first stage that has any, since a later stage relies on it. `inputs` has three rows."""
    with evaluation_mode(model.module):
        for stage in (_shapes, _purity, _rows, _channels, _optional_parts, _sites):
            if found := list(dict.fromkeys(stage(model, inputs))):
                return found
    return []


def _shapes(model: Looped, inputs: Inputs) -> Iterator[str]:
    state = model.start(inputs, SEEDS)
    if not hasattr(state, "_replace"):
        yield f"`start` gives a {type(state).__name__}, and a state is a NamedTuple."
        return
    if missing := [name for name in model.channels if name not in state._fields]:
        yield f"The channel {missing[0]} is no field of the state, which has {', '.join(state._fields)}."
        return
    following = model.step(state, inputs, 0)
    if type(following) is not type(state):
        yield f"`step` gives a {type(following).__name__}, and must give the next state alone."
        return
    for rows in (2, 3):
        state = model.step(model.start(inputs[:rows], SEEDS[:rows]), inputs[:rows], 0)
        for name, value in state._asdict().items():
            if any(not tensor.ndim or len(tensor) != rows for tensor in tensors_in(value)):
                yield f"{name} holds a tensor whose first axis is not the batch."
    for name in model.channels:
        if not tensors_in(value := getattr(state, name)) and value is not None:
            yield f"The channel {name} is a {type(value).__name__}, and must be a tensor or tuples of tensors."
    if model.output:
        output, axes = getattr(state, model.output), 2 + model.channels[model.output].has("positions")
        if not isinstance(output, Tensor) or output.ndim != axes:
            yield (
                f"The first carried channel, {model.output}, must be one tensor with the axes 'batch width' or 'batch "
                "positions width', and its Channel must name them."
            )
    logits = model.readout(state, inputs)
    if not isinstance(logits, Tensor) or logits.ndim != 2 + model.grid or len(logits) != len(inputs):
        wanted = "[batch, cells, vocab]" if model.grid else "[batch, vocab], for the answer's next token alone"
        yield f"`readout` must give logits of the shape {wanted}."


def _purity(model: Looped, inputs: Inputs) -> Iterator[str]:
    """Each call is made twice, with another run's calls between."""
    hint = "It may draw random numbers without the seeds, or keep something on the model between calls."
    state, other = model.start(inputs, SEEDS), inputs.roll(1, 0)
    Rollout(model, other, SEEDS).logits()
    if not _agree(model, state, model.start(inputs, SEEDS)):
        yield f"`start` gives another state when it is called again. {hint}"
    for k in range(model.steps(inputs) + 1):
        name, arguments = ("step", (inputs, k)) if k < model.steps(inputs) else ("readout", (inputs,))
        method, before = getattr(model, name), _copy(state)
        result = _copy(method(state, *arguments))
        if changed := _differing(model, before, state):
            yield f"`{name}` writes to {changed[0]} in place, and must leave its state as it was."
            return
        if k in (0, model.steps(inputs)):
            Rollout(model, other, SEEDS).logits()
        if not _agree(model, result, method(state, *arguments)):
            yield f"`{name}` is not pure: it gives something else when it is called again on the same state. {hint}"
            return
        state = result


def _rows(model: Looped, inputs: Inputs) -> Iterator[str]:
    together = Rollout(model, inputs, SEEDS).logits()
    alone = torch.cat([Rollout(model, inputs[[row]], [seed]).logits() for row, seed in enumerate(SEEDS)])
    if not _agree(model, together, alone):
        yield (
            "The rows of a batch affect each other: a prompt has other logits alone than in a batch. Look for a mean "
            "or a stopping rule over the batch, or for random numbers that do not follow each row's own seed."
        )


def _channels(model: Looped, inputs: Inputs) -> Iterator[str]:
    recipient, theirs = Rollout(model, inputs, SEEDS), inputs.roll(1, 0)
    step = recipient.steps - 1
    if model.over == "tokens":  # the tokens that are still to come are no part of the state
        theirs = torch.cat([theirs[:, :step], inputs[:, step:]], 1)
    donor = Rollout(model, theirs, SEEDS)
    swapped = run_arm(recipient, [Write(Site(name, step)) for name in model.channels], donor=donor)
    if not _agree(model, swapped.logits(), donor.logits()):
        outside = _differing(model, swapped.state(step), donor.state(step))
        cause = f"The state's field {outside[0]} is" if outside else "`step` or `readout` reads `inputs`, which are"
        yield (
            f"There is state outside the channels: with all of the donor's, the logits are not the donor's. "
            f"{cause} no channel. Make a channel of all that a later step needs."
        )
    states = [recipient.state(k) for k in range(recipient.steps + 1)]
    changing = {name for state in states[1:] for name in _differing(model, states[0], state)}
    for name in set(model.with_role("reread")) & changing:
        yield f"The channel {name} is declared as reread, but a step changes it."
    for name in set(model.with_role("carried")) - changing:
        yield f"The channel {name} is declared as carried, but no step changes it, so it is reread."
    if model.causal and model.over == "depth" and model.output:
        other_end = inputs[:1].clone()
        other_end[0, -1] = next((token for token in inputs.flatten() if token != inputs[0, -1]), inputs[0, -1])
        output = getattr(Rollout(model, torch.cat([inputs[:1], other_end]), SEEDS[:1] * 2).state(), model.output)
        if output.ndim == 3 and not _agree(model, output[0, :-1], output[1, :-1]):
            yield "A position sees later ones, so set `causal = False`."


def _optional_parts(model: Looped, inputs: Inputs) -> Iterator[str]:
    run = Rollout(model, inputs, SEEDS)
    state = run.state(0)
    for k in range(run.steps):
        state = model.step(state, inputs, k)
    if model.offers("advance") and not _agree(model, run.logits(), model.readout(state, inputs)):
        yield "`advance` does not give what the same steps give one by one."
    if model.offers("own_logits") and not _agree(model, run.logits(), model.own_logits(inputs, SEEDS)):
        yield "`start`, `step` and `readout` do not give the logits of `own_logits`."
    if model.offers("unembed") and model.output and model.over != "tokens":
        final, logits = run.final_output(), run.logits()
        unembedded = model.unembed(final[:, -1] if final.ndim == 3 else final)
        logits = logits[:, -1] if model.grid else logits
        if not _agree(model, unembedded.where(logits.isfinite(), logits), logits):
            yield (
                "`unembed` of the final state is not the readout, so lenses would aim at another vector. List first "
                "the carried channel that is read out, or give `coda` for what lies between."
            )


def _sites(model: Looped, inputs: Inputs) -> Iterator[str]:
    for rows in (2, 3):
        run = Rollout(model, inputs[:rows], SEEDS[:rows])
        try:
            sites = {site.name: site for site in run.sites()}
            for name, layout in {**model.channels, **model.activations}.items():
                if name not in sites:
                    yield f"The activation {name} is never computed: none of its modules is called."
                else:
                    yield from _axes(run, sites[name], layout)
        except ValueError as error:
            yield f"A site is declared wrongly: {error}."


def _axes(run: Rollout, site: Site, layout: Layout) -> Iterator[str]:
    model, (rows, tokens) = run.model, run.inputs.shape
    for tensor in run.tensors(site):
        declared = f"{site.name} has the shape {list(tensor.shape)} for {rows} prompts of {tokens} tokens, and the axes"
        spans_prompt = model.over == "depth" and tensor.ndim > 2 and tokens in tensor.shape[1:-1]
        if len(tensor) != rows or layout.rank not in (1, tensor.ndim):
            yield f"{declared} {layout.axes!r}, which must name each of those, the batch first."
        elif spans_prompt and not (layout.has("positions") and layout.positions_in(tensor) >= tokens):
            yield f"{declared} {layout.axes!r}, which must say where its positions are."
        elif layout.has("heads"):
            run.tensors(replace(site, heads=(0,)))


def _copy(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


def _agree(model: Looped, first: Any, second: Any) -> bool:
    ours, theirs = tensors_in(first), tensors_in(second)
    if [one.shape for one in ours] != [one.shape for one in theirs]:
        return False
    return all(torch.equal(a, b) or is_same(a, b, model.dtype) for a, b in zip(ours, theirs, strict=True))


def _differing(model: Looped, first: State, second: State) -> list[str]:
    return [name for name in first._fields if not _agree(model, getattr(first, name), getattr(second, name))]
