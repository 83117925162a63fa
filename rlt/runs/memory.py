"""Refuse what cannot fit in memory, before any of the work is done."""

from pathlib import Path

import psutil
import torch
from torch import nn

from rlt.runs.provenance import describe_device

GB = 1e9
FLOAT_BYTES = 4
TRIAL_BYTES = 1000  # a trial as a dictionary, and again as a line of JSON
# The weights, their gradients and AdamW's two moments. Writing a checkpoint copies three of those.
TRAINING_COPIES = 7
CGROUPS = Path("/sys/fs/cgroup")


def available_bytes(device: str | torch.device) -> int:
    """Free memory on a GPU. On the CPU, the least of the machine's, a container's and a cluster job's."""
    describe_device(str(device))
    if torch.device(device).type == "cuda":
        return torch.cuda.mem_get_info(torch.device(device))[0]
    return min([psutil.virtual_memory().available, *_cgroup_limits()])


def require_room(what: str, needed: float, advice: str, device: str | torch.device = "cpu") -> None:
    if needed > (available := available_bytes(device)):
        raise ValueError(
            f"{what} cannot fit: it needs about {needed / GB:,.1f} GB, and {device} has {available / GB:,.1f} GB "
            f"free; {advice}"
        )


def require_room_to_load(name: str, skeleton: nn.Module, dtype: torch.dtype, device: str | torch.device) -> None:
    """`skeleton` is the model on the meta device."""
    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    in_16_bits = parameters * torch.bfloat16.itemsize
    advice = "use a larger machine"
    if dtype != torch.bfloat16 and in_16_bits <= available_bytes(device):
        advice = f"dtype=bfloat16 needs {in_16_bits / GB:.1f} GB"
    what = f"{name}, with {parameters:,} parameters as {str(dtype).removeprefix('torch.')},"
    require_room(what, parameters * dtype.itemsize, advice, device)


def require_room_to_train(parameters: int, activations: float, processes: int, device: str, copies: int = 0) -> None:
    """`activations` counts the numbers that the largest batch keeps, and `copies` any more copies of the weights."""
    weights = parameters * (TRAINING_COPIES + copies)
    needed = weights * processes + activations if device == "cpu" else weights + activations / processes
    advice = "use a smaller model" if weights > activations else "use a smaller batch_size, or shorter inputs"
    require_room(f"training about {parameters:,} parameters", needed * FLOAT_BYTES, advice, device)


def _cgroup_limits() -> list[int]:
    """Linux's limits on this process's group and on those above it, in either version of cgroups."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return []
    files = []
    for line in membership.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                files += [CGROUPS / folder / "memory.max", CGROUPS / "memory" / folder / "memory.limit_in_bytes"]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit.isdigit()]
