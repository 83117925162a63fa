"""Attention weights, for any model that attends by torch's `scaled_dot_product_attention`, which keeps none."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from rlt.engine.arms import Site
from rlt.engine.hooks import AttentionWatcher, visiting
from rlt.engine.rollouts import Rollout


def attention_weights(run: Rollout, site: Site) -> Float[Tensor, "batch heads queries keys"] | None:
    """Those of the last attention before one layer's activation; None if the model attends in another way."""
    if site.layers is None or len(site.layers) != 1:
        raise ValueError("attention weights belong to one layer; give the site layers=[LAYER]")
    run.layers_of(site)  # the site exists, and the earlier states are computed
    watcher, calls = AttentionWatcher(), {}

    def visit(name: str, layer: int, value: Tensor) -> Tensor:
        calls[layer] = watcher.calls[-1] if watcher.calls else None
        watcher.calls.clear()
        return value

    with visiting({site.name: run.model.activations[site.name]}, visit), watcher:
        run.record([site.name], site.step)
    if (call := calls[site.layers[0]]) is None:
        return None
    # With each key's value a row of the identity, what attention gathers is its weights.
    identity = torch.eye(call.key.shape[-2]).to(call.key).expand(*call.key.shape[:-1], -1)
    return F.scaled_dot_product_attention(**call._replace(value=identity)._asdict()).float()
