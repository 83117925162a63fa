"""The choice between our fast paths and plain torch, and the record of which one ran.

A fast path never changes a result: where it cannot be sure of that, it steps aside and gives its reason here.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_modules
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

BECAUSE = ", because "

_plain = ContextVar("plain", default=False)


class Unsure(Exception):
    """A fast path cannot be sure to give what plain torch gives. The message is the reason."""


class FastMode(TorchFunctionMode):
    """A torch mode that is itself a fast path, so that other fast paths need not hear of it."""


@dataclass
class Usage:
    """The ways in which a model has been run."""

    fast: str = ""  # the fast path that ran, if any: "fused" on a CPU, "graphed" on a GPU
    reasons: list[str] = field(default_factory=list)  # for plain torch, where a fast path was on offer
    announced: bool = False

    def in_words(self) -> str:
        plain = f"plain{BECAUSE}{self.reasons[0]}" if self.reasons else "plain"
        if not self.fast:
            return plain
        return f"partly {self.fast} and partly {plain}" if self.reasons else self.fast


_usage = [Usage()]  # the process's, and then that of each run under way


@contextmanager
def plain(wanted: bool = True) -> Iterator[None]:
    """Run every model in torch's own operations, as `backend=plain` does."""
    token = _plain.set(wanted or _plain.get())
    try:
        yield
    finally:
        _plain.reset(token)


def is_plain() -> bool:
    return torch.compiler.is_compiling() or _plain.get()


@contextmanager
def recording(usage: Usage) -> Iterator[None]:
    _usage.append(usage)
    try:
        yield
    finally:
        _usage.pop()


def so_far() -> str:
    """How the run under way has been run, in the words that `ran_as` takes."""
    return _usage[-1].in_words()


def ran_fast(way: str = "fused") -> None:
    _usage[-1].fast = way


def ran_plain(reason: str) -> None:
    """Note why a fast path stepped aside. The first reason of a run, or of a program, is said aloud."""
    usage = _usage[-1]
    if reason not in usage.reasons:
        usage.reasons.append(reason)
    if not usage.announced:
        usage.announced = True
        print(f"Running in plain torch, which is the slower way, because {reason}.", file=sys.stderr)


def ran_as(words: str) -> None:
    """Take over what another run's provenance says."""
    way, _, reason = words.partition(BECAUSE)
    if way != "plain":
        ran_fast(way.removeprefix("partly ").split()[0])
    if reason:
        ran_plain(reason)


def in_forward_mode() -> bool:
    """Whether a forward-mode derivative is being taken, by `torch.func` or by dual tensors."""
    return forward_ad._current_level >= 0


def require_ordinary_torch(device_type: str = "cpu") -> None:
    """Torch can be told to change what every operation does. A fast path would not hear of it."""
    modes = torch.overrides._get_current_function_mode_stack()
    harmless = all(type(mode) is DeviceContext or isinstance(mode, FastMode) for mode in modes)
    if torch._C._len_torch_dispatch_stack() or not harmless:
        raise Unsure("a torch mode watches every operation")
    if in_forward_mode():
        raise Unsure("a forward-mode derivative is being taken")
    if torch.is_autocast_enabled(device_type):
        raise Unsure("autocast is on")
    if torch.jit.is_tracing():
        raise Unsure("the model is being traced")
    if any(global_hooks()):
        raise Unsure("there is a hook on every module")


def is_unpatched(owner: Any, name: str) -> bool:
    """Whether a library's module or class still has its own function under this name."""
    function = getattr(owner, name)
    library = (owner.__module__ if isinstance(owner, type) else owner.__name__).partition(".")[0]
    # A wrapper can copy a function's name and module, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or library
    if isinstance(owner, type) and getattr(function, "__qualname__", "") != f"{owner.__name__}.{name}":
        return False
    return home.partition(".")[0] == library and getattr(function, "__name__", name) == name


def global_hooks() -> tuple[dict, ...]:
    return (
        torch_modules._global_forward_hooks,
        torch_modules._global_forward_pre_hooks,
        torch_modules._global_backward_hooks,
        torch_modules._global_backward_pre_hooks,
    )


def hooks_of(module: nn.Module) -> tuple[dict, ...]:
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks


def require_no_hooks(module: nn.Module) -> None:
    if any(hooks_of(module)):
        raise Unsure(f"{type(module).__name__} has a hook")
