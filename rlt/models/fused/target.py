"""The CPU that the kernels are built for: this one, unless Numba's environment variables name another."""

import hashlib
import os
from pathlib import Path

import llvmlite
from llvmlite import binding

ENTRY = "run_job"

CPU = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "" if CPU == "generic" else binding.get_host_cpu_features().flatten())


def machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(CPU, FEATURES, jit=True)


def key() -> str:
    """Of all that decides whether built code can be used here."""
    files = sorted(Path(__file__).parent.glob("[!.]*.py"))  # an editor's lock, as `.#tape.py`, may link to nothing
    sources = [path.read_bytes() for path in files]
    facts = binding.get_process_triple(), CPU, FEATURES, llvmlite.__version__
    return hashlib.sha256(b"".join([*sources, repr(facts).encode()])).hexdigest()[:24]
