"""Attention weights, for any model that attends by torch's `scaled_dot_product_attention`, which keeps none."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlt.engine.arms import Site
from rlt.engine.hooks import visiting
from rlt.engine.rollouts import Rollout


class _LastAttention(TorchFunctionMode):
    """Keeps the arguments of the latest call."""

    call: tuple[tuple, dict] | None = None

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is F.scaled_dot_product_attention:
            self.call = args, dict(kwargs or {})
        return function(*args, **(kwargs or {}))


def attention_weights(run: Rollout, site: Site) -> Float[Tensor, "batch heads queries keys"] | None:
    """Those of the last attention before one layer's activation; None if the model attends in another way."""
    if site.layers is None or len(site.layers) != 1:
        raise ValueError("attention weights belong to one layer; give the site layers=[LAYER]")
    run.layers_of(site)  # the site exists, and the earlier states are computed
    watcher, calls = _LastAttention(), {}

    def visit(name: str, layer: int, value: Tensor) -> Tensor:
        calls[layer], watcher.call = watcher.call, None
        return value

    with visiting({site.name: run.model.activations[site.name]}, visit), watcher:
        run.record([site.name], site.step)
    if (call := calls[site.layers[0]]) is None:
        return None
    named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), call[0], strict=False)) | call[1]
    # With each key's value a row of the identity, what attention gathers is its weights.
    keys = named["key"]
    named["value"] = torch.eye(keys.shape[-2]).to(keys).expand(*keys.shape[:-1], -1)
    return F.scaled_dot_product_attention(**named).float()
