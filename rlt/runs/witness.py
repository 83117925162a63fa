"""What a model computed when it was saved, by which a checkpoint can tell that the loading code differs.

Weights do not say what is done with them. So a checkpoint keeps a sketch of the model's outputs on fixed inputs,
one number for each position, and loading computes that sketch again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn

from rlt import backend
from rlt.runs.files import Row
from rlt.runs.weights import evaluation_mode
from rlt.seeding import generator

Outputs = Callable[[], Float[Tensor, "batch time features"]]

TOLERANCE = 1e-3  # of the outputs' usual size; rounding is about a hundredth of this
JITTER = 1e-6  # of each weight: some ten roundings
MARGIN = 30  # times the jitter's effect, which a loop that amplifies rounding adds to the tolerance


def testify(model: nn.Module, outputs: Outputs) -> Row:
    """The record to keep beside the weights. `outputs` runs `model` on its fixed inputs."""
    clean = _run(model, outputs)
    with _jittered(model):
        change = _run(model, outputs) - clean
    by_position = change.square().mean((0, 2)).sqrt()
    drift = by_position.cummax(0).values  # the largest change up to each position
    tolerance = TOLERANCE * clean.square().mean().sqrt() + MARGIN * drift
    return {"sketch": _as_text(_sketch(clean), 6), "tolerance": _as_text(tolerance, 2)}


def require_same(record: Row, model: nn.Module, outputs: Outputs, name: str) -> None:
    try:
        saved, tolerance = _from_text(record["sketch"]), _from_text(record["tolerance"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"the witness in the model.json of {name} is damaged") from error
    with backend.plain():
        sketch = _sketch(_run(model, outputs))
    if sketch.shape != saved.shape or not ((sketch - saved).abs() <= tolerance).all():
        refuse(name, "the same weights give other outputs")


def refuse(name: str, cause: str) -> None:
    raise ValueError(
        f"this code does not compute what was saved in {name}: {cause}. Go back to the code that trained it, or "
        "load it anyway with check_code=false (in Python, check_code=False)"
    )


@torch.no_grad()
def _run(model: nn.Module, outputs: Outputs) -> Tensor:
    with evaluation_mode(model), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)  # for a model that draws noise even in evaluation
        with torch.device("cpu"):
            return outputs().double().nan_to_num(0, 0, 0)


def _sketch(outputs: Float[Tensor, "batch time features"]) -> Float[Tensor, " time"]:
    """Each position's outputs along one random direction, scaled so that a change keeps its usual size."""
    batch, _, features = outputs.shape
    direction = torch.from_numpy(generator(0, "witness").random((batch, features)) - 0.5)
    return torch.einsum("btf,bf->t", outputs, direction / direction.norm())


@contextmanager
def _jittered(model: nn.Module) -> Iterator[None]:
    originals = [(parameter, parameter.data) for parameter in model.parameters() if parameter.is_floating_point()]
    noise = torch.Generator().manual_seed(0)
    try:
        for parameter, data in originals:
            parameter.data = data * (1 + JITTER * torch.randn(data.shape, generator=noise, device="cpu"))
        yield
    finally:
        for parameter, data in originals:
            parameter.data = data


def _as_text(values: Tensor, digits: int) -> str:
    return " ".join(f"{value:.{digits}g}" for value in values.tolist())


def _from_text(text: str) -> Tensor:
    return torch.tensor([float(word) for word in text.split()], device="cpu")
