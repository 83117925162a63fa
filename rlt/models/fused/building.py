"""`python -m rlt.models.fused.building KEY FILE` writes the machine as an object file, for `compiling` to load."""

import sys
from pathlib import Path

from llvmlite import binding
from numba import types

from rlt.models.fused import machine, target

# A Numba function first takes places for its result and its exception. The kernels have neither.
# They allocate no array, so the one function of Numba's runtime that they name has nothing to free.
WRAPPER = """
declare i32 @"{inner}"(i8**, i8**, i8*)

define void @NRT_MemInfo_call_dtor(i8* %array) {{
  ret void
}}

define void @{entry}(i8* %job) {{
  %result = alloca i8*
  %exception = alloca i8*
  call i32 @"{inner}"(i8** %result, i8** %exception, i8* %job)
  ret void
}}
"""


def optimised() -> binding.ModuleRef:
    signature = (types.voidptr,)
    machine.run.compile(signature)
    module = binding.parse_assembly(machine.run.inspect_llvm(signature))
    inner = machine.run.overloads[signature].fndesc.llvm_func_name
    module.link_in(binding.parse_assembly(WRAPPER.format(inner=inner, entry=target.ENTRY)))
    for function in module.functions:
        if not function.is_declaration and function.name != target.ENTRY:
            function.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False  # we have done all three
    passes = binding.create_pass_builder(target.machine(), options)
    passes.getModulePassManager().run(module, passes)
    return module


if __name__ == "__main__":
    key, path = sys.argv[1:]
    if key != target.key():
        sys.exit("rlt/models/fused has changed since it was imported; start Python again")
    Path(path).write_bytes(target.machine().emit_object(optimised()))
