"""Ouro: s = Embedding(tokens), then s <- Norm(Layers(s)) for each recurrence, then logits = Head(s).

Nothing is injected, so the state is the only channel, and must carry the input too. After each recurrence a gate
gives the probability of stopping there. The attention, the MLP and the norms are Llama's.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch
from jaxtyping import Float, Int
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

from huginn_eval.depth.architecture import MOST_BLOCKS, Architecture, Config, require_whole_heads
from huginn_eval.depth.layers import Context, Hidden, Tokens, through, wide_linear
from huginn_eval.depth.llama import llama_config, rotary_embedding
from huginn_eval.depth.model import HIDDEN, DepthModel, Stages, marks
from rlt.engine.looped import Channel
from rlt.models.primitives import Rotation

SWITCHED_OFF = ("rope_scaling", "use_sliding_window", "use_loop_embeddings", "input_embedding_injection_coefficient")


class OuroArchitecture(Architecture):
    FAMILY = "Ouro"
    FIXED: ClassVar[Config] = {"model_type": "ouro", "hidden_act": "silu"} | dict.fromkeys(SWITCHED_OFF)

    width: PositiveInt = Field(alias="hidden_size")
    heads: PositiveInt = Field(alias="num_attention_heads")
    key_value_heads: PositiveInt | None = Field(None, alias="num_key_value_heads")
    head_dim: PositiveInt | None = None
    mlp_width: PositiveInt = Field(alias="intermediate_size")
    core: PositiveInt = Field(alias="num_hidden_layers", le=MOST_BLOCKS)
    vocabulary: PositiveInt = Field(alias="vocab_size")
    context: PositiveInt = Field(alias="max_position_embeddings")
    recurrences: PositiveInt = Field(alias="total_ut_steps")
    rope_theta: PositiveFloat
    norm_eps: PositiveFloat = Field(alias="rms_norm_eps")
    tie_word_embeddings: bool = False
    early_exit_threshold: float = Field(1.0, ge=0)

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @field_validator("early_exit_threshold", mode="before")
    @classmethod
    def _null_is_never(cls, threshold: object) -> object:
        return 1.0 if threshold is None else threshold

    @model_validator(mode="after")
    def _heads_are_whole(self) -> Self:
        require_whole_heads(self.heads * self.head_width, self.heads, self.key_value_heads)
        return self

    @classmethod
    def differences(cls, config: Config) -> list[str]:
        found = super().differences(config)
        if config.get("value_residual_mix") is not None:  # it needs no weights, so nothing else betrays it
            found.append("it has value_residual_mix, as MacroStories does")
        if config.get("early_exit_step") is not None:
            found.append("it has early_exit_step; remove that, and give recurrences= instead")
        if (config.get("rope_parameters") or {}).get("rope_type", "default") != "default":
            found.append("its rope_parameters scale RoPE")
        if any(kind != "full_attention" for kind in config.get("layer_types") or ()):
            found.append("its layer_types have a sliding window")
        return found


class Pass(NamedTuple):
    state: Hidden


class Block(nn.Module):
    """u = x + N2(Attention(N1(x))), y = u + N4(MLP(N3(u))): each branch is normalised on both sides."""

    def __init__(self, config: LlamaConfig, number: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = LlamaAttention(config, number), LlamaMLP(config)
        norms = [LlamaRMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(4)]
        self.input_layernorm, self.input_layernorm_2 = norms[:2]
        self.post_attention_layernorm, self.post_attention_layernorm_2 = norms[2:]

    def forward(self, x: Hidden, context: Context) -> Hidden:
        attended, _ = self.self_attn(self.input_layernorm(x), context.rotation, context.mask, context.cache)
        x = x + self.input_layernorm_2(attended)
        return x + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(x)))


class Ouro(DepthModel):
    ARCHITECTURE, PREFIX, EMBEDDING, JOINING = OuroArchitecture, "model.", "embed_tokens", "self_attn.o_proj"
    channels: Mapping[str, Channel] = {"state": Channel("carried", axes=HIDDEN)}

    def __init__(self, sizes: OuroArchitecture) -> None:
        super().__init__(sizes)
        config = llama_config(sizes, {})
        self.exit_threshold = sizes.early_exit_threshold
        self.embed_tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.rotary = rotary_embedding(config)
        self.layers = nn.ModuleList(Block(config, number) for number in range(sizes.core))
        self.norm = LlamaRMSNorm(sizes.width, sizes.norm_eps)
        self.early_exit_gate = nn.Linear(sizes.width, 1)
        if not sizes.tie_word_embeddings:
            self.lm_head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def stages(self) -> Stages:
        return Stages([], dict(self.layers.named_children()), [])

    def rotation(self, positions: Int[Tensor, "batch time"]) -> Rotation:
        return self.rotary(self.embedding, positions)

    def start(self, input_ids: Tokens, context: Context, state: Hidden | None) -> Pass:
        return Pass(self.embed_tokens(input_ids) if state is None else state)

    def step(self, loop: Pass, context: Context) -> Pass:
        return Pass(self.norm(through(self.layers, loop.state, context)))

    def after_loop(self, loop: Pass, context: Context, last_only: bool = False) -> Hidden:
        return loop.state

    def exit_gate(self, loop: Pass) -> Float[Tensor, "... time"]:
        """The probability of stopping at this state, for a token that has not stopped before."""
        return wide_linear(loop.state, self.early_exit_gate.weight, self.early_exit_gate.bias)[..., 0].sigmoid()

    def exit_probabilities(
        self, input_ids: Tokens, recurrences: int | None = None, attention_mask: Tokens | None = None
    ) -> Float[Tensor, "recurrences batch time"]:
        """For each token, the probability of stopping after each recurrence."""
        context = self.context(input_ids.shape[1], *marks(input_ids, attention_mask))
        return self._exits(torch.stack([loop.state for loop in self.unroll(input_ids, context, recurrences)]))

    def final_loop(self, loops: Iterator[Any]) -> Pass:
        """Each token's state at the first recurrence by which its exit probabilities add up to the threshold."""
        if self.exit_threshold >= 1:  # only rounding could make them add up to 1 before the last
            return super().final_loop(loops)
        states = torch.stack([loop.state for loop in loops])
        exits = (self._exits(states)[:-1].cumsum(0) < self.exit_threshold).sum(0)
        return Pass(states.take_along_dim(exits[None, ..., None], 0)[0])

    def _exits(self, states: Float[Tensor, "recurrences batch time width"]) -> Tensor:
        gates = self.exit_gate(Pass(states))
        unspent = torch.cat([torch.ones_like(gates[:1]), (1 - gates[:-1]).cumprod(0)])
        return torch.cat([gates[:-1] * unspent[:-1], unspent[-1:]])
