"""A depth family's weights in its released layout: `config.json`, and one weight file or several."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from huginn_eval.depth.model import DepthModel
from huginn_eval.families import family_of, model_class
from huginn_eval.loading.layout import (
    HEAD,
    Layout,
    check_names,
    check_shapes,
    layout_of,
    released_name,
    released_shapes,
)
from huginn_eval.loading.sources import Source, locate
from rlt.runs import witness
from rlt.runs.files import require_format, write_json
from rlt.runs.memory import require_room_to_load
from rlt.runs.tensor_files import mapped, shapes_in
from rlt.runs.weights import fingerprint, write_tensors
from rlt.seeding import generator

WITNESS_SHAPE = (2, 64)  # prompts, and their tokens
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}

Files = dict[str, Path]  # for each released name


@torch.inference_mode(False)  # a lens needs weights that a gradient can pass
def load(
    source: str | Path | Source = "small",
    dtype: str | torch.dtype = "float32",
    device: str | torch.device = "cpu",
    check_code: bool = True,
) -> DepthModel:
    """Load a name, a folder or a hub id. Names, shapes and size are checked before any weight is read."""
    source = source if isinstance(source, Source) else locate(source)
    dtype, device = resolve_dtype(dtype), torch.device(device)
    model = inspect(source, dtype, device)
    layout, files = _check_files(source, model)
    embedding = released_name(model, f"{model.EMBEDDING}.weight")
    is_tied_copy = HEAD in files and HEAD not in layout
    if is_tied_copy and not torch.equal(mapped(files[HEAD], HEAD), mapped(files[embedding], embedding)):
        raise ValueError(f"{HEAD} of {source.name} differs from its embedding; its config ties the two")
    if (source.folder / "model.json").is_file():
        _check_record(source, _read(layout, files, source.name), model, check_code)
    model.load_state_dict(_read(layout, files, source.name, dtype, device), assign=True)
    return model.to(device).requires_grad_(False).eval()


class _WithoutInitialising(TorchFunctionMode):
    """A weight on the meta device has no values, and drawing them would import torch's compiler, for a second."""

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.init.normal_ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return function(*args, **kwargs)


def skeleton(source: Source) -> DepthModel:
    """The model that the config describes, without weights."""
    config = source.read_json("config.json")
    if not (family := family_of(config)):
        raise ValueError(
            f"{source.name} has model_type {config.get('model_type')!r}, and so is no Huginn, Ouro, Recurrent-Llama, "
            "Parcae or HRM-Text"
        )
    kind = model_class(family)
    with torch.device("meta"), _WithoutInitialising():
        return kind(kind.ARCHITECTURE.from_config(config, source.name))


def inspect(source: Source, dtype: torch.dtype, device: torch.device) -> DepthModel:
    """The skeleton, once all that can be told without a large download says that it fits, and has its weights."""
    model = skeleton(source)
    if index := source.index():
        check_names(model, index, source.name)
    require_room_to_load(source.name, model, dtype, device)
    if source.is_fetched(model.WEIGHT_FILES) or not source.hub_id:
        _check_files(source, model)
    elif not index and (shapes := source.peek(model.WEIGHT_FILES)):
        check_shapes(model, shapes, source.name)
    return model


def save(model: DepthModel, folder: Path) -> None:
    own = model.state_dict()
    weights = {name: torch.cat([own[key] for key in parts]) for name, parts in layout_of(model).items()}
    write_tensors(folder / "model.safetensors", weights, {"format": "pt"})
    write_json(folder / "config.json", model.architecture.to_config())


def witness_outputs(model: DepthModel) -> Tensor:
    """The logits that a checkpoint's witness is taken from."""
    tokens = generator(0, "witness").integers(model.architecture.vocabulary, size=WITNESS_SHAPE)
    return model(torch.from_numpy(tokens)[:, : model.architecture.context])


def resolve_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype must be float32 or bfloat16, not {name}")
    return DTYPES[name]


def _check_files(source: Source, model: DepthModel) -> tuple[Layout, Files]:
    held = {path: shapes_in(path, source.name) for path in source.fetch(model.WEIGHT_FILES)}
    layout = check_shapes(model, {key: shape for one in held.values() for key, shape in one.items()}, source.name)
    return layout, {key: path for path, shapes in held.items() for key in shapes}


def _read(
    layout: Layout, files: Files, name: str, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> dict[str, Tensor]:
    """One tensor is mapped at a time, largest first, so the peak is little more than the model itself."""
    shapes = released_shapes(layout)
    weights: dict[str, Tensor] = {}
    order = sorted(shapes, key=lambda key: -math.prod(shapes[key]))
    for key in tqdm(order, desc=f"Loading {name}", unit="tensor", delay=2, leave=False):
        if not (tensor := mapped(files[key], key)).is_floating_point():
            raise ValueError(f"{key} of {name} is {tensor.dtype}; quantised weights are not read")
        parts = tensor.split([shape[0] for shape in layout[key].values()])
        weights |= {own: part.to(device, dtype, copy=True) for own, part in zip(layout[key], parts, strict=True)}
    return weights


def _check_record(source: Source, stored: dict[str, Tensor], model: DepthModel, check_code: bool) -> None:
    """A model that we trained names its weights in `model.json`; damage inside a tensor shows nowhere else."""
    about = source.read_json("model.json")
    require_format(about, source.folder / "model.json")
    if fingerprint(stored) != about.get("weights"):
        raise ValueError(
            f"the weights of {source.name} do not have the hash in its model.json: they are damaged or replaced. "
            "If you changed them on purpose, remove model.json."
        )
    if check_code and "witness" in about:
        model.load_state_dict(stored, assign=True)  # as they were trained: in float32, on the CPU
        witness.require_same(about["witness"], model, partial(witness_outputs, model), source.name)
