"""Constant tables, such as RoPE's angles and attention's masks, built once for a whole loop over tokens.

They are kept for a scope and not for the process. So none outlives an edit or one of torch's modes, and a CUDA
graph can own those that it reads.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")

_kept: ContextVar[dict[Any, Any] | None] = ContextVar("tables", default=None)


@contextmanager
def keeping(tables: dict[Any, Any]) -> Iterator[None]:
    """Keep in `tables` what is built in this block, unless an outer block keeps it already."""
    if torch.compiler.is_compiling() or _kept.get() is not None:
        yield
        return
    token = _kept.set(tables)
    try:
        yield
    finally:
        _kept.reset(token)


def once(build: Callable[..., _T], *arguments: Hashable) -> _T:
    """What `build(*arguments)` gives. The caller must not write to it."""
    tables = None if torch.compiler.is_compiling() else _kept.get()
    if tables is None:
        return build(*arguments)
    key = (build, *arguments)
    if key not in tables:
        tables[key] = build(*arguments)
    return tables[key]
