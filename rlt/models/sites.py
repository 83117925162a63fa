"""The layouts of our models' caches, and the activations of their layers. A step reads one token."""

from collections.abc import Iterable

import torch
from torch import nn

from rlt.engine.looped import Activation, Channel
from rlt.models.inside import Inside, projection
from rlt.models.layers import Encoder, Merge

VECTOR, BY_HEAD = "batch token width", "batch token (heads width)"
CACHE = "batch positions (parts heads width)"


def cache(heads: int, layered: bool = True) -> Channel:
    return Channel("appended", axes=f"layers {CACHE}" if layered else CACHE, heads=heads)


def encoder_activations(encoder: Encoder, heads: int) -> dict[str, Activation]:
    layers = [(encoder, core) for core in encoder.cores]
    return {
        "encoder_attention": _attention(layers, heads),
        "encoder_mlp": _mlp(layers),
        "encoder_residual": Activation(list(encoder.residuals), axes=VECTOR),
    }


def decoder_activations(decoder: nn.ModuleList, cores: nn.ModuleList, heads: int) -> dict[str, Activation]:
    layers = list(zip(decoder, cores, strict=True))
    return {
        "decoder_attention": _attention(layers, heads),
        "cross_attention": _attention(zip(decoder, decoder, strict=True), heads),
        "decoder_mlp": _mlp(layers),
        "decoder_residual": Activation(list(decoder), axes=VECTOR),
    }


def gate(merge: Merge) -> Activation:
    """After its sigmoid."""
    return Activation([Inside(merge, lambda function, *_: function is torch.sigmoid, "output")], axes=VECTOR)


def _attention(layers: Iterable[tuple[nn.Module, nn.Module]], heads: int) -> Activation:
    """The heads' outputs side by side, before the matrix that mixes them."""
    return Activation([projection(*layer, "out", "input") for layer in layers], axes=BY_HEAD, heads=heads)


def _mlp(layers: Iterable[tuple[nn.Module, nn.Module]]) -> Activation:
    """What the MLP adds to the residual."""
    return Activation([projection(*layer, "down", "output") for layer in layers], axes=VECTOR)
