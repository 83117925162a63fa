"""Huginn's loop, which Recurrent-Llama and Parcae share: a prelude, a core that rereads its output, and a coda."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import NamedTuple

from jaxtyping import Float
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from huginn_eval.depth.architecture import MOST_BLOCKS, Architecture
from huginn_eval.depth.layers import Hidden, Norm
from huginn_eval.depth.model import HIDDEN, DepthModel, Stages
from rlt.engine.looped import Channel


class Loop(NamedTuple):
    """All that enters a recurrence."""

    state: Hidden
    injection: Hidden


class InjectedArchitecture(Architecture):
    width: PositiveInt = Field(alias="n_embd")
    heads: PositiveInt = Field(alias="n_heads")
    mlp_width: PositiveInt = Field(alias="intermediate_size")
    prelude: PositiveInt = Field(alias="n_layers_in_prelude", le=MOST_BLOCKS)
    core: PositiveInt = Field(alias="n_layers_in_recurrent_block", le=MOST_BLOCKS)
    coda: PositiveInt = Field(alias="n_layers_in_coda", le=MOST_BLOCKS)
    vocabulary: PositiveInt = Field(alias="padded_vocab_size")
    context: PositiveInt = Field(alias="block_size")
    recurrences: PositiveInt = Field(alias="mean_recurrence")
    norm_eps: PositiveFloat

    @property
    def head_width(self) -> int:
        return self.width // self.heads


class InjectedModel(DepthModel):
    """Modules carry the released names."""

    PREFIX, EMBEDDING = "transformer.", "wte"
    channels: Mapping[str, Channel] = {
        "state": Channel("carried", axes=HIDDEN),
        "injection": Channel("reread", axes=HIDDEN),
    }

    def __init__(
        self, sizes: InjectedArchitecture, block: Callable[[int], nn.Module], adapter: Callable[[], nn.Module]
    ) -> None:
        """`block` is given each block's number, counted through prelude, core and coda."""
        super().__init__(sizes)
        numbers = count()
        self.wte = nn.Embedding(sizes.vocabulary, sizes.width)
        self.prelude = nn.ModuleList(block(next(numbers)) for _ in range(sizes.prelude))
        self.adapter = adapter()
        self.core_block = nn.ModuleList(block(next(numbers)) for _ in range(sizes.core))
        self.coda = nn.ModuleList(block(next(numbers)) for _ in range(sizes.coda))
        self.ln_f = Norm(sizes.width, sizes.norm_eps)

    def stages(self) -> Stages:
        return Stages(list(self.prelude), dict(self.core_block.named_children()), list(self.coda))

    def unembed(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... vocab"]:
        return super().unembed(self.ln_f(x))
