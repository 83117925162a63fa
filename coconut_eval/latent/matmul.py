"""The one matrix product that the network uses, made fast where its right side is a constant."""

from typing import Any

import torch
from torch import Tensor

SMALL_MATRIX = 2**16  # entries; below this, a derivative through Python costs more than its product


class _ByConstant(torch.autograd.Function):
    """`rows @ matrix + bias`, differentiable in `rows` alone.

    Under `vmap` the mapped axis joins the rows. The built-in rule would copy a batched `matrix` once for each
    of a Jacobian's rows.
    """

    @staticmethod
    def forward(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return _multiply(rows, matrix, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ByConstant.apply(gradient, ctx.saved_tensors[0].mT, None), None, None

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, Any, Any], rows: Tensor, matrix: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, int]:
        if axes[1:] != (None, None):
            return torch.vmap(_plain, axes)(rows, matrix, bias), 0
        product = _multiply(rows.movedim(axes[0], -3).flatten(-3, -2), matrix, bias)
        return product.unflatten(-2, (info.batch_size, -1)), product.dim() - 2


def _multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if matrix.dim() == 2 and matrix.is_cpu and matrix.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(rows, matrix.T, bias, "none", [], "")
    return _plain(rows, matrix, bias)


def _plain(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return rows @ matrix if bias is None else rows @ matrix + bias


def multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ matrix + bias`."""
    if not torch.is_grad_enabled():
        return _multiply(rows, matrix, bias)
    is_small = matrix.dim() == 2 and matrix.numel() < SMALL_MATRIX
    if is_small or matrix.requires_grad or (bias is not None and bias.requires_grad):
        return rows @ matrix if bias is None else torch.nn.functional.linear(rows, matrix.T, bias)
    return _ByConstant.apply(rows, matrix, bias)
