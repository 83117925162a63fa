"""Whether the primitives in memory are still those that the kernels were written to match."""

import ast
import hashlib
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from rlt.backend import Unsure, is_unpatched
from rlt.models import primitives
from rlt.models.fused.evidence import Evidence

# Of `primitives.py`, without comments and docstrings. Change it only once the kernels match the new definitions.
MATCHED = "db037c5a2d60bdb3"


_approved: list[Evidence] = []  # for the definitions that last passed; it is quick to see that they still stand


def require_shipped_primitives() -> None:
    if source_hash() != MATCHED:
        raise Unsure("rlt/models/primitives.py was edited")
    if _approved and _approved[0].still_holds():
        return
    live, evidence = vars(primitives), Evidence()
    for name, shipped in _shipped().items():
        value = live.get(name)
        if _definition(value) != shipped:
            raise Unsure(f"{name} in rlt.models.primitives was replaced")
        evidence.look_up(live, name)
        if type(value) is FunctionType:
            evidence.look_up(vars(value), "__wrapped__")
            evidence.functions += {value, vars(value).get("__wrapped__", value)}
    for library, name in _torch_functions():
        if not is_unpatched(library, name):
            raise Unsure(f"{library.__name__}.{name} was replaced")
        evidence.look_up(vars(library), name)
    evidence.seal()
    _approved[:] = [evidence]


def is_primitive(function: FunctionType) -> bool:
    return hasattr(function, "__wrapped__") and vars(primitives).get(function.__name__) is function


@cache
def source_hash() -> str:
    tree = ast.parse(_source())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]


@cache
def _source() -> bytes:
    return Path(primitives.__file__).read_bytes()


@cache
def _shipped() -> dict[str, Any]:
    """Each function and number that the file defines, from a fresh run of it."""
    fresh: dict[str, Any] = {"__name__": primitives.__name__}
    exec(compile(_source(), primitives.__file__, "exec"), fresh)
    return {name: _definition(value) for name, value in fresh.items() if isinstance(value, FunctionType | float)}


@cache
def _torch_functions() -> list[tuple[Any, str]]:
    libraries = {"F": torch.nn.functional, "torch": torch}
    calls = (node.func for node in ast.walk(ast.parse(_source())) if isinstance(node, ast.Call))
    named = {(getattr(call.value, "id", ""), call.attr) for call in calls if isinstance(call, ast.Attribute)}
    return [(libraries[library], name) for library, name in named if library in libraries]


def _definition(value: Any) -> Any:
    if type(value) is not FunctionType:
        return value
    plain = vars(value).get("__wrapped__", value)
    return value.__code__, plain.__code__, plain.__defaults__
