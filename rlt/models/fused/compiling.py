"""The machine as native code: from our cache where that is sound, and otherwise built by a process of its own.

Only that process imports Numba, which would cost every command a second.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import filelock
from llvmlite import binding

from rlt.models.fused import target

HERE = Path(__file__).parent
KEY = target.key()  # taken now, so that it belongs to the code that this process has loaded


@cache
def compiled() -> Any:
    """The machine, as a C function of a job's address."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(_cached() or _build()))
    engine.finalize_object()
    native: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address(target.ENTRY))
    native.engine = engine  # which owns the code
    return native


def start_early() -> None:
    """Fill the cache in the background, for a command that has other things to do before it runs a model."""

    def fill() -> None:
        with suppress(RuntimeError):  # `compiled` meets the same error, and raises it
            _cached()

    threading.Thread(target=fill, daemon=True).start()


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen)
    yield HERE / "__pycache__"
    with suppress(RuntimeError):  # there is no home folder
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rlt")


def _cached() -> bytes | None:
    """None where no folder can be written to."""
    for folder in _folders():
        with suppress(OSError):
            path = folder / f"kernels-{KEY}.bin"
            if code := _read(path):
                return code
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if code := _read(path):
                    return code
                code = _build()
                with suppress(OSError):  # the disk is full
                    path.write_bytes(hashlib.sha256(code).digest() + code)
                return code
    return None


def _read(path: Path) -> bytes | None:
    """Whatever the file holds would be run, so it counts only if it starts with the checksum of the rest."""
    stored = path.read_bytes() if path.is_file() else b""
    checksum, code = stored[:32], stored[32:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _build() -> bytes:
    # Numba would optimise each kernel again in each of its callers. `building` does it once, for the whole.
    settings = {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0"}
    env = os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, [HERE.parents[2], *filter(None, sys.path)]))}
    with TemporaryDirectory(prefix="rlt-kernels-") as folder:
        path = Path(folder, "kernels.o")
        command = [sys.executable, "-P", "-m", "rlt.models.fused.building", KEY, str(path)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"the CPU kernels did not compile; backend=plain runs without them:\n{done.stderr}")
        return path.read_bytes()
