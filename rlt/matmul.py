"""Products with a model's weights, through the faster of torch's two libraries for this CPU.

Call `multiply`, or enter `FastProducts` to have a model's own linear layers do so.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlt import backend

# On AMD's CPUs, torch's default library leaves AVX-512 unused, and oneDNN is twice as fast. With only AVX2, oneDNN is
# the slower one, by up to half.
USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
SMALL_MATRIX = 2**16  # entries; below this, a derivative through Python costs more than its product
LARGE_MATRIX = 2**17  # entries; from here on, oneDNN gains more than a call to it costs

Uses = dict[int, list[tuple[Tensor, Tensor]]]  # of a matrix, by backward pass: the rows, and their product's gradient

_pools: ContextVar[dict[Tensor, tuple[Tensor, Uses]] | None] = ContextVar("pools", default=None)


class _ByConstant(torch.autograd.Function):
    """`rows @ matrix + bias`, differentiable in `rows` alone.

    Under `vmap` the mapped axis joins the rows. The built-in rule would copy a batched `matrix` once for each
    of a Jacobian's rows.
    """

    @staticmethod
    def forward(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return _multiply(rows, matrix, bias).detach()  # it may be a view, which autograd would let no one write to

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
        product = multiply(rows.movedim(axes[0], -3).flatten(-3, -2), matrix, bias)
        return product.unflatten(-2, (info.batch_size, -1)), product.dim() - 2


class _Pool(torch.autograd.Function):
    """A matrix as it is. Autograd comes here after all its uses, whose gradients one product then sums."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, uses: Uses) -> Tensor:
        ctx.uses, ctx.is_transposed = uses, not matrix.is_contiguous()
        ctx.set_materialize_grads(False)
        return matrix.view_as(matrix)

    @staticmethod
    def backward(ctx: Any, direct: Tensor | None) -> tuple[Tensor | None, None]:
        if not (uses := ctx.uses.pop(torch._C._current_graph_task_id(), None)):
            return direct, None
        rows, gradients = (torch.cat([part.flatten(0, -2) for part in parts]) for parts in zip(*uses, strict=True))
        total = multiply(gradients.T, rows).T if ctx.is_transposed else multiply(rows.T, gradients)
        return total if direct is None else total + direct, None


class _ByPooled(torch.autograd.Function):
    """`rows @ matrix + bias`, which leaves the matrix's gradient to its `_Pool`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, bias: Tensor | None, uses: Uses) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        ctx.uses = uses
        return _multiply(rows, matrix, bias).detach()  # as in `_ByConstant`

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        rows, matrix = ctx.saved_tensors
        ctx.uses[torch._C._current_graph_task_id()].append((rows, gradient))
        of_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return multiply(gradient, matrix.T), None, of_bias, None


@contextmanager
def pooled_gradients() -> Iterator[None]:
    """For one forward pass of a loop. Otherwise each use of a weight, however few its rows, writes a whole gradient."""
    token = _pools.set({})
    try:
        yield
    finally:
        _pools.reset(token)


def _multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if matrix.dim() != 2:
        return _plain(rows, matrix, bias)
    if USE_ONEDNN and matrix.is_cpu and matrix.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(rows, matrix.T, bias, "none", [], "")
    return F.linear(rows, matrix.T, bias)


def _plain(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return rows @ matrix if bias is None else rows @ matrix + bias


def multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ matrix + bias`."""
    if torch._C._are_functorch_transforms_active():  # under `torch.func`, a tensor hides whether it needs a gradient
        return _plain(rows, matrix, bias)
    if not torch.is_grad_enabled():
        return _multiply(rows, matrix, bias)
    if (pools := _pools.get()) is not None and matrix.requires_grad and _suits_onednn(rows, matrix.mT, bias):
        if matrix not in pools:
            uses: Uses = defaultdict(list)
            pools[matrix] = _Pool.apply(matrix, uses), uses
        pooled, uses = pools[matrix]
        return _ByPooled.apply(rows, pooled, bias, uses)
    is_small = matrix.dim() == 2 and matrix.numel() < SMALL_MATRIX
    if is_small or matrix.requires_grad or (bias is not None and bias.requires_grad):
        return rows @ matrix if bias is None else F.linear(rows, matrix.T, bias)
    return _ByConstant.apply(rows, matrix, bias)


def is_large(matrix: Tensor) -> bool:
    return matrix.dim() == 2 and matrix.numel() >= LARGE_MATRIX


class FastProducts(backend.FastMode):
    """Takes over `linear`, and `addmm` as GPT-2 calls it. Modules, with their hooks and adapters, run as ever."""

    @staticmethod
    def where_sure() -> AbstractContextManager:
        modes = torch.overrides._get_current_function_mode_stack()
        if backend.is_plain() or any(isinstance(mode, FastProducts) for mode in modes):
            return nullcontext()
        try:
            backend.require_ordinary_torch()
        except backend.Unsure:
            return nullcontext()
        return FastProducts()

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is F.linear and not kwargs:
            rows, weight = args[:2]
            bias = args[2] if len(args) == 3 else None
            if _suits_onednn(rows, weight, bias):
                return multiply(rows, weight.T, bias)
        elif function is torch.addmm and not kwargs and len(args) == 3:
            bias, rows, matrix = args
            if _suits_onednn(rows, matrix.t(), bias) and rows.dim() == 2:
                return multiply(rows, matrix, bias)
        return function(*args, **(kwargs or {}))


def _suits_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Anything unusual, and any mistake, is left to torch."""
    for tensor in (rows, weight) if bias is None else (rows, weight, bias):
        is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if not (is_ordinary and tensor.is_cpu and tensor.dtype == torch.float32):
            return False
    if not is_large(weight) or rows.dim() < 2 or rows.shape[-1] != weight.shape[1] or not rows.numel():
        return False
    has_plain_bias = bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous())
    return has_plain_bias and not torch.is_autocast_enabled("cpu") and not backend.in_forward_mode()
