"""Large buffers that are used again from step to step: fresh pages would cost a third of a step."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

from rlt.models.fused.layout import LANES

SMALL = 2**16  # floats; below this, the allocator itself keeps what is freed
COARSEST = 2**24  # sizes are rounded up to a power of two, or to a multiple of this; an untouched page is free
KEPT = 32  # blocks; a training step uses about 20

_spare: deque[np.ndarray] = deque(maxlen=KEPT)


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data // 4


def borrow(*shape: int) -> Tensor:
    """Uninitialised float32 memory on a cache line, which is taken back once the tensor dies."""
    floats = math.prod(shape)
    if floats < SMALL:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    step = min(2 ** (floats + LANES).bit_length(), COARSEST)
    block = _take(math.ceil((floats + LANES) / step) * step)
    start = -address_of(block) % LANES
    view = block[start : start + floats].reshape(shape)
    weakref.finalize(view, _spare.append, block)
    return torch.from_numpy(view)


def _take(size: int) -> np.ndarray:
    """The newest spare block of this size, or failing that another."""
    passed: list[np.ndarray] = []
    try:
        while len(block := _spare.pop()) != size:
            passed.append(block)
    except IndexError:
        block = _take_another(size, passed)
    _spare.extend(reversed(passed))
    return block


def _take_another(size: int, spare: list[np.ndarray]) -> np.ndarray:
    """Batches of many lengths would leave a huge block of each size. So a larger one serves, or smaller ones go."""
    if size > COARSEST:
        spare.sort(key=len)
        for index, block in enumerate(spare):
            if len(block) > size:
                return spare.pop(index)
        spare[:] = [block for block in spare if len(block) <= COARSEST]
    return np.empty(size, np.float32)
