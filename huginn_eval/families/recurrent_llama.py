"""A Llama retrofitted with Huginn's loop: e = Prelude(tokens), s <- Core(A [s; e]), logits = Coda(s).

The blocks are Llama's own. The config imitates Huginn's, down to its `model_type`, and keeps some of Huginn's values
that mean nothing here: `rope_base`, and the ids of the special tokens.
"""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Literal, Self

import torch
from jaxtyping import Int
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from huginn_eval.depth.architecture import Config, require_whole_heads
from huginn_eval.depth.injected import InjectedArchitecture, InjectedModel, Loop
from huginn_eval.depth.layers import Context, Hidden, Tokens
from huginn_eval.depth.llama import llama_config, rotary_embedding
from huginn_eval.families.huginn import HuginnArchitecture
from rlt.models.primitives import Rotation


class InitialValues(BaseModel, frozen=True):
    """They do not follow from the width, as Huginn's do."""

    embed_scale: PositiveFloat
    std: PositiveFloat


class RopeScaling(BaseModel, frozen=True):
    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt


class RecurrentLlamaArchitecture(InjectedArchitecture):
    FAMILY = "Recurrent-Llama"
    FIXED: ClassVar[Config] = {**HuginnArchitecture.FIXED, "qk_bias": False, "tie_embeddings": False}

    key_value_heads: PositiveInt = Field(alias="num_key_value_heads")
    head_dim: PositiveInt | None = None
    rope_theta: PositiveFloat
    rope_scaling: RopeScaling | None = None
    init_values: InitialValues

    @property
    def head_width(self) -> int:
        return self.head_dim or super().head_width

    @property
    def state_sigma(self) -> float:
        return self.init_values.std

    @model_validator(mode="after")
    def _heads_are_whole(self) -> Self:
        require_whole_heads(self.heads * self.head_width, self.heads, self.key_value_heads)
        return self


class RecurrentLlama(InjectedModel):
    ARCHITECTURE, JOINING = RecurrentLlamaArchitecture, "self_attn.o_proj"
    STACKED: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "norm_1.weight": ("input_layernorm.weight",),
        "attn.Wqkv.weight": ("self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"),
        "attn.proj.weight": ("self_attn.o_proj.weight",),
        "norm_2.weight": ("post_attention_layernorm.weight",),
        "mlp.fc.weight": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
        "mlp.proj.weight": ("mlp.down_proj.weight",),
    }
    BETRAYED_BY: ClassVar[Mapping[str, str]] = {"q_norm": "Recurrent-OLMo-2, whose blocks norm their outputs"}

    def __init__(self, sizes: RecurrentLlamaArchitecture) -> None:
        config = llama_config(sizes, sizes.rope_scaling.model_dump() if sizes.rope_scaling else {})
        adapter = partial(nn.Linear, 2 * sizes.width, sizes.width, bias=False)
        super().__init__(sizes, partial(LlamaDecoderLayer, config), adapter)
        self.rotary = rotary_embedding(config)
        self.lm_head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def rotation(self, positions: Int[Tensor, "batch time"]) -> Rotation:
        return self.rotary(self.embedding, positions)

    def start(self, input_ids: Tokens, context: Context, state: Hidden | None) -> Loop:
        assert state is not None
        embedded = self.wte(input_ids) * self.architecture.init_values.embed_scale
        return Loop(state, through_llama(self.prelude, embedded, context))

    def step(self, loop: Loop, context: Context) -> Loop:
        merged = self.adapter(torch.cat([loop.state, loop.injection], -1))
        return loop._replace(state=through_llama(self.core_block, merged, context))

    def after_loop(self, loop: Loop, context: Context, last_only: bool = False) -> Hidden:
        """Unlike Huginn, it has no norm before its coda."""
        return through_llama(self.coda, loop.state, context)


def through_llama(blocks: nn.ModuleList, x: Hidden, context: Context) -> Hidden:
    for block in blocks:
        # The cache goes by position, since releases of transformers differ in its keyword.
        x = block(x, context.mask, context.positions, context.cache, position_embeddings=context.rotation)
    return x
