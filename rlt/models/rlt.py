"""The Recurrent Looped Transformer: a causal encoder, and a decoder that feeds its output back at each token."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor, nn

from rlt.engine.looped import Activation, Channel
from rlt.models import sites
from rlt.models.layers import Core, DecoderLayer, Encoder, Merge, dropout, earlier, gain, matrix
from rlt.models.places import Place, Places
from rlt.models.primitives import History, Sequences, extend, keep, linear, newest, rms_norm
from rlt.models.recurrent import Logits, Recurrent, Tokens
from rlt.models.scan import WHOLE, scan
from rlt.models.windows import narrowed_windows
from rlt.options import Architecture


class State(NamedTuple):
    """All that the RLT carries from one token to the next."""

    output_state: Float[Tensor, "batch width"] | None  # the output at the last chunk's end; RLT-0 has none
    decoder_kv: tuple[History, ...]  # for each layer, the window's earlier positions
    encoder_memory: History  # the keys and values that cross-attention reads
    encoder_kv: tuple[History, ...]  # what the encodings of later tokens will see of this prefix
    position: int
    place: Place | None = None  # of the last token, in a model with separators


class RLT(Recurrent):
    """By default, the study's model for the register task."""

    name = "rlt"

    def __init__(self, config: Architecture | None = None, vocabulary: int = 6, classes: int = 5) -> None:
        super().__init__()
        self.config = config = config or Architecture()
        config.require_fit(RLT.name)
        if max(config.separators, default=0) >= vocabulary:
            raise ValueError(f"separators are numbers of the task's symbols, and none has {max(config.separators)}")
        depth = range(config.decoder_depth)
        self.embedding = nn.Embedding(vocabulary, config.width)
        self.encoder = Encoder(config)
        self.to_memory = matrix(2 * config.width, config.width)
        self.merge = Merge(config) if config.feedback_interval else None
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in depth)
        self.own_cores = None if config.tied else nn.ModuleList(Core(config) for _ in depth)
        self.final_norm = gain(config.width)
        self.head = matrix(classes, config.width)
        self.dropout = dropout(config)
        self.places = Places(config.separators, config.width) if config.separators else None

    def initial_state(self, batch: int) -> State:
        empty = self.encoder.empty(batch)
        output = self.merge.first_output.expand(batch, -1) if self.merge else None
        place = self.head.new_zeros(batch, 1) - 1 if self.places else None  # so that the start token has place 0
        return State(output, empty[:1] * len(self.layers), empty[0], empty, 0, place)

    def step(self, state: State, tokens: Tokens) -> tuple[Logits, State]:
        start, end = state.position, state.position + tokens.shape[1]
        interval, output = self.config.feedback_interval or WHOLE, state.output_state
        embedded, place = self.embedding(tokens), state.place
        if self.places:
            embedded, place = self.places(tokens, embedded, place)
        encoded, encoder_kv = scan(self.encoder, self.dropout(embedded), state.encoder_kv, start)
        carried = [state.encoder_memory, *state.decoder_kv] + ([] if output is None else [output[:, None]])
        outputs, (memory, *windows) = scan(self._decode, self.dropout(encoded), carried, start, interval)
        if (boundary := end - end % interval) > start:
            output = outputs[:, boundary - start - 1]
        logits = scan(self._classify, self.dropout(outputs), [], start)[0]
        return logits, State(output, tuple(windows[: len(self.layers)]), memory, tuple(encoder_kv), end, place)

    def _decode(self, encoded: Sequences, carried: Sequence[History], position: int) -> tuple[Sequences, list[History]]:
        """One chunk of tokens, which all merge the same output."""
        memory = extend(carried[0], linear(encoded, self.to_memory))
        x = self.merge(encoded, newest(carried[-1])) if self.merge else encoded
        following = [earlier(memory, self.config.memory_window)]
        for layer, core, window in zip(self.layers, self.own_cores or self.encoder.cores, carried[1:], strict=False):
            x, window = layer(x, core, window, memory, position)
            following.append(window)
        if self.merge:
            following.append(keep(extend(carried[-1], x), 1))
        return x, following

    def _classify(self, outputs: Sequences, *_: object) -> tuple[Sequences, list[History]]:
        return linear(rms_norm(outputs, self.final_norm), self.head), []

    def readout(self, output: Tensor) -> Tensor:
        return self._classify(output)[0]

    def features(self, state: State) -> dict[str, Tensor]:
        """The encoder's state is the memory's newest entry, a linear image of this token's encoding."""
        found = super().features(state._replace(encoder_memory=state.encoder_memory[:, -1:], encoder_kv=()))
        return {"encoder_state" if name == "encoder_memory" else name: value for name, value in found.items()}

    def declared_channels(self) -> Mapping[str, Channel]:
        return {
            "output_state": Channel("carried", axes="batch width"),
            "decoder_kv": sites.cache(self.config.heads),
            "encoder_memory": sites.cache(self.config.heads, layered=False),
            "encoder_kv": sites.cache(self.config.heads),
        }

    def declared_activations(self) -> Mapping[str, Activation]:
        return {
            **sites.encoder_activations(self.encoder, self.config.heads),
            **({"gate": sites.gate(self.merge)} if self.merge else {}),
            **sites.decoder_activations(self.layers, self.own_cores or self.encoder.cores, self.config.heads),
        }

    def lag(self, read: int) -> int:
        return read % (self.config.feedback_interval or 1)

    def keeping(self, entries: Mapping[Any, int]) -> AbstractContextManager:
        return narrowed_windows(self, entries)
