"""Models to compare the RLT with: recurrence without attention, and attention without recurrence."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from rlt.engine.looped import Activation, Channel
from rlt.models import sites
from rlt.models.layers import Encoder, dropout, matrix
from rlt.models.primitives import History, keep, linear
from rlt.models.recurrent import Logits, Recurrent, Tokens
from rlt.models.scan import scan
from rlt.models.windows import narrowed_windows
from rlt.options import Architecture


class GRUState(NamedTuple):
    output_state: Float[Tensor, "batch width"]  # the hidden state of every layer, the last layer last


class GRU(Recurrent):
    name = "gru"

    def __init__(self, config: Architecture, vocabulary: int = 6, classes: int = 5) -> None:
        super().__init__()
        self.width, self.depth = config.width, config.encoder_depth
        self.embedding = nn.Embedding(vocabulary, self.width)
        self.layers = nn.GRU(self.width, self.width, self.depth, batch_first=True)
        self.head = matrix(classes, self.width)
        self.dropout = dropout(config)

    def initial_state(self, batch: int) -> GRUState:
        return GRUState(self.head.new_zeros(batch, self.depth * self.width))

    def step(self, state: GRUState, tokens: Tokens) -> tuple[Logits, GRUState]:
        hidden = state.output_state.unflatten(1, (self.depth, -1)).transpose(0, 1).contiguous()
        # cuDNN may round to TF32, and has no backward pass in evaluation mode, which lenses need.
        with torch.backends.cudnn.flags(enabled=False) if tokens.is_cuda else nullcontext():
            outputs, hidden = self.layers(self.dropout(self.embedding(tokens)), hidden)
        return self.readout(self.dropout(outputs)), GRUState(hidden.transpose(0, 1).flatten(1))

    def readout(self, output: Tensor) -> Tensor:
        return linear(output[..., -self.width :], self.head)

    def declared_channels(self) -> Mapping[str, Channel]:
        return {"output_state": Channel("carried", axes="batch (layers width)", layers=self.depth)}


class TransformerState(NamedTuple):
    encoder_kv: tuple[History, ...]
    position: int


class Transformer(Recurrent):
    """The RLT's encoder alone."""

    name = "transformer"

    def __init__(self, config: Architecture, vocabulary: int = 6, classes: int = 5) -> None:
        super().__init__()
        config.require_fit(Transformer.name)
        self.config = config
        self.embedding = nn.Embedding(vocabulary, config.width)
        self.encoder = Encoder(config)
        self.head = matrix(classes, config.width)
        self.dropout = dropout(config)

    def initial_state(self, batch: int) -> TransformerState:
        return TransformerState(self.encoder.empty(batch), 0)

    def step(self, state: TransformerState, tokens: Tokens) -> tuple[Logits, TransformerState]:
        encoded, caches = scan(self.encoder, self.dropout(self.embedding(tokens)), state.encoder_kv, state.position)
        logits = linear(self.dropout(encoded), self.head)
        return logits, TransformerState(tuple(caches), state.position + tokens.shape[1])

    def features(self, state: TransformerState) -> dict[str, Tensor]:
        """The newest keys and values of each layer."""
        return super().features(state._replace(encoder_kv=tuple(keep(one, 1) for one in state.encoder_kv)))

    def declared_channels(self) -> Mapping[str, Channel]:
        return {"encoder_kv": sites.cache(self.config.heads)}

    def declared_activations(self) -> Mapping[str, Activation]:
        return sites.encoder_activations(self.encoder, self.config.heads)

    def keeping(self, entries: Mapping[Any, int]) -> AbstractContextManager:
        return narrowed_windows(self, entries)
