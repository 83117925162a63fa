"""CODI (Shen et al., 2025), on any base: Coconut's loop with a projector in it, trained through LoRA.

The output of the final norm passes through the projector, and the result is the slot that is fed back. So the head
never reads a slot. The adapters are merged into the base's weights as they are loaded.
"""

import re
import warnings
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from coconut_eval.families.base import Network
from coconut_eval.latent.tokens import END, START, Vocabulary

ALPHA, RANK = 32.0, 128  # of the original's recipe, and of every release; a file records only the rank

_BASE = "codi.base_model.model."
_ADAPTED = "base_layer.weight"
_TRAINING_ONLY = re.compile(r"(?:dynamic_cls|decoder|pj_in|pj_out)\.")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")


@dataclass(frozen=True)
class CodiVocabulary(Vocabulary):
    """The base's tokenizer, and the three rows that CODI appends. They have no names in the original."""

    FAMILY = "CODI"
    ADDED = ("<|codi-padding|>", START, END)
    MARK = "The answer is:"

    @property
    def writable(self) -> int:
        return self[END]  # the last row, which the original's decoding leaves out

    def as_asked(self, question: str) -> str:
        return question.strip().replace("  ", " ")

    def answer_in(self, text: str) -> str:
        """The last number, as in the original; where there is none, the text after the mark."""
        numbers = _NUMBER.findall(text.replace(",", ""))
        return numbers[-1] if numbers else text.partition(self.MARK)[2].strip()


class Adapter(NamedTuple):
    """LoRA's (alpha / rank) B A, laid out as its weight is."""

    left: Tensor
    right: Tensor
    scale: float

    def add_to(self, weight: Tensor) -> None:
        weight.addmm_(self.left.to(weight), self.right.to(weight), alpha=self.scale)


def is_codi(keys: Collection[str]) -> bool:
    return any(key.startswith(("codi.", "prj.", "projector.")) for key in keys)


def take_adapters(tensors: dict[str, Tensor], alpha: float | None, name: str) -> dict[str, Adapter]:
    """By their weights' keys. What is left in `tensors` is the base, under its own keys, and the projector."""
    for key in list(tensors):
        if _TRAINING_ONLY.match(key):
            del tensors[key]
        elif not key.startswith((_BASE, "prj.")):
            raise ValueError(
                f"{name} looks like a CODI, but has {key}. Only the original code's layout is implemented: "
                f"{_BASE}* and prj.*."
            )
    adapted = [key for key in tensors if key.endswith(_ADAPTED)]
    adapters = {_own_key(key): _take_adapter(tensors, key, alpha or ALPHA, name) for key in adapted}
    if alpha is None and (ranks := {len(adapter.right) for adapter in adapters.values()} - {RANK}):
        warnings.warn(
            f"{name} has adapters of rank {max(ranks)}, so it is not of CODI's recipe, but it will run with that "
            f"recipe's lora_alpha={ALPHA:g}. Pass the lora_alpha of its training.",
            stacklevel=2,
        )
    for key in list(tensors):
        tensor = tensors.pop(key)
        if tensors.setdefault(_own_key(key), tensor) is not tensor:
            raise ValueError(f"{name} holds {_own_key(key)} twice, with and without an adapter.")
    return adapters


def _own_key(key: str) -> str:
    return key.removeprefix(_BASE).replace(".base_layer.", ".")


def _take_adapter(tensors: dict[str, Tensor], key: str, alpha: float, name: str) -> Adapter:
    halves = [key.replace(_ADAPTED, f"lora_{half}.default.weight") for half in "AB"]
    if missing := [half for half in halves if half not in tensors]:
        raise ValueError(f"{name} lacks {missing[0]}.")
    down, up = map(tensors.pop, halves)
    if down.ndim == up.ndim == 2 and 0 < len(down) == up.shape[1]:
        left, right = (down.T, up.T) if key.startswith(f"{_BASE}transformer.") else (up, down)  # GPT-2 transposes
        if tensors[key].shape == (len(left), right.shape[1]):
            return Adapter(left, right, alpha / len(down))
    raise ValueError(f"{name}: adapters of the shapes {list(up.shape)} and {list(down.shape)} do not fit {key}.")


def add_projector(network: Network, tensors: dict[str, Tensor], name: str) -> None:
    """On the meta device, and under the original's names; its first module was dropout."""
    if "prj.1.weight" not in tensors:
        raise ValueError(f"{name} lacks prj.1.weight: a CODI without its projector is not implemented.")
    width, inner = network.config.hidden_size, len(tensors["prj.1.weight"])
    with torch.device("meta"):
        layers = {"1": nn.Linear(width, inner), "2": nn.GELU(), "3": nn.Linear(inner, width), "ln": nn.LayerNorm(width)}
    network.prj = nn.Sequential(OrderedDict(layers))


def projector_of(network: Network) -> nn.Module | None:
    return getattr(network, "prj", None)
