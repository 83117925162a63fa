"""Reach a value that exists only inside a primitive, such as the gate in `gated_add`, without writing the layer twice.

Hooks run in plain torch, where a primitive is made of torch's own functions. So the value is found as the argument or
the result of one of those. If an edit removes that call, the site never fires, which the engine reports.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode


class Inside(nn.Identity):
    """Stands for the `side` of a call that `is_meant`, while `owner` runs. It is no part of the model."""

    def __init__(self, owner: nn.Module, is_meant: Callable[..., bool], side: Literal["input", "output"]) -> None:
        super().__init__()
        self.owner, self.is_meant, self.side = owner, is_meant, side

    @contextmanager
    def register_forward_hook(self, hook: Callable) -> Iterator[None]:  # type: ignore[override]
        """The hook acts for the length of a `with` block."""
        mode, running = _Calls(self), ExitStack()

        def enter(*_: Any) -> None:
            running.enter_context(mode)

        with (
            parametrize.cached(),  # so that a computed weight is one object
            super().register_forward_hook(hook),
            self.owner.register_forward_pre_hook(enter),
            self.owner.register_forward_hook(lambda *_: running.close()),
            running,
        ):
            yield


class _Calls(TorchFunctionMode):
    def __init__(self, tap: Inside) -> None:
        super().__init__()
        self.tap = tap

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not self.tap.is_meant(function, *args):
            return function(*args, **(kwargs or {}))
        if self.tap.side == "input":
            return function(self.tap(args[0]), *args[1:], **(kwargs or {}))
        return self.tap(function(*args, **(kwargs or {})))


def projection(owner: nn.Module, holder: nn.Module, weight: str, side: Literal["input", "output"]) -> Inside:
    """What goes into or comes out of a matrix of `holder`. The encoder and the decoder share those, hence `owner`."""
    return Inside(owner, lambda function, *args: function is F.linear and args[1] is getattr(holder, weight), side)
