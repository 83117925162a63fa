"""What the lab needs from a model: a first state, and a pure step."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rlt.engine.looped import Activation, Channel

Tokens = Int[Tensor, "batch time"]
Logits = Float[Tensor, "batch time classes"]

TOKENS_AT_ONCE = 2**16  # without gradients, a larger batch runs in parts, which bounds its caches
KINDS: dict[str, type["Recurrent"]] = {}


class Recurrent(nn.Module):
    """A model whose state is a NamedTuple. Each field that holds batch-first tensors is a channel.

    A subclass with a `name` can be trained and saved as `model.kind=NAME`. It is built as
    `Model(config, vocabulary, classes, **config.options)`.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            if cls.name in KINDS and KINDS[cls.name].__module__.startswith("rlt."):
                raise ValueError(f"there is already a built-in model named {cls.name!r}")
            KINDS[cls.name] = cls

    def initial_state(self, batch: int) -> Any:
        raise NotImplementedError

    def step(self, state: Any, tokens: Tokens) -> tuple[Logits, Any]:
        """Read one token or several, and give their logits and the next state. `state` is left as it was."""
        raise NotImplementedError

    def forward(self, tokens: Tokens) -> Logits:
        if tokens.ndim != 2 or not tokens.numel():
            raise ValueError(f"tokens must be [batch, time] and not empty, not {list(tokens.shape)}")
        parts = [tokens] if torch.is_grad_enabled() else tokens.split(rows_at_once(tokens.shape[1]))
        logits = [self.step(self.initial_state(len(part)), part)[0] for part in parts]
        return torch.cat(logits) if len(logits) > 1 else logits[0].contiguous()

    def features(self, state: Any) -> dict[str, Float[Tensor, "batch width"]]:
        """What probes read, by name. By default, all that each channel holds."""
        return {name: torch.cat([t.flatten(1) for t in parts], dim=1) for name, parts in channels(state).items()}

    def readout(self, output: Float[Tensor, "batch width"]) -> Float[Tensor, "batch classes"]:
        """The logits that the channel `output_state` gives directly. Only lenses need it."""
        raise NotImplementedError

    def declared_channels(self) -> Mapping[str, Channel]:
        """Roles and layouts, by field. A field that is not named here is carried, or appended if it grows."""
        return {}

    def declared_activations(self) -> Mapping[str, Activation]:
        """Values inside the step for one token, which arms and patching can then reach."""
        return {}

    def lag(self, read: int) -> int:
        """How many of the `read` tokens so far, the start token among them, are not yet in `output_state`."""
        return 0

    def keeping(self, entries: Mapping[Any, int]) -> AbstractContextManager:
        """A block in which the model keeps only the newest entries of some channels, at every token."""
        raise ValueError(f"keep narrows the windows of an RLT or a Transformer, and not of a {type(self).__name__}")

    def device_of_weights(self) -> torch.device:
        return next((one.device for one in chain(self.parameters(), self.buffers())), torch.device("cpu"))


def rows_at_once(length: int) -> int:
    return min(1024, max(16, TOKENS_AT_ONCE // length))


def channels(state: Any) -> dict[str, tuple[Tensor, ...]]:
    """The tensors of each field that holds any."""
    fields = {
        name: tuple(leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        for name, value in state._asdict().items()
    }
    return {name: parts for name, parts in fields.items() if any(part.numel() for part in parts)}
