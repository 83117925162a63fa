"""HRM-Text: two carried states. A recurrence is `L_cycles` of low <- L(low + high), then high <- H(high + low).

High starts as the embedding, and the head reads it. Nothing is injected. The stacks L and H are transformers' own.
Its loop is not: that switches gradients off in early low cycles, even in evaluation, which would truncate Jacobians.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
from jaxtyping import Int
from pydantic import ConfigDict, Field, PositiveInt
from torch import Tensor, nn
from transformers.models.hrm_text.configuration_hrm_text import HrmTextConfig
from transformers.models.hrm_text.modeling_hrm_text import HrmTextStack

from huginn_eval.depth.architecture import MOST_BLOCKS, Architecture
from huginn_eval.depth.layers import Context, Hidden, Tokens
from huginn_eval.depth.llama import rotary_embedding
from huginn_eval.depth.model import HIDDEN, DepthModel, Stages
from rlt.engine.looped import Channel
from rlt.models.primitives import Rotation


class HrmTextArchitecture(Architecture):
    """The config's other keys are kept, for transformers to read."""

    model_config = ConfigDict(extra="allow")
    FAMILY = "HRM-Text"

    width: PositiveInt = Field(alias="hidden_size")
    heads: PositiveInt = Field(alias="num_attention_heads")
    vocabulary: PositiveInt = Field(alias="vocab_size")
    context: PositiveInt = Field(alias="max_position_embeddings")
    recurrences: PositiveInt = Field(alias="H_cycles")
    low_cycles: PositiveInt = Field(alias="L_cycles", le=MOST_BLOCKS)
    is_causal: Literal[True] = True  # the masks are ours, and would ignore another value


class Cycles(NamedTuple):
    high: Hidden
    low: Hidden


class HrmText(DepthModel):
    ARCHITECTURE, PREFIX, EMBEDDING, JOINING = HrmTextArchitecture, "model.", "embed_tokens", "self_attn.o_proj"
    STACKED: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "attn.gqkv_proj.weight": tuple(f"self_attn.{part}_proj.weight" for part in ("gate", "q", "k", "v")),
        "attn.o_proj.weight": ("self_attn.o_proj.weight",),
        "attn.o_proj.bias": ("self_attn.o_proj.bias",),
        "mlp.gate_up_proj.weight": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
    }
    channels: Mapping[str, Channel] = {"high": Channel("carried", axes=HIDDEN), "low": Channel("carried", axes=HIDDEN)}

    def __init__(self, sizes: HrmTextArchitecture) -> None:
        super().__init__(sizes)
        try:
            config: Any = HrmTextConfig(**sizes.to_config())
        except StrictDataclassError as error:
            raise ValueError(f"config.json does not describe HRM-Text: {' '.join(str(error).split())}") from error
        config._attn_implementation = "sdpa"  # set last: a config can name a kernel on the hub, which is code
        self.prefix_lm, self.embedding_scale = config.prefix_lm, config.embedding_scale
        self.embed_tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.rotary = rotary_embedding(config)
        self.z_L_init = nn.Parameter(torch.zeros(sizes.width))
        self.L_module, self.H_module = HrmTextStack(config), HrmTextStack(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def stages(self) -> Stages:
        stacks = {f"low.{cycle}": self.L_module for cycle in range(self.architecture.low_cycles)}
        stacks["high"] = self.H_module
        core = {f"{name}.{n}": block for name, stack in stacks.items() for n, block in enumerate(stack.layers)}
        return Stages([], core, [])

    def rotation(self, positions: Int[Tensor, "batch time"]) -> Rotation:
        return self.rotary(self.embedding, positions)

    def start(self, input_ids: Tokens, context: Context, state: Hidden | None) -> Cycles:
        """A given `state` is the low one, since the high one is the prompt."""
        high = self.embed_tokens(input_ids) * self.embedding_scale
        return Cycles(high, self.z_L_init.expand_as(high) if state is None else state)

    def step(self, loop: Cycles, context: Context) -> Cycles:
        high, low = loop
        for _ in range(self.architecture.low_cycles):
            low = self.L_module(low + high, context.mask, context.cache, context.rotation)
        return Cycles(self.H_module(high + low, context.mask, context.cache, context.rotation), low)

    def after_loop(self, loop: Cycles, context: Context, last_only: bool = False) -> Hidden:
        return loop.high
