"""Any depth family for the engine. A step is a recurrence; the layers are numbered through prelude, core and coda."""

import copy
from collections.abc import Sequence
from functools import lru_cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

from huginn_eval.depth.layers import Context, Hidden
from huginn_eval.depth.model import HIDDEN, DepthModel, draw_state
from rlt import backend
from rlt.engine.looped import BEFORE, Activation, Inputs, Logits, Looped, State, Vectors

LENGTHS_KEPT = 8  # of a prompt, with their rotations and masks


class LoopedDepth(Looped):
    """With `bidirectional`, which is for a prefix LM, the prompt's tokens see each other; an answer's stay causal."""

    def __init__(self, model: DepthModel, recurrences: int, bidirectional: bool = False) -> None:
        if model.exit_threshold < 1:
            raise ValueError(
                f"with early_exit_threshold={model.exit_threshold}, the model reads each token where its gate exits, "
                "and the experiments read after the last recurrence; set it to 1 in config.json"
            )
        self.model = self.module = model
        self.channels, self.stages = model.channels, model.stages()
        self.recurrences, self.max_tokens = recurrences, model.architecture.context
        self.causal, self.written = not bidirectional, 0
        self._contexts = lru_cache(LENGTHS_KEPT)(self._make_context)
        self._packed: Context | None = None
        blocks = [*self.stages.prelude, *self.stages.core.values(), *self.stages.coda]
        joining, heads = [block.get_submodule(model.JOINING) for block in blocks], model.architecture.heads
        self.activations = {
            "attention": Activation(joining, "input", axes="batch positions (heads width)", heads=heads),
            "mlp": Activation([block.get_submodule("mlp") for block in blocks], axes=HIDDEN),
            "residual": Activation(blocks, axes=HIDDEN),
        }

    def offers(self, method: str) -> bool:
        by_family = {"coda": bool(self.stages.coda), "exit_chance": hasattr(self.model, "exit_gate")}
        return by_family[method] if method in by_family else super().offers(method)

    def answering(self, written: int) -> Looped:
        if self.causal:
            return self
        other = copy.copy(self)
        other.written = written
        return other

    def at_positions(self, positions: Int[Tensor, " batch"], length: int) -> Looped:
        packed = copy.copy(self)
        # The rotations of a whole prompt, since some families scale them by its length.
        cosines, sines = (table[0, positions, None] for table in self._contexts(length, 0).rotation)
        packed._packed = Context(positions[:, None], (cosines, sines))
        return packed

    def start(self, inputs: Inputs, seeds: Sequence[int]) -> State:
        return self.model.start(inputs, self._context(inputs), self._initial_states(inputs, seeds))

    def steps(self, inputs: Inputs) -> int:
        return self.recurrences

    def step(self, state: State, inputs: Inputs, k: int) -> State:
        return self.model.step(state, self._context(inputs))

    def readout(self, state: State, inputs: Inputs) -> Logits:
        # Under hooks, which run plain, the last block has all positions, as every other has.
        return self.unembed(self.model.after_loop(state, self._context(inputs), not backend.is_plain())[:, -1])

    def coda(self, state: State, inputs: Inputs) -> Hidden:
        return self.model.after_loop(state, self._context(inputs))

    def exit_chance(self, state: State, inputs: Inputs) -> Float[Tensor, " batch"]:
        return self.model.exit_gate(state)[:, -1]  # type: ignore[operator]

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        prefix = self._prefix(inputs.shape[1], self.written)
        types = None if prefix is None else prefix.expand_as(inputs)
        state = self._initial_states(inputs, seeds)
        return self.model(inputs, self.recurrences, state, last_only=True, token_type_ids=types)[:, 0]

    def unembed(self, vectors: Vectors) -> Logits:
        return self.model.unembed(vectors)

    def token_directions(self, tokens: Int[Tensor, " batch"], vectors: Vectors) -> Vectors:
        return self.model.head[tokens]

    def state_label(self, steps: int) -> str:
        """In a family without a coda, the state is not a block's output: a norm comes between."""
        last_block = f".{len(self.stages.core) - 1}" if self.stages.coda else ""
        return f"recurrence.{steps - 1}{last_block}"

    def layer_label(self, step: int, layer: int) -> str:
        after_prelude = layer - len(self.stages.prelude)
        if step == BEFORE:
            return f"prelude.{layer}"
        if step == self.recurrences:
            return f"coda.{after_prelude - len(self.stages.core)}"
        return f"recurrence.{step}.{list(self.stages.core)[after_prelude]}"

    def _context(self, inputs: Inputs) -> Context:
        return self._packed or self._contexts(inputs.shape[1], self.written)

    def _make_context(self, time: int, written: int) -> Context:
        return self.model.context(time, prefix=self._prefix(time, written))

    def _prefix(self, time: int, written: int) -> Tensor | None:
        return None if self.causal else torch.arange(time, device=self.device)[None] < time - written

    def _initial_states(self, inputs: Inputs, seeds: Sequence[int]) -> Hidden | None:
        sizes = self.model.architecture
        if not sizes.state_sigma:
            return None
        states = [draw_state((inputs.shape[1], sizes.width), seed, sizes.state_sigma) for seed in seeds]
        return torch.stack(states).to(self.model.embedding)
