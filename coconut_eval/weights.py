"""From the tensors of any known Coconut layout to a GPT-2 network. What does not fit exactly is refused."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

EMBEDDING = "transformer.wte.weight"
TIED = (EMBEDDING, "lm_head.weight", "embedding.weight")
GPT2_VOCABULARY = 50257
GPT2_HEADS = {
    (768, 12): 12,
    (1024, 24): 16,
    (1280, 36): 20,
    (1600, 48): 25,
}  # (width, layers) of OpenAI's four
# What a config may say about the arithmetic. Sizes come from the tensors, and no other field is read.
CONFIG_FIELDS = ("n_head", "layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx")

_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod|base_causallm)\.")
_CODI = re.compile(r"(?:codi|prj|projector)\.")
# SIM-CoT's training-only decoder (its own spelling), and the causal masks that old transformers saved.
_UNUSED = re.compile(r"expainable_llm\.|.*\.attn\.(?:masked_)?bias$")
_BARE = re.compile(r"(?:wte|wpe|h|ln_f)\.")


def gpt2_tensors(stored: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """Under GPT-2's own keys, with one copy of the tied embedding."""
    tensors = {}
    for stored_key, tensor in stored.items():
        key = _WRAPPERS.sub("", stored_key)
        if _CODI.match(key):
            raise ValueError(f"{name} is a CODI checkpoint (it has {stored_key}), not a Coconut: its loop differs.")
        key = f"transformer.{key}" if _BARE.match(key) else key
        if key in tensors:
            raise ValueError(f"{name} holds {key} twice, under different prefixes.")
        if not _UNUSED.match(key):
            tensors[key] = tensor
    copies = {key: tensors.pop(key) for key in TIED if key in tensors}
    if not copies or "transformer.wpe.weight" not in tensors:
        lacking = "transformer.wpe.weight" if copies else EMBEDDING
        raise ValueError(f"{name} is not a GPT-2 Coconut: it lacks {lacking}. Its keys begin {_some(stored)}.")
    for key, tensor in (tensors | copies).items():
        if not tensor.is_floating_point() or not tensor.sum(dtype=torch.float32).isfinite():
            raise ValueError(f"{name}: {key} holds values that are not finite floating-point numbers.")
    first, *others = copies.values()
    if not all(torch.equal(first, other) for other in others):
        raise ValueError(f"{name}: {_some(copies)} differ, but Coconut ties them.")
    return tensors | {EMBEDDING: first}


def build(tensors: dict[str, Tensor], stated: Mapping[str, Any], name: str) -> GPT2LMHeadModel:
    """The network of `gpt2_tensors`, in float32. `stated` is what its config, or the user, says about it."""
    if stated.get("model_type", "gpt2") != "gpt2":
        raise ValueError(f"{name} has model_type {stated['model_type']!r}; only GPT-2 Coconuts are supported.")
    if stated.get("activation_function", "gelu_new") not in ("gelu_new", "gelu_pytorch_tanh"):
        raise ValueError(f"{name} uses the activation {stated['activation_function']!r}, not GPT-2's.")
    vocabulary, width = len(tensors[EMBEDDING]), tensors[EMBEDDING].shape[-1]
    blocks = {match[1] for key in tensors if (match := re.match(r"transformer\.h\.(\d+)\.", key))}
    layers = stated.get("n_layer", len(blocks))
    fields = {"n_head": GPT2_HEADS.get((width, layers))} | {key: stated[key] for key in CONFIG_FIELDS if key in stated}
    if fields["n_head"] is None:
        raise ValueError(
            f"{name} does not record its number of attention heads, and {layers} layers of width {width} is "
            "not a published GPT-2 size. Pass heads=N."
        )
    if fields["n_head"] < 1 or width % fields["n_head"]:
        raise ValueError(f"{name}: {fields['n_head']} heads do not divide the width of {width}.")
    positions = len(tensors["transformer.wpe.weight"])
    with torch.device("meta"):
        network = new_network(vocabulary, positions, width, layers, n_inner=stated.get("n_inner"), **fields)

    tensors = {key: tensor.float().contiguous() for key, tensor in tensors.items()}
    tensors["lm_head.weight"] = tensors[EMBEDDING]
    expected = network.state_dict()
    if missing := expected.keys() - tensors.keys():
        raise ValueError(f"{name} lacks {_some(sorted(missing))}.")
    if extra := tensors.keys() - expected.keys():
        raise ValueError(f"{name} has weights that a GPT-2 Coconut does not: {_some(sorted(extra))}.")
    for key, tensor in tensors.items():
        if tensor.shape != expected[key].shape:
            raise ValueError(f"{name}: {key} has shape {list(tensor.shape)}, not {list(expected[key].shape)}.")
    network.load_state_dict(tensors, assign=True)
    network.lm_head.weight = network.transformer.wte.weight
    return network.eval().requires_grad_(False)


def new_network(vocabulary: int, positions: int, width: int, layers: int, **fields: Any) -> GPT2LMHeadModel:
    """An untrained GPT-2 without dropout, so that a training step depends on its batch alone."""
    config = GPT2Config(
        vocab_size=vocabulary,
        n_positions=positions,
        n_embd=width,
        n_layer=layers,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
        **fields,
    )
    return GPT2LMHeadModel(config)


def _some(keys: Iterable[str]) -> str:
    names = list(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
