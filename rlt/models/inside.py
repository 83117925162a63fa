"""Reach a value that exists only inside a primitive, such as the gate in `gated_add`, without writing the layer twice.

Hooks run in plain torch, where a primitive is made of torch's own functions. So the value is found as the argument or
the result of one of those. If an edit removes that call, the site never fires, which the engine reports.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

Side = Literal["input", "output"]


class Inside(nn.Module):
    """Stands for the `side` of a call that `is_meant`, while `owner` runs. It is no part of the model."""

    def __init__(self, owner: nn.Module, is_meant: Callable[..., bool], side: Side) -> None:
        super().__init__()
        self.owner, self.is_meant, self.side = owner, is_meant, side

    @contextmanager
    def register_forward_hook(self, hook: Callable) -> Iterator[None]:  # type: ignore[override]
        """For the length of a `with` block, the value becomes what `hook(self, (), value)` gives."""
        mode, running = _Changing(self.is_meant, self.side, partial(hook, self, ())), ExitStack()

        def enter(*_: Any) -> None:
            running.enter_context(mode)

        with (
            parametrize.cached(),  # so that a computed weight is one object
            self.owner.register_forward_pre_hook(enter),
            self.owner.register_forward_hook(lambda *_: running.close()),
            running,
        ):
            yield


class _Changing(TorchFunctionMode):
    def __init__(self, is_meant: Callable[..., bool], side: Side, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.is_meant, self.side, self.change = is_meant, side, change

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not self.is_meant(function, *args):
            return function(*args, **(kwargs or {}))
        if self.side == "input":
            return function(self.change(args[0]), *args[1:], **(kwargs or {}))
        return self.change(function(*args, **(kwargs or {})))


def projection(owner: nn.Module, holder: nn.Module, weight: str, side: Side) -> Inside:
    """What goes into or comes out of a matrix of `holder`. The encoder and the decoder share those, hence `owner`."""
    return Inside(owner, lambda function, *args: function is F.linear and args[1] is getattr(holder, weight), side)
