"""What the engine needs from a model. Every experiment is written against this, and none against a model."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from rlt import matmul
from rlt.engine.layouts import Layout
from rlt.engine.prompters import Prompter

State = Any  # a NamedTuple, in which every tensor is batch-first
Inputs = Int[Tensor, "batch time"]
Logits = Float[Tensor, "batch *cells vocab"]
Vectors = Float[Tensor, "batch width"]
Role = Literal["carried", "appended", "reread"]

BEFORE = -1  # the step of an activation that `start` computes; that of the readout's is the number of steps


@dataclass(frozen=True)
class Channel(Layout):
    """A field of the state. Each step rewrites a `carried` one, adds to an `appended` one, and reads a `reread` one."""

    role: Role
    injected: bool = True  # false: it is reread beside the injection, and an arm that swaps that leaves it behind

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.role not in ("carried", "appended", "reread"):
            raise ValueError(f"a channel's role is carried, appended or reread, not {self.role!r}")


@dataclass(frozen=True)
class Activation(Layout):
    """A value inside a step: what one module of each layer gives or takes.

    A module that a step calls several times is listed as often, and each call counts as a layer.
    `patch` maps by position those whose names end in `residual`, and by head those that have an axis of heads.
    """

    modules: Sequence[nn.Module]
    side: Literal["output", "input"] = "output"


class Looped:
    """A model as a pure loop. A subclass gives `channels`, `prompter` and the first four methods.

    The other methods are optional. Without one, the engine takes a slower way, or says what is missing.
    """

    channels: Mapping[str, Channel]
    prompter: Prompter
    activations: Mapping[str, Activation] = {}
    # What a step computes: the whole prompt again, a new position after the prompt, or the prompt's next token.
    over: Literal["depth", "slots", "tokens"] = "depth"
    causal = True  # whether no position sees a later one
    grid = False  # whether the readout is a whole answer, with a cell for each of the last positions
    max_tokens: int | None = None

    def start(self, inputs: Inputs, seeds: Sequence[int]) -> State:
        """What enters step 0. A row's seed fixes whatever is random in its run."""
        raise NotImplementedError

    def steps(self, inputs: Inputs) -> int:
        raise NotImplementedError

    def step(self, state: State, inputs: Inputs, k: int) -> State:
        """What enters step k + 1. `state` is left as it was."""
        raise NotImplementedError

    def readout(self, state: State, inputs: Inputs) -> Logits:
        """The logits of the answer's next token, if the loop stopped here."""
        raise NotImplementedError

    def advance(self, state: State, inputs: Inputs, first: int, stop: int) -> State:
        """Optional, for speed: steps `first` to `stop - 1` at once."""
        raise NotImplementedError

    def write_answers(self, state: State, inputs: Inputs) -> list[str]:
        """Optional, for a model that writes after its loop: each row's whole answer, and nothing else."""
        raise NotImplementedError

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        """Optional: the readout by the model's own forward pass, against which the controls are then checked."""
        raise NotImplementedError

    def unembed(self, vectors: Vectors) -> Float[Tensor, "batch vocab"]:
        """Optional, for lenses: the logits that a vector of the `output` channel gives directly."""
        raise NotImplementedError

    def head_input(self, state: State) -> Tensor:
        """What the logit lens unembeds: the `output` channel, unless that is made from what the head reads."""
        assert self.output
        return getattr(state, self.output)

    def coda(self, state: State, inputs: Inputs) -> Float[Tensor, "batch *positions width"]:
        """Optional, for a model with layers after its loop: what they make of the state, for `unembed` to read."""
        raise NotImplementedError

    def exit_chance(self, state: State, inputs: Inputs) -> Float[Tensor, " batch"]:
        """Optional, for a model that can choose to stop: the chance that it does so here, if it has not before."""
        raise NotImplementedError

    def answering(self, written: int) -> "Looped":
        """The model for inputs that end in so many tokens of its answer, if it treats those unlike the prompt's."""
        return self

    def at_positions(self, positions: Int[Tensor, " batch"], length: int) -> "Looped":
        """Optional, for speed: the model for rows of one token each, from these positions of prompts of this length.

        Its `step` and `readout` must give each token its position, and attend without a mask. The engine supplies the
        keys and values that each call of `scaled_dot_product_attention` lacks.
        """
        raise NotImplementedError

    def fast_products(self) -> AbstractContextManager:
        """Within it, products with large weights take the quickest library. Small models would only pay for it."""
        gains = self._has_large_matrices and self.device.type == "cpu"
        return matmul.FastProducts.where_sure() if gains else nullcontext()

    @cached_property
    def _has_large_matrices(self) -> bool:
        """A loop over tokens does not count, as it has a fast path of its own."""
        return self.over != "tokens" and any(map(matmul.is_large, self.module.parameters()))

    def offers(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Looped, method)

    def token_directions(self, tokens: Int[Tensor, " batch"], vectors: Vectors) -> Vectors:
        """The direction in which `unembed` reads each token. By default, its logit's gradient at these vectors."""
        with torch.enable_grad():
            vectors = vectors.detach().requires_grad_()
            return torch.autograd.grad(self.unembed(vectors).gather(1, tokens[:, None]).sum(), vectors)[0]

    @cached_property
    def step_name(self) -> str:
        """For reports."""
        return {"depth": "recurrence", "slots": "slot", "tokens": "token"}[self.over]

    def readings(self, inputs: Inputs) -> range:
        """The states that lenses and probes read, each by the number of steps that led to it."""
        steps = self.steps(inputs)
        return range(steps) if self.over == "slots" else range(1, steps + 1)  # a slot is read as it is fed back

    def state_label(self, steps: int) -> str:
        """For reports: the state that so many steps lead to."""
        return f"{self.step_name}.{steps + 1 if self.over == 'slots' else steps - 1}"

    def layer_label(self, step: int, layer: int) -> str:
        """For reports: one application of a layer."""
        return f"start.{layer}" if step == BEFORE else f"{self.step_name}.{step}.{layer}"

    def with_role(self, role: Role) -> list[str]:
        return [name for name, channel in self.channels.items() if channel.role == role]

    @property
    def output(self) -> str | None:
        """The channel that lenses, edits and subspaces work on: one tensor, `[batch, *positions, width]`."""
        return next(iter(self.with_role("carried")), None)

    @cached_property
    def module(self) -> nn.Module:
        """All the weights: by default, the modules among the attributes."""
        if isinstance(self, nn.Module):
            return self
        return nn.ModuleDict({name: one for name, one in vars(self).items() if isinstance(one, nn.Module)})

    @property
    def device(self) -> torch.device:
        return next((one.device for one in chain(self.module.parameters(), self.module.buffers())), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        return next((one.dtype for one in self.module.parameters()), torch.float32)
