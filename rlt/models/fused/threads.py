"""Running native code on several threads, without a second OpenMP runtime beside torch's.

Torch's threads spin for a while after each of its operations, so threads of our own would fight them for the
cores. We therefore borrow torch's, wherever its runtime has the usual entry point.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

# A symbol is also looked for in the libraries that this one needs, so it comes from torch's own runtime.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    _parallel.restype = None

if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, and a child that asks for them waits for ever, in torch's code too.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def run(native: Any, job: int, shares: int) -> None:
    """Call `native(job)` on torch's number of threads, for work that can be cut into `shares`."""
    threads = torch.get_num_threads()
    if threads == 1 or shares == 1:
        native(job)
    elif _parallel is not None:
        _parallel(native, job, threads, 0)  # a smaller team would make OpenMP end and restart threads
    else:
        with ThreadPoolExecutor(min(threads, shares)) as pool:
            list(pool.map(native, [job] * min(threads, shares)))
