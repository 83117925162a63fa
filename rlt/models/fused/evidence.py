"""All that a verdict about code rested on, kept so that it is quick to see whether any of it has changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, is_, methodcaller
from types import FunctionType
from typing import Any

from torch import Tensor

_values = methodcaller("values")
_definition = attrgetter("__code__", "__defaults__", "__kwdefaults__")


@dataclass
class Evidence:
    tables: list[Mapping] = field(default_factory=list)  # every entry of these counts
    scopes: list[dict] = field(default_factory=list)  # of these, only the entry with the name at the same index
    names: list[str] = field(default_factory=list)
    functions: list[FunctionType] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)  # the class of each counts
    tensors: list[Tensor] = field(default_factory=list)  # all that the code can read; their contents do not count
    tapes: dict = field(default_factory=dict)  # recordings of the code, which last no longer than this does
    _sizes: list[int] = field(default_factory=list)
    _held: list[Any] = field(default_factory=list)

    def look_up(self, scope: dict, name: str) -> None:
        self.scopes.append(scope)
        self.names.append(name)

    def seal(self) -> None:
        self._sizes, self._held = self._look()

    def still_holds(self) -> bool:
        sizes, held = self._look()
        return sizes == self._sizes and all(map(is_, held, self._held))

    def _look(self) -> tuple[list[int], list[Any]]:
        """Each loop here runs in C, which is several times as quick as following the code again."""
        held = [
            *chain.from_iterable(map(_values, self.tables)),
            *map(dict.get, self.scopes, self.names),
            *chain.from_iterable(map(_definition, self.functions)),
            *map(type, self.objects),
        ]
        return list(map(len, self.tables)), held
