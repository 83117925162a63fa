"""Parcae: e = Norm(Prelude(tokens)), then s <- Core(decay * s + d * B e) for each recurrence, then Coda(C s).

Every odd block also adds an embedding of each token to its attention's values. The tokens are thus a third channel
into the core and the coda, which a swap of the injection leaves behind. No block of transformers has this maths.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Literal, NamedTuple, Self

import torch
from jaxtyping import Int
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from huginn_eval.depth.architecture import Config, require_whole_heads, unlike
from huginn_eval.depth.injected import InjectedArchitecture, InjectedModel
from huginn_eval.depth.layers import Context, Hidden, Norm, Tokens, attend, through, widened
from rlt.engine.looped import Channel
from rlt.models.primitives import Rotation, rotate_pairs, rotation

GATE_WIDTH = 32  # the first features of a block's input, which say how much of a token's embedding each head gets
SWITCHED_OFF = "bias qk_bias use_abacus debias_attention center_attention clip_qkv logit_softcap"
RELEASED = [f"SandyResearch/parcae-{size}" for size in ("140m", "370m", "770m", "1.3b")]


class Rope(BaseModel, frozen=True):
    rope_base: PositiveFloat
    use_rope: Literal[True] = True
    rope_condense_ratio: Literal[1] = 1


class ParcaeArchitecture(InjectedArchitecture):
    FAMILY = "Parcae"
    FIXED: ClassVar[Config] = (
        {"_class_name": "ParcaeConfig", "block_class_name": "TransformerPreNormBlock", "norm_class_name": "RMSNorm"}
        | {"mlp_class_name": "BaseMLP", "nonlin_name": "ReLU2", "injection_type": "diagonal", "qk_norm": True}
        | {"init_strategy": "scaled-zero", "state_init": "like-init", "mup_model_scaling_factor": 1}
        | {"prelude_norm": True, "tie_embeddings": True, "randomize_positions_from": None}
        | dict.fromkeys(SWITCHED_OFF.split(), False)
    )

    heads: PositiveInt = Field(alias="num_attention_heads")
    core_mlp_width: PositiveInt = Field(alias="recurrent_intermediation_embedding_dimension")
    rope_settings: Rope

    @property
    def state_sigma(self) -> float:
        return math.sqrt(0.4 / self.width)

    @model_validator(mode="after")
    def _is_as_released(self) -> Self:
        require_whole_heads(self.width, self.heads)
        if self.core % 2 or (self.prelude + self.coda) % 2:  # the tokens would then enter other blocks
            raise ValueError("Parcae needs an even number of blocks in its core, and in all")
        if self.width < GATE_WIDTH:
            raise ValueError(f"Parcae needs a width of at least {GATE_WIDTH}, not {self.width}")
        return self

    @classmethod
    def differences(cls, config: Config) -> list[str]:
        heads, width = config.get("num_attention_heads"), config.get("n_embd")
        same = {"num_key_value_heads": heads, "recurrent_num_attention_heads": heads}
        same["recurrent_embedding_dimension"] = width
        return super().differences(config) + unlike(config, {key: same[key] for key in same if config.get(key)})


class Loop(NamedTuple):
    state: Hidden
    injection: Hidden
    tokens: tuple[Hidden, ...]  # as each odd block of the core and the coda embeds them


class Attention(nn.Module):
    def __init__(self, sizes: ParcaeArchitecture, reads_tokens: bool) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.c_q, self.c_k, self.c_v, self.c_proj = (nn.Linear(sizes.width, sizes.width, bias=False) for _ in range(4))
        if reads_tokens:
            self.ve_gate = nn.Linear(GATE_WIDTH, sizes.heads, bias=False)

    def forward(self, x: Hidden, context: Context, tokens: Hidden | None) -> Hidden:
        queries, keys, values = (one(x).unflatten(-1, (self.heads, -1)) for one in (self.c_q, self.c_k, self.c_v))
        if tokens is not None:
            values = values + 2 * self.ve_gate(x[..., :GATE_WIDTH]).sigmoid()[..., None] * tokens.view_as(values)
        turned = (rotate_pairs(widened(one), context.rotation) for one in (queries, keys))
        queries, keys = (F.rms_norm(one, one.shape[-1:]).to(x.dtype) for one in turned)
        return self.c_proj(attend(queries, keys, values, context))


class MLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.fc, self.proj = nn.Linear(width, inner, bias=False), nn.Linear(inner, width, bias=False)

    def forward(self, x: Hidden) -> Hidden:
        return self.proj(0.5 * self.fc(x).relu().square())


class Block(nn.Module):
    def __init__(self, sizes: ParcaeArchitecture, number: int) -> None:
        super().__init__()
        after_prelude = number - sizes.prelude
        self.table = (number if after_prelude < 0 else after_prelude) // 2 if number % 2 else None
        self.norm_1, self.norm_2 = (Norm(sizes.width, sizes.norm_eps) for _ in range(2))
        self.attn = Attention(sizes, reads_tokens=self.table is not None)
        self.mlp = MLP(sizes.width, sizes.core_mlp_width if 0 <= after_prelude < sizes.core else sizes.mlp_width)

    def forward(self, x: Hidden, context: Context, tokens: tuple[Hidden, ...]) -> Hidden:
        """`tokens` holds the embeddings of the prelude's odd blocks, or else those of all the later ones."""
        x = x + self.attn(self.norm_1(x), context, None if self.table is None else tokens[self.table])
        return x + self.mlp(self.norm_2(x))


class Adapter(nn.Module):
    """One step, of a learned length, of a linear system whose state decays."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.A_log, self.dt_bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))
        self.B = nn.Parameter(torch.eye(width))

    def forward(self, state: Hidden, injection: Hidden) -> Hidden:
        length = F.softplus(widened(self.dt_bias))
        decay = torch.exp(-length * widened(self.A_log).exp())
        return (decay * state + length * F.linear(injection, self.B)).to(state.dtype)


class Parcae(InjectedModel):
    ARCHITECTURE, JOINING, UNPREFIXED = ParcaeArchitecture, "attn.c_proj", ("value_embeds.",)
    WEIGHT_FILES = ("pytorch_model.bin", "model.safetensors")
    TOKENIZERS: ClassVar[Mapping[str, str]] = dict.fromkeys(RELEASED, "SandyResearch/parcae-tokenizer")

    def __init__(self, sizes: ParcaeArchitecture) -> None:
        super().__init__(sizes, partial(Block, sizes), partial(Adapter, sizes.width))
        self.ln_prelude, self.C = Norm(sizes.width, sizes.norm_eps), nn.Linear(sizes.width, sizes.width, bias=False)
        odd = range(1, sizes.prelude + sizes.core + sizes.coda, 2)
        self.value_embeds = nn.ModuleDict({str(n): nn.Embedding(sizes.vocabulary, sizes.width) for n in odd})
        tokens = Channel("reread", injected=False, axes="tables batch positions (heads width)", heads=sizes.heads)
        self.channels = {**self.channels, "tokens": tokens}

    def rotation(self, positions: Int[Tensor, "batch time"]) -> Rotation:
        return rotation(positions[..., None], self.architecture.head_width, self.architecture.rope_settings.rope_base)

    def start(self, input_ids: Tokens, context: Context, state: Hidden | None) -> Loop:
        assert state is not None
        tokens, early = tuple(table(input_ids) for table in self.value_embeds.values()), len(self.prelude) // 2
        injection = self.ln_prelude(through(self.prelude, self.wte(input_ids), context, tokens[:early]))
        return Loop(state, injection, tokens[early:])

    def step(self, loop: Loop, context: Context) -> Loop:
        merged = self.adapter(loop.state, loop.injection)
        return loop._replace(state=through(self.core_block, merged, context, loop.tokens))

    def after_loop(self, loop: Loop, context: Context, last_only: bool = False) -> Hidden:
        return through(self.coda, self.C(loop.state), context, loop.tokens)
