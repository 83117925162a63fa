"""Huginn for the engine. A step is a recurrence; the layers are numbered through prelude, core and coda."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from jaxtyping import Int
from torch import Tensor

from huginn_eval.model import Block, Hidden, Huginn, Loop, draw_state
from rlt import backend
from rlt.engine.looped import BEFORE, Activation, Channel, Inputs, Logits, Looped, Vectors

HIDDEN = "batch positions width"
LENGTHS_KEPT = 8  # of a prompt, with their rotations


class LoopedHuginn(Looped):
    channels: Mapping[str, Channel] = {
        "state": Channel("carried", axes=HIDDEN),
        "injection": Channel("reread", axes=HIDDEN),
    }

    def __init__(self, model: Huginn, recurrences: int) -> None:
        self.model = self.module = model
        self.recurrences, self.max_tokens = recurrences, model.architecture.context
        self._context = lru_cache(LENGTHS_KEPT)(model.context)
        blocks: list[Block] = [*model.prelude, *model.core_block, *model.coda]
        heads = model.architecture.heads
        joining = [block.attn.proj for block in blocks]
        self.activations = {
            "attention": Activation(joining, "input", axes="batch positions (heads width)", heads=heads),
            "mlp": Activation([block.mlp for block in blocks], axes=HIDDEN),
            "residual": Activation(blocks, axes=HIDDEN),
        }

    def start(self, inputs: Inputs, seeds: Sequence[int]) -> Loop:
        return Loop(self._initial_states(inputs, seeds), self.model.inject(inputs, self._context(inputs.shape[1])))

    def steps(self, inputs: Inputs) -> int:
        return self.recurrences

    def step(self, state: Loop, inputs: Inputs, k: int) -> Loop:
        return self.model.step(state, self._context(inputs.shape[1]))

    def readout(self, state: Loop, inputs: Inputs) -> Logits:
        # Under hooks, which run plain, the last block has all positions, as every other has.
        hidden = self.model.after_loop(state.state, self._context(inputs.shape[1]), last_only=not backend.is_plain())
        return self.unembed(hidden[:, -1])

    def coda(self, state: Loop, inputs: Inputs) -> Hidden:
        return self.model.after_loop(state.state, self._context(inputs.shape[1]))

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        return self.model(inputs, self.recurrences, self._initial_states(inputs, seeds), last_only=True)[:, 0]

    def unembed(self, vectors: Vectors) -> Logits:
        return self.model.unembed(vectors)

    def token_directions(self, tokens: Int[Tensor, " batch"], vectors: Vectors) -> Vectors:
        return self.model.wte.weight[tokens]

    def state_label(self, steps: int) -> str:
        return f"recurrence.{steps - 1}.{len(self.model.core_block) - 1}"

    def layer_label(self, step: int, layer: int) -> str:
        after_prelude = layer - len(self.model.prelude)
        if step == BEFORE:
            return f"prelude.{layer}"
        if step == self.recurrences:
            return f"coda.{after_prelude - len(self.model.core_block)}"
        return f"recurrence.{step}.{after_prelude}"

    def _initial_states(self, inputs: Inputs, seeds: Sequence[int]) -> Hidden:
        shape = (inputs.shape[1], self.model.architecture.width)
        return torch.stack([draw_state(shape, seed) for seed in seeds]).to(self.model.wte.weight)
