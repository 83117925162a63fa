"""A hash of objects as they stand in memory, with all the code that they can reach.

It is taken from what an object is made of, and not from what it does on some inputs: attributes, tensors, hooks,
classes, bytecode, and the globals and closures that this code reads. Two objects with one hash compute the same,
unless their code reads a file, the clock or the environment. A library's code counts by its name and release.
"""

import copyreg
import dis
import hashlib
import importlib
import sys
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import cached_property
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlt.backend import is_unpatched
from rlt.runs import origins
from rlt.runs.weights import fingerprint

ATOMS = (NoneType, bool, int, float, complex, str, bytes, type(...))
SLOTS = (GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType)
METHODS = (FunctionType, staticmethod, classmethod, property, cached_property)


class Opaque(Exception):
    """Something in reach cannot be looked into, such as an open file. The message names it."""


def describe(*objects: Any) -> str | None:
    """The hash, or None where there is no telling whether these objects have changed."""
    try:
        return _hash(objects, {}, set())
    except Opaque:
        return None


def identify(*objects: Any) -> str:
    """The hash for a run's identity, or else a name that nothing will ever have again."""
    try:
        return _hash(objects, {}, set())
    except Opaque as what:
        print(f"This run cannot be resumed or reopened: there is no telling when {what} changes.", file=sys.stderr)
        return f"unknown-{uuid.uuid4().hex}"


def classes_in(model: nn.Module) -> list[type]:
    """What to hash of a model that a command has loaded itself, and whose weights it names already."""
    return list(dict.fromkeys(type(module) for module in model.modules()))


def definitions(module: ModuleType) -> dict[str, Any]:
    """What a module holds, without what Python itself puts there."""
    return {name: value for name, value in vars(module).items() if not name.startswith("__")}


def _hash(root: Any, seen: dict[int, tuple[int, Any]], libraries: set[str]) -> str:
    """`seen` numbers the objects that have been met, and holds them so that no other gets their id."""
    digest, waiting = hashlib.sha256(), [root]
    while waiting:
        value = waiting.pop()
        if type(value) in ATOMS:
            digest.update(f"{value!r},".encode())
        elif type(value) is tuple:
            digest.update(f"({len(value)},".encode())
            waiting += value
        elif type(value) in (set, frozenset):
            # A set's order differs from process to process, so no member's hash may depend on another's.
            waiting.append(("set", *sorted(_hash(item, dict(seen), set(libraries)) for item in value)))
        elif id(value) in seen:
            waiting.append(("again", seen[id(value)][0]))
        else:
            seen[id(value)] = len(seen), value
            waiting.append(_parts(value, libraries))
    return digest.hexdigest()


def _named(module: str, name: str, libraries: set[str]) -> tuple:
    """Something of a library's. The first from each library brings that library's release."""
    package = module.partition(".")[0]
    release = None if package in libraries else origins.release(package)
    libraries.add(package)
    return module, name, release


def _parts(value: Any, libraries: set[str]) -> tuple:
    """What an object is made of."""
    if isinstance(value, type):
        return _class_parts(value, libraries)
    if isinstance(value, FunctionType):
        return _function_parts(value, libraries)
    if isinstance(value, ModuleType):
        if origins.is_library(value.__name__) or origins.is_ours(value.__name__):
            return _named(value.__name__, "", libraries)
        return (definitions(value),)
    if isinstance(value, nn.Module):
        return type(value), _with_hooks_numbered(vars(value))
    if isinstance(value, Tensor) and not (value.is_meta or value.is_sparse):
        return type(value), fingerprint({"": value}), vars(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return type(value), value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).digest()
    if type(value) in (dict, MappingProxyType):
        return "dict", *value.items()
    if type(value) is list:
        return "list", *value
    if isinstance(value, CodeType):
        signature = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames
        return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, signature
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinFunctionType):
        return value.__qualname__, value.__module__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return (value.func,)
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, ContextVar):
        return value.name, _current(value)
    if isinstance(value, weakref.WeakKeyDictionary):  # a cache, such as that of `singledispatch`
        return ()
    if isinstance(value, (*SLOTS, np.ufunc)):
        return (repr(value),)
    if origins.is_library(type(value).__module__) and hasattr(value, "__wrapped__"):  # `cache`, `njit` and the like
        return type(value), value.__wrapped__
    return _pickled_parts(value)


def _current(variable: ContextVar) -> tuple:
    with suppress(LookupError):
        return (variable.get(),)
    return ()


def _with_hooks_numbered(attributes: dict[str, Any]) -> dict[str, Any]:
    """Torch keys a hook by how many the process has ever registered. Only their order matters."""
    hooks = {name: held for name, held in attributes.items() if "_hooks" in name and isinstance(held, dict)}
    keys = sorted({key for held in hooks.values() for key in held}, key=lambda key: (len(str(key)), str(key)))
    return attributes | {name: [(keys.index(key), hook) for key, hook in held.items()] for name, held in hooks.items()}


def _pickled_parts(value: Any) -> tuple:
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:  # each class refuses in its own way
        raise Opaque(f"an object of the class {type(value).__name__}") from error
    if isinstance(reduced, str):
        return type(value), reduced, getattr(value, "__dict__", None)
    return type(value), *(tuple(part) if isinstance(part, Iterator) else part for part in reduced)


def _class_parts(kind: type, libraries: set[str]) -> tuple:
    if origins.is_library(kind.__module__):
        forward = kind.forward if issubclass(kind, nn.Module) else None
        return _named(kind.__module__, kind.__qualname__, libraries), forward
    members = {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, METHODS) or not (name.startswith(("__", "_abc_")) or issubclass(kind, Enum))
    }
    members.pop("__init_subclass__", None)  # it leads to a registry of every task
    values = {name: one.value for name, one in kind.__members__.items()} if issubclass(kind, Enum) else None
    return kind.__qualname__, kind.__bases__, members, values


def _function_parts(function: FunctionType, libraries: set[str]) -> tuple:
    home = function.__globals__.get("__name__", "")
    try:
        closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError as error:
        raise Opaque(f"a variable of {function.__qualname__} that is not yet set") from error
    if origins.is_library(home):  # as a decorator, it may still hold the user's code
        return _named(home, function.__qualname__, libraries), closure
    codes = list(_nested(function.__code__))
    loaded, attributes = _arguments(codes, "LOAD_GLOBAL"), _arguments(codes, "LOAD_ATTR", "LOAD_METHOD")
    if {"globals", "eval", "exec"} & set(loaded):
        raise Opaque(f"what {function.__qualname__} looks up by name")
    read = {name: function.__globals__[name] for name in loaded if name in function.__globals__ and name != "__name__"}
    imported = [] if origins.is_ours(home) else [_imported(name, function) for name in _arguments(codes, "IMPORT_NAME")]
    modules = [value for value in (*read.values(), *imported) if isinstance(value, ModuleType)]
    read = {name: _singleton(name, value) or value for name, value in read.items()}
    defaults = function.__defaults__, function.__kwdefaults__
    members = tuple(_members(modules, attributes))
    return function.__code__, defaults, vars(function), closure, read, tuple(imported), members


def _imported(name: str, function: FunctionType) -> Any:
    """What an import inside a function gives. A library is not loaded for this."""
    if origins.is_library(name) or origins.is_ours(name):
        return name, origins.release(name)
    with suppress(ImportError, ValueError):
        return importlib.import_module(name)
    raise Opaque(f"what {function.__qualname__} imports")


def _singleton(name: str, value: Any) -> tuple | None:
    """A library's own object, such as `scipy.stats.binom`, whose insides differ from process to process."""
    home = type(value).__module__
    is_theirs = origins.is_library(home) and vars(sys.modules.get(home, sys)).get(name) is value
    return (type(value), name) if is_theirs else None


def _members(modules: list[ModuleType], names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """What code may read from our modules, and from a library where a function has been replaced.

    A module of the user's is hashed whole.
    """
    for module in modules:  # which grows, since `torch.nn.functional` is reached through `torch`
        is_ours = origins.is_ours(module.__name__)
        if not is_ours and not origins.is_library(module.__name__):
            continue
        for name in names:
            if name not in vars(module):
                continue
            value = vars(module)[name]
            if isinstance(value, ModuleType):
                if value not in modules:
                    modules.append(value)
            elif is_ours or (callable(value) and not isinstance(value, type) and not is_unpatched(module, name)):
                yield name, value


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _arguments(codes: list[CodeType], *operations: str) -> list[str]:
    found = (one.argval for code in codes for one in dis.get_instructions(code) if one.opname in operations)
    return list(dict.fromkeys(found))
