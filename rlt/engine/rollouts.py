"""A batch's way through a loop, clean or under an arm. A state is computed when it is first asked for, and kept."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from rlt import backend
from rlt.engine.arms import Noise, Site, Write
from rlt.engine.hooks import AttentionCall, AttentionWatcher, visiting
from rlt.engine.layouts import take
from rlt.engine.looped import BEFORE, Inputs, Logits, Looped, State
from rlt.engine.writing import layout_of, picks_of, written
from rlt.runs.weights import evaluation_mode

Recording = dict[tuple[str, int], Tensor]  # activations, by name and layer


class Rollout:
    """The clean run of a batch of prompts. Give a recipient and its donor the same seeds."""

    def __init__(self, model: Looped, inputs: Inputs, seeds: Sequence[int] | None = None) -> None:
        self.model, self.inputs = model, inputs
        self.steps = self.stop = model.steps(inputs)
        self.seeds = list(range(len(inputs)) if seeds is None else seeds)
        if len(self.seeds) != len(inputs):
            raise ValueError(f"{len(inputs)} prompts need as many seeds, not {len(self.seeds)}")
        self.writes: dict[int, list[Write]] = {}  # by step
        self.sources: Mapping[str, Rollout] = {}
        self._unchanged: Rollout | None = None  # under an arm, the run that this one equals before its first write
        self._spans: dict[Write, slice] = {}  # the rows that each write changes, where several arms share the batch
        self._states: dict[int, State] = {}
        self._recordings: dict[tuple[str, int], Recording] = {}
        self._logits: Logits | None = None

    def state(self, step: int | None = None) -> State:
        """What enters `step`; by default, what enters the readout."""
        step = self.stop if step is None else step
        if not 0 <= step <= self.steps:
            raise ValueError(f"there is no step {step}: states enter 0 to {self.steps}, the last being the readout")
        first = min(self.writes, default=BEFORE)
        if self._unchanged and step < first:
            return self._unchanged.state(step)
        if not self._states:
            entering = self._unchanged.state(first) if self._unchanged and first > BEFORE else self._compute(BEFORE)
            self._enter(max(0, first), entering)
        while step not in self._states:
            known = max(one for one in self._states if one < step)
            if self.model.offers("advance") and not self.activation_writes(known):
                stop = min([step, *(one for one in self.writes if one > known)])
                with self.running():
                    self._enter(stop, self.model.advance(self._states[known], self.inputs, known, stop))
            else:
                self._enter(known + 1, self._compute(known))
        return self._states[step]

    def logits(self) -> Logits:
        """Of the answer's next token."""
        if self._logits is None:
            self._logits = self.finish(self.model.readout)
        return self._logits

    def finish(self, method: Callable[[State, Inputs], Any]) -> Any:
        """The model's `readout`, `coda` or `write_answers`, under any writes to the readout's activations."""
        state = self.state()
        return self._with_hooks(self.steps, lambda: method(state, self.inputs))

    def output(self, steps: int) -> Tensor:
        """The model's output channel, after so many steps."""
        assert self.model.output
        return getattr(self.state(steps), self.model.output)

    def final_output(self) -> Tensor:
        """What the model unembeds in the end."""
        return self.finish(self.model.coda) if self.model.offers("coda") else self.output(self.stop)

    def stopped(self, steps: int) -> "Rollout":
        """The same run, had the loop stopped after so many steps."""
        early = copy.copy(self)
        early.stop, early._logits, early._recordings = steps, None, {}
        return early

    def rows(self, rows: Sequence[int]) -> "Rollout":
        """The same clean run, for some of the prompts."""
        return self if list(rows) == list(range(len(self.seeds))) else _Rows(self, list(rows))

    def read(self, site: Site) -> Tensor | tuple[Tensor, ...]:
        """A copy of what a site holds: one tensor, or one for each layer and part that it has."""
        tensors = [tensor.clone() for tensor in self.tensors(site)]
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def tensors(self, site: Site) -> list[Tensor]:
        layout_of(self.model, site.name)
        if site.name in self.model.channels:
            groups = [tensors_in(getattr(self.state(site.step), site.name))]
        else:
            groups = [[self._recorded(site)[site.name, layer]] for layer in self.layers_of(site)]
        return [take(one[at], picks) for one in groups for at, picks in picks_of(self.model, site, one).items()]

    def sites(self, names: Iterable[str] | None = None) -> list[Site]:
        """Each channel at each step, and each activation at each step and layer, in the order of the computation."""
        names = [*self.model.channels, *self.model.activations] if names is None else list(names)
        activations = [name for name in names if name in self.model.activations]
        one, found = self if self.writes else self.rows([0]), []
        for step in range(BEFORE, self.steps + 1):
            if step in self.channel_steps:
                found += [Site(name, step) for name in names if name in self.model.channels]
            found += [Site(name, step, layers=(layer,)) for name, layer in one.record(activations, step)]
        return found

    @property
    def channel_steps(self) -> range:
        """Those at which a channel can be written. A loop over tokens has answered by the end of its last step."""
        return range(self.steps + (self.model.over != "tokens"))

    def layers_of(self, site: Site) -> list[int]:
        """Those that an activation's site means."""
        computed = [layer for _, layer in self._recorded(site)]
        if not computed or not set(site.layers or ()) <= set(computed):
            raise ValueError(f"step {site.step} computes {site.name} in the layers {computed} only")
        return list(dict.fromkeys(site.layers or computed))

    def record(self, names: Sequence[str], step: int) -> Recording:
        """Those of these activations that `step` computes. It runs that step again."""
        found: Recording = {}
        if names:
            self._compute(step, names, found)
        return found

    def attention_calls(self, step: int) -> list[AttentionCall]:
        """Those of one step of a clean run. It runs that step, and keeps the result if that was not yet known."""
        self.state(step)
        with self.model.fast_products(), backend.plain(), AttentionWatcher() as watcher:
            result = self._compute(step)
        if step < self.steps:
            self._states.setdefault(step + 1, result)
        elif self._logits is None:
            self._logits = result
        return watcher.calls

    def _recorded(self, site: Site) -> Recording:
        if (site.name, site.step) not in self._recordings:
            self._recordings[site.name, site.step] = self.record([site.name], site.step)
        return self._recordings[site.name, site.step]

    def _compute(self, step: int, names: Sequence[str] = (), found: Recording | None = None) -> Any:
        model, inputs = self.model, self.inputs
        if step == BEFORE:
            return self._with_hooks(step, lambda: model.start(inputs, self.seeds), names, found)
        state = self.state(self.stop if step == self.steps else step)
        if step == self.steps:
            return self._with_hooks(step, lambda: model.readout(state, inputs), names, found)
        return self._with_hooks(step, lambda: model.step(state, inputs, step), names, found)

    @cached_property
    def _is_training(self) -> bool:
        if self.sources:
            return self.sources["recipient"]._is_training
        return any(module.training for module in self.model.module.modules())

    @contextmanager
    def running(self) -> Iterator[None]:
        """How every method of the model is called. Dropout would make an arm differ from the clean run by chance."""
        mode = evaluation_mode(self.model.module) if self._is_training else nullcontext()
        with mode, self.model.fast_products():
            yield

    def activation_writes(self, step: int) -> list[Write]:
        return [write for write in self.writes.get(step, ()) if write.site.name in self.model.activations]

    def _with_hooks(
        self, step: int, compute: Callable[[], Any], names: Sequence[str] = (), found: Recording | None = None
    ) -> Any:
        """`compute()`, under the step's writes to activations, and with those in `names` kept in `found`."""
        # A source may run the same modules, so it is read before they are hooked.
        waiting = {write: self.given(write) for write in self.activation_writes(step)}
        if not waiting and not names:
            with self.running():
                return compute()

        def visit(name: str, layer: int, value: Tensor) -> Tensor:
            """The model may go on to change the value in place, so it shares no memory with a source or a recording."""
            for write in [one for one in waiting if (one.site.name, one.site.layers) == (name, (layer,))]:
                value = self._written([value], write, waiting.pop(write))[0].clone()
            if found is not None and name in names:
                found[name, layer] = value.clone()
            return value

        wanted = [*names, *(write.site.name for write in waiting)]
        with self.running(), visiting({name: self.model.activations[name] for name in wanted}, visit):
            result = compute()
        for write in waiting:
            raise ValueError(f"step {step} does not compute {write.site.name} in layer {write.site.layers[0]}")  # type: ignore[index]
        return result

    def _enter(self, step: int, state: State) -> None:
        """Keep what enters a step, after the writes to its channels."""
        for write in self.writes.get(step, ()):
            if (name := write.site.name) in self.model.channels:
                leaves, tree = tree_flatten(getattr(state, name))
                new = iter(self._written(tensors_in(leaves), write, self.given(write)))
                leaves = [next(new) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                state = state._replace(**{name: tree_unflatten(leaves, tree)})
        self._states[step] = state

    def _written(self, tensors: list[Tensor], write: Write, given: Sequence[Tensor] | None) -> list[Tensor]:
        if (rows := self._spans.get(write)) is None:
            return written(self.model, tensors, write, given, self.seeds)
        parts = written(self.model, [tensor[rows] for tensor in tensors], write, given, self.seeds[rows])
        return [
            tensor.slice_scatter(part, 0, rows.start, rows.stop) for tensor, part in zip(tensors, parts, strict=True)
        ]

    def given(self, write: Write) -> Sequence[Tensor] | None:
        """The source's tensors, or None for a source that follows from the site's own value."""
        source, site = write.source, write.site
        if isinstance(source, Noise) or write.operation == "scale":
            return None
        if not isinstance(source, str):
            return tensors_in(source)
        if source == "zero":
            return [torch.zeros(())]
        if source == "initial":
            return self.sources["recipient"].tensors(replace(site, step=0))
        if (name := "calibration" if source == "mean" else source) not in self.sources:
            raise ValueError(f"the write to {site.name} needs a run named {name}; there are {', '.join(self.sources)}")
        run = self.sources[name]
        tensors = run.tensors(replace(site, step=site.step + run.steps - self.steps))  # runs align at their ends
        return [one.float().mean(0, keepdim=True) for one in tensors] if source == "mean" else tensors


class _Rows(Rollout):
    def __init__(self, whole: Rollout, rows: list[int]) -> None:
        if whole.writes:
            raise ValueError("take rows of the clean runs, before the arm is run on them")
        super().__init__(whole.model, whole.inputs[rows], [whole.seeds[row] for row in rows])
        self._whole, self._rows, self.stop, self._is_training = whole, rows, whole.stop, whole._is_training

    def state(self, step: int | None = None) -> State:
        state = self._whole.state(self.stop if step is None else step)
        return tree_map_only(Tensor, lambda tensor: tensor[self._rows], state)


def run_arm(recipient: Rollout, writes: Iterable[Write], **sources: Rollout) -> Rollout:
    """The recipient's run under these writes, in their order. Only what follows the first of them is computed again.

    The result is differentiable in the writes' tensors, and may be a source for another arm.
    """
    return run_arms(recipient, [writes], **sources)


def run_arms(recipient: Rollout, arms: Sequence[Iterable[Write]], **sources: Rollout) -> Rollout:
    """Several arms in one batch, which has the recipient's rows once for each. That pays where a batch is small."""
    if recipient.writes:
        raise ValueError("the recipient is already under an arm; give all the writes in one list")
    size = len(recipient.seeds)
    unchanged = recipient.rows([*range(size)] * len(arms))
    changed = Rollout(recipient.model, unchanged.inputs, unchanged.seeds)
    changed.sources, changed._unchanged, changed.stop = {"recipient": recipient, **sources}, unchanged, recipient.stop
    for number, arm in enumerate(arms):
        for write in (one for given in arm for one in _checked(given, recipient)):
            changed.writes.setdefault(write.site.step, []).append(write)
            if len(arms) > 1:
                changed._spans[write] = slice(number * size, (number + 1) * size)
    return changed if changed.writes else unchanged


def _checked(write: Write, run: Rollout) -> list[Write]:
    """The write to a channel; or that to an activation, as one for each layer."""
    site, model = write.site, run.model
    layout_of(model, site.name)
    steps = run.channel_steps if site.name in model.channels else range(BEFORE, run.steps + 1)
    if site.step not in steps:
        raise ValueError(f"there is no step {site.step} for {site.name}: they are {steps[0]} to {steps[-1]}")
    if site.name in model.channels:
        return [replace(write)]  # a copy, since two arms may share a write
    layers = list(dict.fromkeys(site.layers or run.layers_of(site)))
    sources = write.source if isinstance(write.source, list | tuple) else [write.source] * len(layers)
    if len(sources) != len(layers):
        raise ValueError(f"{site.name} has {len(layers)} layers there, and its source has {len(sources)} tensors")
    sites = [replace(site, layers=(layer,)) for layer in layers]
    return [replace(write, site=one, source=source) for one, source in zip(sites, sources, strict=True)]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
