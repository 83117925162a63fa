"""Which axes of a site are layers, heads, positions, or keys and values; and how to take and put a part of one."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import torch
from torch import Tensor

PARTS = ("keys", "values")

Narrowing = Mapping[str, Sequence[int]]  # for some of layers, heads, positions and parts, those that are meant
Picks = list[tuple[int, Tensor]]  # axes of one tensor, each with the entries that are meant


@dataclass(frozen=True)
class Layout:
    """`axes` names a tensor's axes in order, and parentheses hold those that it has flattened into one.

    Names before `batch` are the levels of a tuple. So transformers' cache, which has keys and values for each layer,
    is "layers parts batch heads positions width". A flattened axis needs all of its sizes but one.
    """

    _: KW_ONLY
    axes: str = "batch"
    heads: int | None = None
    layers: int | None = None

    def __post_init__(self) -> None:
        if ["batch"] not in self._groups:
            raise ValueError(f"the axes {self.axes!r} do not say where `batch` is")

    @cached_property
    def _groups(self) -> list[list[str]]:
        return [group.strip("()").split() for group in re.findall(r"\([^)]*\)|\w+", self.axes)]

    @property
    def rank(self) -> int:
        """How many of a tensor's axes are named."""
        return len(self._groups) - self._groups.index(["batch"])

    @property
    def is_by_token(self) -> bool:
        """Whether it is one tensor, whose first axes are the batch and the positions."""
        return self._groups[:2] == [["batch"], ["positions"]]

    def has(self, axis: str) -> bool:
        return any(axis in group for group in self._groups)

    def positions_in(self, tensor: Tensor) -> int:
        groups = self._groups[self._groups.index(["batch"]) :]
        if ["positions"] not in groups:
            raise ValueError(f"the axes {self.axes!r} have no axis of positions alone")
        return tensor.shape[groups.index(["positions"])]

    def picks(self, tensors: Sequence[Tensor], narrowing: Narrowing, name: str) -> dict[int, Picks]:
        """For each of a site's tensors that the narrowing touches, the entries that it means."""
        if not narrowing:
            return {number: [] for number in range(len(tensors))}
        if missing := [axis for axis in narrowing if not self.has(axis)]:
            raise ValueError(f"{name} cannot be narrowed by {missing[0]}: its axes are {self.axes!r}")
        groups = self._groups
        batch = groups.index(["batch"])
        nesting = [axis for group in groups[:batch] for axis in group]
        numbers = self._entries(nesting or ["tensors"], len(tensors), narrowing, name).tolist()
        narrowed = [(axis, group) for axis, group in enumerate(groups[batch:]) if narrowing.keys() & group]

        def along(tensor: Tensor, axis: int, group: list[str]) -> Tensor:
            return self._entries(group, tensor.shape[axis], narrowing, name).to(tensor.device, non_blocking=True)

        return {number: [(axis, along(tensors[number], axis, group)) for axis, group in narrowed] for number in numbers}

    def _entries(self, group: list[str], size: int, narrowing: Narrowing, name: str) -> Tensor:
        """Those that are meant along one axis, which may be several flattened into one."""
        stated = {"heads": self.heads, "layers": self.layers, "parts": len(PARTS)}
        sizes = [stated.get(axis) or -1 for axis in group]
        known = math.prod(one for one in sizes if one > 0)
        if sizes.count(-1) > 1 or size % known or (-1 not in sizes and size != known):
            raise ValueError(f"{name} has an axis of {size}, which does not divide into {' and '.join(group)}")
        entries = torch.arange(size, device="cpu").view([size // known if one < 0 else one for one in sizes])
        for dimension, axis in enumerate(group):
            if axis in narrowing:
                count = entries.shape[dimension]
                if outside := [one for one in narrowing[axis] if not -count <= one < count]:
                    raise ValueError(f"{name} has {count} {axis} there, counted from 0, so none is {outside[0]}")
                chosen = list(dict.fromkeys(one % count for one in narrowing[axis]))
                entries = entries.index_select(dimension, entries.new_tensor(chosen))
        return entries.flatten()


def take(tensor: Tensor, picks: Picks) -> Tensor:
    for axis, entries in picks:
        tensor = tensor.index_select(axis, entries)
    return tensor


def put(tensor: Tensor, picks: Picks, part: Tensor) -> Tensor:
    """A copy of `tensor`, with `part` in the place of `take(tensor, picks)`."""
    if not picks:
        return part
    (axis, entries), *others = picks
    inner = put(tensor.index_select(axis, entries), others, part) if others else part
    return tensor.index_copy(axis, entries, inner)
