"""Whose code a module is, which decides how far a hash has to look into it."""

import hashlib
import importlib.util
import sys
from pathlib import Path

from rlt.paths import PACKAGES

# A run's identity has the versions of these, or else they compute nothing.
NAMED = {
    *sys.stdlib_module_names,
    *("torch", "lightning", "transformers", "numpy", "numba", "sklearn", "scipy"),
    *("pydantic", "pydantic_core", "jaxtyping", "typing_extensions", "tqdm"),
}
# Ours, but they hold only caches and records, and never change a result.
MACHINERY = ("rlt.backend", "rlt.models.fused", "rlt.runs")


def is_ours(module: str) -> bool:
    return _package(module) in PACKAGES and not module.startswith(MACHINERY)


def is_library(module: str) -> bool:
    """Whether the module is installed, and so is neither ours nor a file of the user's."""
    return module.startswith(MACHINERY) or _package(module) in NAMED or bool(_installed_files(module))


def release(module: str) -> str | None:
    """What tells one installation of a library from another, where a run's identity has no version for it."""
    if _package(module) in NAMED:
        return None
    files: list[Path] = []
    for place in _installed_files(module):
        files += [place] if place.is_file() else place.rglob("*.py")
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
    return hashlib.sha256(repr(stamps).encode()).hexdigest() if stamps else None


def _installed_files(module: str) -> list[Path]:
    package = _package(module)
    if package in PACKAGES or not package.isidentifier():
        return []
    loaded = sys.modules.get(package)
    spec = getattr(loaded, "__spec__", None) if loaded else importlib.util.find_spec(package)
    if spec is None:
        return []
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    return [place for place in places if "site-packages" in place.parts or "dist-packages" in place.parts]


def _package(module: str) -> str:
    return module.partition(".")[0]
