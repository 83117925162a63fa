"""Weight files, a tensor at a time: safetensors, or a pickle of which nothing but tensors is read."""

import json
import pickle
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

Shapes = dict[str, list[int]]

PICKLE = ".bin"
LENGTH_BYTES = 8  # with which a safetensors file begins: the length of its header
LONGEST_HEADER = 10**8  # the format's own limit


def shapes_in(path: Path, owner: str) -> Shapes:
    """Of a whole file, without reading its tensors."""
    if path.suffix == PICKLE:
        return _shapes_of(_unpickle(path, f"{path.name} of {owner}", map_location="cpu", mmap=True))
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118, as it is no dict
    except SafetensorError as error:
        raise ValueError(f"{path.name} of {owner} is cut short or not safetensors: {error}") from error


def shapes_from(stream: IO[bytes], filename: str) -> Shapes:
    """Of a file that is elsewhere, from as few of its bytes as can be."""
    if not filename.endswith(".safetensors"):  # a raw pickle may have any name
        return _shapes_of(_unpickle(stream, filename, map_location="meta"))
    length = int.from_bytes(stream.read(LENGTH_BYTES), "little")
    if length > LONGEST_HEADER:
        raise ValueError(f"{filename} is not safetensors")
    header = json.loads(stream.read(length))
    return {key: entry["shape"] for key, entry in header.items() if key != "__metadata__"}


def mapped(path: Path, key: str) -> Tensor:
    """The file is opened anew for each tensor, so its pages leave memory when the tensor is dropped."""
    if path.suffix == PICKLE:
        return _unpickle(path, path.name, map_location="cpu", mmap=True)[key]
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _unpickle(file: Path | IO[bytes], name: str, **options: Any) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, weights_only=True, **options)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{name} is cut short, or holds more than tensors; code in it is never run") from error
    if not isinstance(tensors, dict) or not all(isinstance(one, Tensor) for one in tensors.values()):
        raise ValueError(f"{name} does not hold tensors by name")
    return tensors


def _shapes_of(tensors: dict[str, Tensor]) -> Shapes:
    return {key: list(tensor.shape) for key, tensor in tensors.items()}
