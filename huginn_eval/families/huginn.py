"""Huginn: e = Prelude(tokens), then s <- Core(A [s; e]) for each recurrence, then logits = Coda(s).

The state s and the injection e are the loop's only two channels. No block of transformers has this maths.
"""

import math
from functools import partial
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Int
from pydantic import PositiveFloat, model_validator
from torch import Tensor, nn

from huginn_eval.depth.architecture import Config, require_whole_heads, unlike
from huginn_eval.depth.injected import InjectedArchitecture, InjectedModel, Loop
from huginn_eval.depth.layers import Context, Hidden, Norm, Tokens, attend, through, widened
from rlt.models.primitives import Rotation, rotate_pairs, rotation, swiglu

STATE_SIGMA = math.sqrt(0.4)  # of an embedding at initialisation, after its scaling by sqrt(width)


class HuginnArchitecture(InjectedArchitecture):
    FAMILY = "Huginn"
    FIXED: ClassVar[Config] = {
        "model_type": "huginn_raven",
        "bias": False,
        "block_class_name": "SandwichBlock",
        "injection_type": "linear",
        "mlp_class_name": "GatedMLP",
        "nonlin_name": "SiLU",
        "norm_class_name": "RMSNorm_llama",
        "qk_bias": True,
        "state_init": "like-init",
        "test_time_noise": 0,
        "tie_embeddings": True,
    }

    rope_base: PositiveFloat = 50_000
    norm_eps: PositiveFloat = 1e-6

    @property
    def state_sigma(self) -> float:
        return STATE_SIGMA

    @model_validator(mode="after")
    def _heads_are_whole(self) -> Self:
        require_whole_heads(self.width, self.heads)
        return self

    @classmethod
    def differences(cls, config: Config) -> list[str]:
        grouped = {"num_key_value_heads": config.get("n_heads")} if "num_key_value_heads" in config else {}
        return super().differences(config) + unlike(config, grouped)

    def to_config(self) -> dict[str, Any]:
        """With what the original code reads beside our sizes."""
        return super().to_config() | {
            "architectures": ["RavenForCausalLM"],
            "vocab_size": self.vocabulary,
            "num_key_value_heads": self.heads,
            "head_dim": self.head_width,
            "n_layers": self.prelude + self.core + self.coda,
        }


class Attention(nn.Module):
    def __init__(self, sizes: HuginnArchitecture) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.Wqkv = nn.Linear(sizes.width, 3 * sizes.width, bias=False)
        self.proj = nn.Linear(sizes.width, sizes.width, bias=False)
        self.qk_bias = nn.Parameter(torch.zeros(2, 1, sizes.heads, sizes.head_width))

    def forward(self, x: Hidden, context: Context, last_only: bool) -> Hidden:
        both, values = self.Wqkv(x).unflatten(-1, (3, self.heads, -1)).split([2, 1], dim=2)
        queries, keys = rotate_pairs(widened(both + self.qk_bias[:, 0]), context.rotation).to(x.dtype).unbind(2)
        return self.proj(attend(queries[:, -1:] if last_only else queries, keys, values.squeeze(2), context))


class MLP(nn.Module):
    def __init__(self, sizes: HuginnArchitecture) -> None:
        super().__init__()
        self.fc = nn.Linear(sizes.width, 2 * sizes.mlp_width, bias=False)
        self.proj = nn.Linear(sizes.mlp_width, sizes.width, bias=False)

    def forward(self, x: Hidden) -> Hidden:
        return self.proj(swiglu(self.fc(x)))


class Block(nn.Module):
    """u = N2(x + Attention(N1(x))), y = N4(u + MLP(N3(u))): the sums themselves are normalised."""

    def __init__(self, sizes: HuginnArchitecture) -> None:
        super().__init__()
        self.attn, self.mlp = Attention(sizes), MLP(sizes)
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = (Norm(sizes.width, sizes.norm_eps) for _ in range(4))

    def forward(self, x: Hidden, context: Context, last_only: bool = False) -> Hidden:
        attended = self.attn(self.norm_1(x), context, last_only)
        x = self.norm_2((x[:, -1:] if last_only else x) + attended)
        return self.norm_4(x + self.mlp(self.norm_3(x)))


class Huginn(InjectedModel):
    ARCHITECTURE, JOINING = HuginnArchitecture, "attn.proj"

    def __init__(self, sizes: HuginnArchitecture) -> None:
        super().__init__(sizes, lambda _: Block(sizes), partial(nn.Linear, 2 * sizes.width, sizes.width, bias=False))

    def rotation(self, positions: Int[Tensor, "batch time"]) -> Rotation:
        """The two added axes are those of query-or-key and of the heads."""
        return rotation(positions[..., None, None], self.architecture.head_width, self.architecture.rope_base)

    def start(self, input_ids: Tokens, context: Context, state: Hidden | None) -> Loop:
        assert state is not None
        embedded = self.wte(input_ids) * math.sqrt(self.architecture.width)
        return Loop(state, through(self.prelude, embedded, context))

    def step(self, loop: Loop, context: Context) -> Loop:
        merged = self.adapter(torch.cat([loop.state, loop.injection], -1))
        return loop._replace(state=through(self.core_block, merged, context))

    def after_loop(self, loop: Loop, context: Context, last_only: bool = False) -> Hidden:
        x = self.ln_f(loop.state)
        for index, block in enumerate(self.coda, 1):
            x = block(x, context, last_only and index == len(self.coda))
        return x
