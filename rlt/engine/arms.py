"""An arm is data: writes to sites. `rollouts.run_arm` is the one function that carries it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from rlt.engine.layouts import PARTS, Narrowing
from rlt.settings import Narrowed

OPERATIONS = ("replace", "add", "scale", "subspace")


@dataclass(frozen=True)
class Site:
    """A channel as it enters `step`, or an activation as `step` computes it. The rest narrows it, counting from 0.

    Negative positions count from the end, and so also align prompts of unequal length.
    """

    name: str
    step: int
    layers: Sequence[int] | None = None
    heads: Sequence[int] | None = None
    positions: Sequence[int] | None = None
    parts: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if unknown := [part for part in self.parts or () if part not in PARTS]:
            raise ValueError(f"a part is keys or values, not {unknown[0]!r}")
        if empty := [axis for axis, chosen in self.narrowing.items() if not len(chosen)]:
            raise ValueError(f"the site {self.name} has an empty list of {empty[0]}, so it holds nothing")

    @staticmethod
    def narrowed(name: str, step: int, by: Narrowed) -> "Site":
        return Site(name, step, by.layers, by.heads, by.positions, by.parts)

    @property
    def narrowing(self) -> Narrowing:
        parts = None if self.parts is None else [PARTS.index(part) for part in self.parts]
        axes = {"layers": self.layers, "heads": self.heads, "positions": self.positions, "parts": parts}
        return {axis: chosen for axis, chosen in axes.items() if chosen is not None}


@dataclass(frozen=True)
class Noise:
    """Each vector turned to a random direction, at its own norm. A row's draw follows from its seed and these."""

    seed: int = 0
    address: tuple[int | str, ...] | None = None  # none: the site's name, and which of its tensors this is

    def address_of(self, site: str, tensor: int) -> tuple[int | str, ...]:
        if self.address is None:
            return site, tensor
        return (*self.address, tensor) if tensor else self.address


@dataclass(frozen=True, eq=False)
class Write:
    """One change to a site.

    `source` is the name of a run that `run_arm` is given, such as "donor"; "mean", for the mean over the rows of the
    run "calibration"; "recipient"; "initial", for what entered step 0; "zero"; `Noise`; or tensors, as `read` gives.
    The site becomes the source (`replace`), gains `amount` times it (`add`), is multiplied by `amount` (`scale`), or
    becomes the source within the span of an orthonormal `basis` (`subspace`).
    """

    site: Site
    source: str | Noise | Tensor | Sequence[Tensor] = "donor"
    operation: Literal["replace", "add", "scale", "subspace"] = "replace"
    amount: float | Tensor = 1.0
    basis: Float[Tensor, "*batch width rank"] | None = None

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS:
            raise ValueError(f"an operation is one of {', '.join(OPERATIONS)}, not {self.operation!r}")
        if self.operation in ("replace", "subspace") and (isinstance(self.amount, Tensor) or self.amount != 1):
            raise ValueError(f"an amount goes with the operations `add` and `scale`, and not with `{self.operation}`")
        if (self.basis is None) == (self.operation == "subspace"):
            raise ValueError("a basis goes with the operation `subspace`, and with no other")

    def apply(self, own: Tensor, given: Tensor) -> Tensor:
        if self.operation == "replace":
            return given
        if self.operation == "add":
            return own + self.amount * given
        if self.operation == "scale":
            return self.amount * own
        assert self.basis is not None
        difference = (given - own).reshape(len(own), -1, own.shape[-1]).to(self.basis)
        return own + (difference @ self.basis @ self.basis.mT).view_as(own).to(own)
