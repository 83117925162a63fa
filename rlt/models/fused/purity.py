"""Whether one recording of a cell can stand for every token, decided without running the cell.

That holds if the cell does the same each time that it is called, and leaves no trace. So we follow every name
that its code reads, and allow only what is known to be harmless: primitives, weights, constants, modules without
hooks, and functions that pass the same test. The verdict stands until anything that it rested on changes.

A CUDA graph is a recording too, of a whole model at one shape. It is judged in the same way, with a larger vocabulary.
"""

import builtins
import dis
from functools import lru_cache
from itertools import product
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rlt.backend import Unsure, hooks_of, is_unpatched, require_no_hooks
from rlt.models.fused.definitions import is_primitive, require_shipped_primitives
from rlt.models.fused.evidence import Evidence
from rlt.settings import Settings

VALUES = {NoneType, bool, int, float, str, Tensor, nn.Parameter}  # these exact types, and no subclass
BUILTINS = {"abs", "enumerate", "float", "int", "len", "list", "max", "min", "range", "reversed", "tuple", "zip"}
SCAN = ("rlt.models.scan", "scan")
CONTAINERS = {nn.ModuleList, nn.ParameterList, nn.ModuleDict, nn.ParameterDict}
EFFECTS = {
    "STORE_ATTR": "sets an attribute",
    "STORE_GLOBAL": "sets a global",
    "STORE_SUBSCR": "sets an item",
    "STORE_SLICE": "sets an item",
    "DELETE_ATTR": "deletes an attribute",
    "DELETE_GLOBAL": "deletes a global",
    "DELETE_SUBSCR": "deletes an item",
    "IMPORT_NAME": "has an import",
    "PUSH_EXC_INFO": "has a try or with block",
    "LOAD_BUILD_CLASS": "defines a class",
}


class Vocabulary(NamedTuple):
    """What is known to be harmless, beside primitives, weights and constants."""

    functions: set[str]  # of `torch` and `torch.nn.functional`
    attributes: set[str]  # of tensors, lists and tuples
    whole_model: bool  # which also calls `scan`, builds its state and refuses bad input


# A cell may put a weight together. Only a list that it has made can be appended to, since no other list is allowed.
CELL = Vocabulary({"cat", "pad"}, {"append", "shape"}, whole_model=False)
# None of these writes to a tensor, draws a random number, or reads a setting that can change within a training.
OPERATIONS = {
    *("cat", "chunk", "expand", "flatten", "numel", "pad", "reshape", "split", "stack", "transpose", "unflatten"),
    *("embedding", "gelu", "layer_norm", "linear", "relu", "rms_norm", "sigmoid", "silu", "softmax", "tanh"),
    *("contiguous", "is_grad_enabled", "mean", "new_zeros", "sum", "unbind", "unsqueeze", "view", "where"),
}
FACTS = {"device", "dtype", "ndim", "first_output"}  # RLT-0's code names the last, though it has no module to hold it
MODEL = Vocabulary(OPERATIONS, CELL.attributes | OPERATIONS | FACTS, whole_model=True)
TUPLE_OPERATORS = {"__new__", "__repr__", "__getnewargs__", "__replace__"}  # those that every NamedTuple is given


class Reading(NamedTuple):
    """What a function's code reads, with that of the functions and comprehensions inside it."""

    globals: frozenset[tuple[str, ...]]  # each with the attributes that directly follow it, as in `nn.functional.pad`
    attributes: frozenset[str]
    effect: str | None


_verdicts: WeakKeyDictionary[nn.Module, dict[Any, Evidence]] = WeakKeyDictionary()


def require_pure(cell: Any) -> Evidence:
    require_shipped_primitives()
    owner, function = (cell.__self__, cell.__func__) if type(cell) is MethodType else (cell, None)
    verdicts = _verdicts.setdefault(owner, {}) if isinstance(owner, nn.Module) else {}
    key = type(owner), function
    if key in verdicts and verdicts[key].still_holds():
        return verdicts[key]
    verdicts.pop(key, None)
    evidence = _survey(cell, CELL)
    if not any(one.__closure__ for one in evidence.functions):  # a closure's variables are not watched
        evidence.objects = [one for one in evidence.objects if one is not owner]  # so that it can die
        evidence.seal()
        verdicts[key] = evidence
    return evidence


def require_repeatable(model: nn.Module) -> Evidence:
    """The model launches the same operations whenever its input has the same shape, for as long as this holds."""
    require_shipped_primitives()
    evidence = _survey(model, MODEL)
    if closure := next((one for one in evidence.functions if one.__closure__), None):
        raise Unsure(f"{closure.__qualname__} reads an outer variable")
    evidence.seal()
    return evidence


def _survey(code: Any, vocabulary: Vocabulary) -> Evidence:
    survey = _Survey(vocabulary)
    survey.admit(code, "the cell")
    survey.follow_attributes()
    return survey.evidence


class _Survey:
    """Code does not say whose attribute it reads, so each name is looked up on every object that is in reach."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.seen: set[int] = set()
        self.names: dict[str, str] = {}  # each attribute that is read, and a function that reads it
        self.namespaces: list[Any] = []
        self.libraries: list[dict] = []  # those namespaces that belong to Python modules
        self.evidence = Evidence()

    def follow_attributes(self) -> None:
        """An attribute may lead to more code and more objects, so this goes on until it finds neither."""
        found, asked, searched = set(self.vocabulary.attributes), set[str](), 0
        while len(asked) < len(self.names) or searched < len(self.namespaces):
            every = set(self.names)
            new, asked = every - asked, every
            for index, namespace in enumerate(self.namespaces):
                for name in namespace.keys() & (new if index < searched else every):
                    found.add(name)
                    self.admit(namespace[name], name)
            searched = len(self.namespaces)
        if unknown := asked - found:
            raise Unsure(f"{self.names[min(unknown)]} uses .{min(unknown)}, which is not a primitive")
        for scope, name in product(self.libraries, asked):
            self.evidence.look_up(scope, name)

    def admit(self, value: Any, name: str) -> None:
        if id(value) in self.seen:
            return
        self.seen.add(id(value))
        if type(value) in VALUES:
            self.evidence.tensors += [value] if isinstance(value, Tensor) else []
            return
        if type(value) is FunctionType and is_primitive(value):
            return
        if isinstance(value, nn.Module):
            require_no_hooks(value)
            self.evidence.tables += hooks_of(value)
            self._admit_module(value)
        elif self._is_known(value, name):
            return
        elif self.vocabulary.whole_model and _is_named_tuple(value):
            _require_no_operators(value, TUPLE_OPERATORS)
            self.namespaces.append(vars(value) | dict.fromkeys((*value._fields, "_replace")))
            self.evidence.tables.append(vars(value))
        elif type(value) is FunctionType and value.__globals__ is not vars(nn.functional):  # else name it, below
            self._admit_function(value)
        elif type(value) is MethodType:
            self.admit(value.__func__, name)
            self._admit_owner(value.__self__)
        elif type(value) is property:
            self.admit(value.fget, name)
        elif type(value) is tuple:
            for item in value:
                self.admit(item, name)
        elif isinstance(value, Settings):
            self._admit_owner(value)
        elif isinstance(value, ModuleType):
            self.namespaces.append(vars(value))
            self.libraries.append(vars(value))
        else:
            raise Unsure(f"a layer uses {name}, which is not a primitive, a weight or a constant")

    def _is_known(self, value: Any, name: str) -> bool:
        if name in self.vocabulary.functions and _is_torchs(value, name):
            return True
        return self.vocabulary.whole_model and (_is_scan(value) or _is_builtin_error(value))

    def _admit_function(self, function: FunctionType) -> None:
        reading = _read(function.__code__)
        if reading.effect:
            raise Unsure(f"{function.__qualname__} {reading.effect}")
        self.evidence.functions.append(function)
        self.evidence.tables.append(function.__kwdefaults__ or {})
        for name in reading.attributes:
            self.names.setdefault(name, function.__qualname__)
        for path in sorted(reading.globals):
            self._admit_global(function, *path)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.admit(cell.cell_contents, name)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.admit(default, f"a default of {function.__qualname__}")

    def _admit_global(self, function: FunctionType, name: str, *attributes: str) -> None:
        """`torch.cat` puts that one function in reach. All of torch would match many a name that is a layer's."""
        scope = function.__globals__
        self.evidence.look_up(scope, name)
        while attributes and type(scope.get(name)) is ModuleType and attributes[0] in vars(scope[name]):
            scope, name, attributes = vars(scope[name]), attributes[0], attributes[1:]
            self.evidence.look_up(scope, name)
        for attribute in attributes:
            self.names.setdefault(attribute, function.__qualname__)
        if name in scope:
            self.admit(scope[name], name)
        elif name not in BUILTINS:
            self.admit(getattr(builtins, name, object()), name)

    def _admit_module(self, module: Any) -> None:
        if type(module) in CONTAINERS:
            self.evidence.objects.append(module)
            self.evidence.tables += vars(module), module._modules, module._parameters
            for name, item in (module._modules | module._parameters).items():
                self.admit(item, name)
            return
        self._admit_owner(module)
        forward = vars(module).get("forward", type(module).forward)
        if forward is not nn.Module.forward:
            self.admit(forward, "forward")

    def _admit_owner(self, owner: Any) -> None:
        """An object whose attributes may be read. That alone does not call it, so its hooks do not matter."""
        self.evidence.objects.append(owner)
        self.evidence.tables.append(getattr(owner, "__dict__", {}))
        if isinstance(owner, nn.Module):
            self.evidence.tables += owner._parameters, owner._buffers, owner._modules
            self.namespaces.append(vars(owner) | owner._parameters | owner._buffers | owner._modules)
        elif isinstance(owner, Settings):
            self.namespaces.append(vars(owner))
        else:
            raise Unsure(f"a layer uses a method of {type(owner).__name__}")
        for kind in type(owner).__mro__:
            if kind is nn.Module or kind is Settings or id(kind) in self.seen:
                break
            self.seen.add(id(kind))
            self.namespaces.append(vars(kind))
            self.evidence.tables.append(vars(kind))
            if issubclass(kind, nn.Module):
                _require_no_operators(kind, {"__init__"})


def _is_torchs(value: Any, name: str) -> bool:
    return any(value is vars(library).get(name) and is_unpatched(library, name) for library in (torch, nn.functional))


def _is_scan(value: Any) -> bool:
    """On a GPU, `scan` only unrolls its cell, which is judged too. It imports this file, so it is known by name."""
    return type(value) is FunctionType and (value.__globals__.get("__name__"), value.__name__) == SCAN


def _is_builtin_error(value: Any) -> bool:
    return type(value) is type and issubclass(value, Exception) and value.__module__ == "builtins"


def _is_named_tuple(value: Any) -> bool:
    return type(value) is type and value.__bases__ == (tuple,) and hasattr(value, "_fields")


def _require_no_operators(kind: type, harmless: set[str]) -> None:
    """Methods such as `__call__` and `__getattr__` run without being named."""
    for name, value in vars(kind).items():
        if name.startswith("__") and name not in harmless and callable(value):
            raise Unsure(f"{kind.__name__} defines {name}")


@lru_cache(maxsize=1024)
def _read(code: CodeType) -> Reading:
    inner = [_read(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    effects = [reading.effect for reading in inner]
    paths = [path for reading in inner for path in reading.globals]
    attributes = {name for reading in inner for name in reading.attributes}
    in_a_path = False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        effects.append(EFFECTS.get(operation))
        reads_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
        in_a_path = operation == "LOAD_GLOBAL" or (in_a_path and reads_attribute and not instruction.is_jump_target)
        if operation == "LOAD_GLOBAL":
            paths.append((name,))
        elif in_a_path:
            paths[-1] += (name,)
        elif reads_attribute:
            attributes.add(name)
        elif operation == "STORE_DEREF" and name in code.co_freevars:
            effects.append("sets an outer variable")
        elif operation == "BINARY_OP" and instruction.argrepr.endswith("="):
            effects.append(f"uses {instruction.argrepr}, which may change a tensor in place")
    return Reading(frozenset(paths), frozenset(attributes), next(filter(None, effects), None))
