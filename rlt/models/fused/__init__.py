"""The CPU path of `scan`: a cell's primitives are recorded on a tape, which Numba kernels run for each token.

It holds no network. `vectors` gives SIMD values, `kernels` and `attention` one forward and one backward
kernel for each primitive, `tape` the recording, `machine` the loop over tokens, and `function` autograd.
"""
