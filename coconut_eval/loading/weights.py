"""From a file of any known layout to a network in float32. What does not fit exactly is refused.

Tensors are changed in their dictionary, so that no second copy is held. Meta tensors go through every check of names
and shapes, which is how a file is judged before it is downloaded.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from coconut_eval import families
from coconut_eval.families import codi
from coconut_eval.families.base import Config, Network
from coconut_eval.loading.sources import INDEX
from rlt.runs.files import read_json
from rlt.runs.memory import FLOAT_BYTES, require_room
from rlt.runs.weights import read_tensors

HEAD = "lm_head.weight"
WRAPPERS_EMBEDDING = "embedding.weight"  # the original Coconut saves its base's a second time

_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod|base_causallm)\.")
# SIM-CoT's training-only decoder (its own spelling), and the tables that old transformers saved.
_UNUSED = re.compile(r"expainable_llm\.|.*\.attn\.(?:masked_)?bias$|.*\.rotary_emb\.inv_freq$")
_BARE = re.compile(r"(?:wte|wpe|h|ln_f)\.")


def read(path: Path) -> dict[str, Tensor]:
    """Of a safetensors file, the index of several, or a pickle of which nothing but tensors is read."""
    require_room(str(path), path.stat().st_size, "use a larger machine")
    if path.name == INDEX:
        return {key: tensor for shard in _shards(path) for key, tensor in read(shard).items()}
    if path.suffix == ".safetensors":
        return read_tensors(path)[0]
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler raises whatever the bytes lead it to
            raise ValueError(
                f"{path} is truncated, is not a PyTorch checkpoint, or holds objects other than tensors, "
                "which are never loaded because they can run code."
            ) from error
    if not isinstance(stored, Mapping) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise ValueError(f"{path} is not a state dict: a checkpoint maps names to tensors, and no more.")
    return dict(stored)


def _shards(index: Path) -> list[Path]:
    content = read_json(index)
    names = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(names, dict):
        raise ValueError(f"{index} has no weight_map.")
    present = {path.name: path for path in index.parent.glob("*.safetensors")}
    wanted = sorted(set(map(str, names.values())))
    if missing := [name for name in wanted if name not in present]:
        raise ValueError(f"{index.parent} lacks the safetensors file {missing[0]}.")
    return [present[name] for name in wanted]


def unwrap(tensors: dict[str, Tensor], name: str) -> None:
    """Drop the prefixes that training wrappers add, and what only training used."""
    stored = dict(tensors)
    tensors.clear()
    for stored_key, tensor in stored.items():
        key = _WRAPPERS.sub("", stored_key)
        key = f"transformer.{key}" if _BARE.match(key) else key
        if key in tensors:
            raise ValueError(f"{name} holds {key} twice, under different prefixes.")
        if not _UNUSED.match(key):
            tensors[key] = tensor
    for key, tensor in tensors.items():
        if not tensor.is_floating_point() or not tensor.ndim:
            raise ValueError(f"{name}: {key} is not an array of floating-point numbers.")


def build(
    tensors: dict[str, Tensor], config: Config, name: str, adapters: dict[str, codi.Adapter] | None = None
) -> Network:
    """The frozen network of tensors that have their base's own keys, and with `adapters` a CODI's projector."""
    base = families.base_for(config, name, tensors.keys())
    copies = [key for key in (base.embedding, WRAPPERS_EMBEDDING, HEAD) if key in tensors]
    if base.embedding not in tensors and not (copies and base is families.GPT2):  # a saver may keep any tied copy
        raise ValueError(
            f"{name} is not built on {base.model_type}: it lacks {base.embedding}. Its keys begin {_some(tensors)}."
        )
    tensors[base.embedding] = tensors[copies[0]]
    network = base.skeleton(tensors, config, name)
    is_tied = network.config.tie_word_embeddings
    for key in copies:
        if key != base.embedding and (is_tied or key != HEAD):
            _require_copy(tensors.pop(key), tensors[base.embedding], f"{name}: {key} and {base.embedding}")
    if adapters is not None:
        codi.add_projector(network, tensors, name)
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items() if not (is_tied and key == HEAD)}
    _require_shapes(tensors, shapes, name)

    growth = sum(one.numel() * (FLOAT_BYTES - one.itemsize) for one in tensors.values() if not one.is_meta)
    require_room(f"{name}, in float32,", growth, "use a larger machine")
    for key in shapes:  # the embedding first, and the rest in the file's order, so that freed memory can be used again
        tensors[key] = tensors[key].float().contiguous()
        if adapters and key in adapters:
            adapters.pop(key).add_to(tensors[key])
        if not tensors[key].is_meta and not tensors[key].sum().isfinite():
            raise ValueError(f"{name}: {key} holds values that are not finite.")
    network.load_state_dict(tensors, strict=False, assign=True)
    if is_tied:
        network.lm_head.weight = network.get_input_embeddings().weight
    return network.eval().requires_grad_(False)


def _require_copy(copy: Tensor, original: Tensor, names: str) -> None:
    if copy.shape != original.shape or not (copy.is_meta or torch.equal(copy, original)):
        raise ValueError(f"{names} differ, but this model ties them.")


def _require_shapes(tensors: Mapping[str, Tensor], shapes: Mapping[str, torch.Size], name: str) -> None:
    if missing := shapes.keys() - tensors.keys():
        raise ValueError(f"{name} lacks {_some(sorted(missing))}.")
    if extra := tensors.keys() - shapes.keys():
        raise ValueError(f"{name} has weights that its loop would not use: {_some(sorted(extra))}.")
    for key, tensor in tensors.items():
        if tensor.shape != shapes[key]:
            raise ValueError(f"{name}: {key} has shape {list(tensor.shape)}, not {list(shapes[key])}.")


def _some(keys: Iterable[str]) -> str:
    names = list(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
