"""Reach a model's activations through torch's hooks, and its attention through a torch mode."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from toolz import groupby
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlt import backend
from rlt.engine.looped import Activation

Visit = Callable[[str, int, Tensor], Tensor]  # from an activation's name, layer and value, to the value that goes on


class AttentionCall(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


class AttentionWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AttentionCall] = []

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is F.scaled_dot_product_attention:
            self.calls.append(AttentionCall(*args, **(kwargs or {})))
        return function(*args, **(kwargs or {}))


@contextmanager
def visiting(activations: Mapping[str, Activation], visit: Visit) -> Iterator[None]:
    """Call `visit` wherever one of these is computed. Fast paths have no activations, so plain torch runs."""

    def pass_on(name: str, layers: Iterator[int], values: Any) -> Any:
        if (layer := next(layers, None)) is None:
            raise ValueError(f"one step calls a module of {name} more often than the activation lists it")
        if isinstance(values, Tensor):
            return visit(name, layer, values)
        return (visit(name, layer, values[0]), *values[1:])

    with backend.plain(), ExitStack() as hooks:
        for name, activation in activations.items():
            for module, layers in groupby(activation.modules.__getitem__, range(len(activation.modules))).items():
                is_input = activation.side == "input"
                register = module.register_forward_pre_hook if is_input else module.register_forward_hook
                hooks.enter_context(register(partial(_on_last_argument, partial(pass_on, name, iter(layers)))))
        yield


def _on_last_argument(change: Callable[[Any], Any], *arguments: Any) -> Any:
    """Torch gives a hook the inputs last if it comes before a module, and the output last if it comes after."""
    return change(arguments[-1])
