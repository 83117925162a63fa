"""Narrow a model's attention windows for a while. It stays the same object, with its hooks and edits."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from rlt.models.layers import Encoder
from rlt.models.scan import WHOLE
from rlt.options import Architecture


@contextmanager
def narrowed_windows(model: nn.Module, entries: Mapping[Any, int]) -> Iterator[None]:
    """`entries` says how many earlier positions `encoder_kv` and `encoder_memory` may keep."""

    def narrowed(window: int | None, channel: str) -> int | None:
        return min(entries[channel] + 1, window or WHOLE) if channel in entries else window

    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, Encoder):
                undo.callback(setattr, module, "window", module.window)
                module.window = narrowed(module.window, "encoder_kv")
            if isinstance(config := getattr(module, "config", None), Architecture):
                undo.callback(setattr, module, "config", config)
                window = narrowed(config.memory_window, "encoder_memory")
                module.config = config.model_copy(update={"memory_window": window})  # type: ignore[assignment]
        yield
