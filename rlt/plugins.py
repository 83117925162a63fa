"""A user's own Python file, imported as it is on disk now."""

import ast
import hashlib
import importlib.util
import sys
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import ModuleType

from rlt import backend
from rlt.models.controls import GRU, Transformer
from rlt.models.recurrent import KINDS, Recurrent
from rlt.models.rlt import RLT
from rlt.paths import PACKAGES
from rlt.runs import live
from rlt.tasks.base import TASKS, Task

_imported: dict[Path, str] = {}  # the hash that each plugin had when it was last imported
_patching: set[Path] = set()  # the plugins whose import changed one of our models or tasks


def import_plugin(file: str | Path | None) -> str | None:
    """Import a file, which registers the tasks and models that it defines. After an edit, it is imported anew.

    Gives a hash of the file, and of the files beside it that it imports.
    """
    if file is None:
        return None
    path = Path(file).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise ValueError(f"plugin={file} is not a Python file")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it stays there, since DDP's workers import its classes by name
    importlib.invalidate_caches()
    if _files_beside(path, path.stem) != [path]:
        raise ValueError(f"plugin={file} has the name of another module, {path.stem}; rename the file")
    modules = _own_modules(path)
    content = hashlib.sha256(b"".join(source.read_bytes() for source in chain(*modules.values()))).hexdigest()
    if _imported.get(path) != content:
        _import_anew(path, modules)
    _register(importlib.import_module(path.stem))
    _imported[path] = content
    return content


def _register(plugin: ModuleType) -> None:
    """A class registers itself when it is defined, but another file may have taken its name since."""
    for value in vars(plugin).values():
        if isinstance(value, type) and "name" in vars(value):
            if issubclass(value, Task):
                TASKS[value.name] = value
            elif issubclass(value, Recurrent):
                KINDS[value.name] = value


def _import_anew(plugin: Path, modules: dict[str, list[Path]]) -> None:
    if plugin in _patching:
        raise ValueError(
            f"{plugin.name} has been edited since it patched our models or tasks. Its old patch is still in memory, "
            "and would act beside the new one, so restart Python"
        )
    for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
        del sys.modules[name]
    for source in chain(*modules.values()):
        # Python trusts its cached bytecode if the file has the same size and second, as after a quick edit.
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(source))).unlink()
    before = _ours()
    try:
        importlib.import_module(plugin.stem)
    finally:
        if _ours() != before:
            _patching.add(plugin)


def _ours() -> str | None:
    tasks = [task for task in TASKS.values() if task.__module__.startswith("rlt.")]
    return live.describe(RLT, GRU, Transformer, tasks, backend.global_hooks())


def _own_modules(plugin: Path) -> dict[str, list[Path]]:
    """The files of the plugin, and of each module or package beside it that it leads to."""
    modules = {plugin.stem: [plugin]}
    waiting = [plugin]
    for source in waiting:  # which grows as more files are found
        for name in _imports(source):
            if name not in (*modules, *PACKAGES) and (files := _files_beside(plugin, name)):
                modules[name] = files
                waiting += files
    return modules


def _imports(source: Path) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source.read_bytes(), source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return [name.partition(".")[0] for name in names]


def _files_beside(plugin: Path, name: str) -> list[Path]:
    """The files of a module, if importing that name finds it in the plugin's folder."""
    file, folder = plugin.parent / f"{name}.py", plugin.parent / name
    if "." in name or not (file.exists() or folder.exists()):
        return []
    spec = importlib.util.find_spec(name)
    if spec is None:
        return []
    if folder in [Path(place).resolve() for place in spec.submodule_search_locations or ()]:
        return sorted(folder.rglob("*.py"))
    return [file] if Path(spec.origin or "").resolve() == file else []
