"""The CPU path of `scan`: a cell's primitives are recorded on a tape, which Numba kernels run for each token.

It holds no network. It has four parts:

- Recording. `definitions` and `purity` decide whether one recording can stand for every token, and `evidence` keeps
  that verdict. `tape` makes the recording, and `recordings` keeps it.
- Kernels. `vectors` gives SIMD values. `kernels`, `matmul` and `attention` have a forward and a backward kernel for
  each primitive, and `machine` the loop over tokens. `layout` has the records that it reads.
- Native code. `building` makes it for the CPU of `target`, `compiling` caches and loads it, and `threads` runs it.
- Running. `plan` cuts a scan up, `launch` gives it buffers from `memory`, and `function` joins it to autograd.
"""
