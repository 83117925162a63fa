"""Refuse a model that cannot fit, before its weights are downloaded or read."""

import os
import re
from pathlib import Path

import torch
from torch import nn

GB = 1e9


def available_bytes(device: torch.device) -> int:
    """Free memory on a GPU; on the CPU, the least of the machine's, kernel's and container's figures."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path, pattern, unit in [
        (Path("/proc/meminfo"), r"MemAvailable:\s+(\d+)", 1024),
        (Path("/sys/fs/cgroup/memory.max"), r"(\d+)", 1),
    ]:
        if path.exists() and (found := re.search(pattern, path.read_text())):
            limits.append(int(found[1]) * unit)
    return min(limits)


def require_room(name: str, skeleton: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """`skeleton` is the model on the meta device."""
    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    needed, available = parameters * dtype.itemsize, available_bytes(device)
    if needed > available:
        halved = dtype != torch.bfloat16 and parameters * 2 <= available
        advice = f"dtype=bfloat16 needs {parameters * 2 / GB:.1f} GB" if halved else "use a larger machine"
        raise ValueError(
            f"{name} cannot fit: its {parameters:,} parameters need {needed / GB:.1f} GB as "
            f"{str(dtype).removeprefix('torch.')}, and {device} has {available / GB:.1f} GB free; {advice}"
        )
