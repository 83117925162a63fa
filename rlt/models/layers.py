"""Layers, written in primitives. Each takes its history as an argument and gives the next one back."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlt.models.primitives import (
    History,
    Sequences,
    attend,
    attend_latest,
    extend,
    gated_add,
    keep,
    linear,
    rms_norm,
    rope,
    swiglu,
)
from rlt.options import Architecture


def matrix(outputs: int, inputs: int) -> nn.Parameter:
    return nn.Linear(inputs, outputs, bias=False).weight  # type: ignore[return-value]


def gain(width: int) -> nn.Parameter:
    return nn.Parameter(torch.ones(width))


def dropout(config: Architecture) -> nn.Module:
    """For use between scans, where it leaves the fused kernels in use and no channel is dropped as it is carried."""
    return nn.Dropout(config.dropout) if config.dropout else nn.Identity()


def earlier(history: History, window: int | None) -> History:
    """What the next token needs: a window includes its own position."""
    return keep(history, None if window is None else window - 1)


class Core(nn.Module):
    """Self-attention and an MLP, without norms, so that the encoder and the decoder can share them."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.width, self.heads = config.width, config.heads
        self.query = matrix(self.width, self.width)
        self.key_value = matrix(2 * self.width, self.width)
        self.out = matrix(self.width, self.width)
        self.up = matrix(2 * config.hidden, self.width)
        self.down = matrix(self.width, config.hidden)

    def attention(
        self, x: Sequences, norm: Tensor, history: History, position: int, window: int | None
    ) -> tuple[Sequences, History]:
        normed = rms_norm(x, norm)
        queries = rope(linear(normed, self.query), position, self.width, self.heads)
        history = extend(history, rope(linear(normed, self.key_value), position, self.width, self.heads))
        return linear(attend(queries, history, self.heads, window), self.out, x), earlier(history, window)

    def latest_attention(
        self, x: Sequences, norm: Tensor, history: History, window: int | None
    ) -> tuple[Sequences, History]:
        """It knows the order of its entries by itself, so it needs no RoPE."""
        normed = rms_norm(x, norm)
        queries, history = linear(normed, self.query), extend(history, linear(normed, self.key_value))
        return linear(attend_latest(queries, history, self.heads, window), self.out, x), earlier(history, window)

    def mlp(self, x: Sequences, norm: Tensor) -> Sequences:
        return linear(swiglu(linear(rms_norm(x, norm), self.up)), self.down, x)


class Encoder(nn.Module):
    """A causal Transformer. Its forward pass is a cell for `scan`."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        depth, self.window = range(config.encoder_depth), config.encoder_window
        self.cores = nn.ModuleList(Core(config) for _ in depth)
        self.attention_norms = nn.ParameterList(gain(config.width) for _ in depth)
        self.mlp_norms = nn.ParameterList(gain(config.width) for _ in depth)
        self.final_norm = gain(config.width)
        self.residuals = nn.ModuleList(nn.Identity() for _ in depth)  # for hooks, since the decoder shares the cores

    def empty(self, batch: int) -> tuple[History, ...]:
        return tuple(self.final_norm.new_zeros(batch, 0, 2 * len(self.final_norm)) for _ in self.cores)

    def forward(self, x: Sequences, caches: Sequence[History], position: int) -> tuple[Sequences, list[History]]:
        cores: Sequence[Core] = self.cores  # type: ignore[assignment]
        layers, extended = zip(cores, self.attention_norms, self.mlp_norms, self.residuals, caches, strict=True), []
        for core, first, second, residual, cache in layers:
            x, cache = core.attention(x, first, cache, position, self.window)
            x = residual(core.mlp(x, second))
            extended.append(cache)
        return rms_norm(x, self.final_norm), extended


class DecoderLayer(nn.Module):
    """What a decoder layer owns beside its core: three norms, and cross-attention to the memory."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.config = config
        self.attention_norm, self.cross_norm, self.mlp_norm = (gain(config.width) for _ in range(3))
        self.query = matrix(config.width, config.width)
        self.out = matrix(config.width, config.width)

    def forward(
        self, x: Sequences, core: Core, window: History, memory: History, position: int
    ) -> tuple[Sequences, History]:
        if self.config.window_attention == "latest":
            x, window = core.latest_attention(x, self.attention_norm, window, self.config.window)
        else:
            x, window = core.attention(x, self.attention_norm, window, position, self.config.window)
        queries = linear(rms_norm(x, self.cross_norm), self.query)
        read = attend_latest if self.config.memory_attention == "latest" else attend
        x = linear(read(queries, memory, self.config.heads, self.config.memory_window), self.out, x)
        return core.mlp(x, self.mlp_norm), window


class Merge(nn.Module):
    """u = e + alpha * sigmoid(W_g [e; r] + b) * (W_s r), where r is the normed previous output."""

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.scale = config.feedback_scale
        self.first_output = nn.Parameter(torch.randn(config.width))
        self.norm = gain(config.width)
        self.gate_token, self.gate_state, self.state = (matrix(config.width, config.width) for _ in range(3))
        self.bias = nn.Parameter(torch.zeros(config.width))

    def forward(self, encoded: Sequences, output: Sequences) -> Sequences:
        normed = rms_norm(output, self.norm)
        gate = linear(encoded, self.gate_token, linear(normed, self.gate_state))
        return gated_add(encoded, linear(normed, self.state), gate, self.bias, self.scale)
