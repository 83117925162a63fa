"""Lenses: ways to read a state as scores over answers. Direct readout is the identity case.

A Jacobian lens reads `unembed(J h)`, where J is the mean over prompts of the Jacobian from the site to a
later target. Fitting costs one backward pass through the batch for each dimension of the target.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from rlt.runs.files import FORMAT, require_format
from rlt.runs.weights import read_tensors, write_tensors


class Lens(Protocol):
    """An unembedding is a lens as it is. So are a `JacobianLens` and a fitted `Probe`."""

    def __call__(self, states: Float[Tensor, "batch width"], /) -> Float[Tensor, "batch answers"]: ...


@dataclass(frozen=True)
class JacobianLens:
    jacobian: Float[Tensor, "target width"]
    unembed: Lens

    def __call__(self, states: Float[Tensor, "batch width"]) -> Float[Tensor, "batch answers"]:
        return self.unembed(states @ self.jacobian.to(states).T)


def summed_jacobians(
    target: Float[Tensor, "batch target"], sources: Sequence[Float[Tensor, "batch width"]], at_once: bool = False
) -> Float[Tensor, "sites target width"]:
    """The Jacobian from each source to the target, summed over the batch, whose rows must be independent.

    `at_once` takes one batched backward pass in place of one for each dimension of the target.
    """
    if at_once:
        basis, totals = torch.eye(target.shape[1]).to(target), target.sum(0)
        # Unlike `is_grads_batched`, this vmap follows a custom function's own batching rule.
        gradients = torch.func.vmap(lambda row: torch.autograd.grad(totals, sources, row, retain_graph=True))(basis)
        return torch.stack([gradient.sum(1) for gradient in gradients])
    rows = []
    for total in target.sum(0):
        gradients = torch.autograd.grad(total, sources, retain_graph=True, materialize_grads=True)
        rows.append(torch.stack([gradient.sum(0) for gradient in gradients]))
    return torch.stack(rows, dim=1)


def summed_by_copies(
    target: Float[Tensor, "rows target"], sources: Sequence[Float[Tensor, "rows width"]], copies: int
) -> Float[Tensor, "sites target width"]:
    """As `summed_jacobians`, in one pass, where the rows are copies of a batch: copy n serves the target's n-th."""
    by_copy = target.unflatten(0, (copies, -1)).sum(1)
    gradients = torch.autograd.grad(by_copy.diagonal().sum(), sources, retain_graph=True, materialize_grads=True)
    return torch.stack(gradients).unflatten(1, (copies, -1)).sum(2)[:, : target.shape[1]]


def disagreement(first: Tensor, second: Tensor) -> float:
    """The distance between two half-sample fits, as a share of the norm of their mean."""
    return ((first - second).norm() / ((first + second) / 2).norm().clamp_min(1e-30)).item()


@dataclass(frozen=True)
class LensFit:
    """Jacobians summed over numbered prompts. Sums, unlike means, resume and merge exactly."""

    total: Float[Tensor, "sites target width"]
    prompts: tuple[int, ...]
    weights: str  # the fingerprint of the model
    recipe: str  # whatever else two fits must share to be merged: estimator, sites, the prompts' hash

    @property
    def mean(self) -> Float[Tensor, "sites target width"]:
        return self.total / len(self.prompts)

    def merge(self, other: "LensFit") -> "LensFit":
        if self.weights != other.weights:
            raise ValueError(f"these lenses belong to other weights: {self.weights:.12} and {other.weights:.12}")
        if self.recipe != other.recipe:
            raise ValueError(f"these lenses were fitted differently: {self.recipe!r} and {other.recipe!r}")
        if shared := sorted(set(self.prompts) & set(other.prompts)):
            raise ValueError(f"both lenses were fitted on prompt {shared[0]}, which would count twice")
        return LensFit(self.total + other.total, self.prompts + other.prompts, self.weights, self.recipe)

    def save(self, path: Path) -> None:
        about = {"format": FORMAT, "prompts": self.prompts, "weights": self.weights, "recipe": self.recipe}
        write_tensors(path, {"total": self.total}, {"lens": json.dumps(about)})

    @staticmethod
    def load(path: Path, weights: str) -> "LensFit":
        """A stored fit, which must belong to the model with the fingerprint `weights`."""
        tensors, metadata = read_tensors(path)
        about = json.loads(metadata.get("lens", "null"))
        require_format(about, path)
        if about["weights"] != weights:
            raise ValueError(f"{path} was fitted on other weights: {about['weights']:.12}, not {weights:.12}")
        return LensFit(tensors["total"], tuple(about["prompts"]), weights, about["recipe"])
