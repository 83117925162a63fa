"""A recorded scan as one node of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlt import backend
from rlt.models.fused.evidence import Evidence
from rlt.models.fused.launch import Launch
from rlt.models.fused.recordings import tape_for
from rlt.models.fused.tape import require_fusable
from rlt.models.primitives import Cell, unroll


def scan(
    cell: Cell, evidence: Evidence, inputs: Tensor, histories: Sequence[Tensor], position: int, chunk: int
) -> tuple[Tensor, list[Tensor]]:
    """What `unroll` gives for a pure cell. Raises `Unsure` where the kernels do not take it or these tensors."""
    if torch._C._are_functorch_transforms_active():
        raise backend.Unsure("torch.func is transforming the model")
    for one in (inputs, *histories):
        require_fusable(one)
        if one.ndim != 3 or one.shape[0] != inputs.shape[0] or not inputs.numel():
            raise backend.Unsure("the state and the inputs are not one batch of sequences")
    if type(position) is not int or type(chunk) is not int or position < 0 or not 0 < chunk < 2**63:
        raise backend.Unsure("the position or the chunk is not a count")
    tape = tape_for(cell, evidence, inputs, histories, position)
    tensors = (inputs, *histories, *tape.weights)
    training = torch.is_grad_enabled() and any(one.requires_grad for one in tensors)
    launch = Launch(tape, inputs, histories, position, chunk, training)
    *buffers, outputs = _Scan.apply(launch, *tensors) if training else launch.forward(inputs, histories)[0]
    backend.ran_fast()
    kept = [
        buffer if past.kept is None else buffer[:, max(0, buffer.shape[1] - past.kept) :]
        for past, buffer in zip(tape.carried, buffers, strict=True)
    ]
    return outputs[..., : tape.output.used] if tape.output.is_padded else outputs, kept


class _Scan(torch.autograd.Function):
    """From the inputs, histories and weights, to each whole history and then the outputs."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, *tensors: Tensor) -> Any:
        inputs, *pasts = tensors[: 1 + len(launch.tape.pasts)]
        (*histories, outputs), frames = launch.forward(inputs, pasts)
        # The caller may write to the state. That is no error, so the histories are saved without torch's check.
        ctx.save_for_backward(*tensors, frames, *(history.data for history in histories))
        ctx.launch, ctx.watched = launch, [(_watch(history), history._version) for history in histories]
        ctx.set_materialize_grads(False)
        return *histories, outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        launch, saved = ctx.launch, ctx.saved_tensors
        tensors, (frames, *histories) = saved[: -len(upstream)], saved[-len(upstream) :]
        given = {index: gradient for index, gradient in enumerate(upstream, 1) if gradient is not None}
        try:
            _require_ordinary_backward([frames, *histories, *given.values()])
            if any(watch._version != version for watch, version in ctx.watched):
                raise backend.Unsure("a state was changed in place")
            if launch.tape.has_lost_memory():
                raise backend.Unsure("the weights moved between the forward and the backward pass")
        except backend.Unsure as doubt:
            backend.ran_plain(str(doubt))
            return None, *_plain_gradients(launch, tensors, given)
        gradients = launch.backward(histories, frames, upstream, ctx.needs_input_grad[1 + len(upstream) :])
        # What the loss does not depend on gets no gradient, which to an optimizer is not the same as zeros.
        reached = launch.tape.reached_from(list(given))
        del reached[len(upstream)]  # the outputs' history is no argument
        return None, *(one if used else None for one, used in zip(gradients, reached, strict=True))


def _watch(tensor: Tensor) -> Tensor:
    """A tensor that counts the writes to this one, and does not keep its memory alive."""
    watch = tensor.detach()
    watch.data = tensor.new_empty(0)
    return watch


def _require_ordinary_backward(tensors: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled():
        raise backend.Unsure("a second derivative may be taken")
    backend.require_ordinary_torch()
    if not all(type(one) is Tensor and torch._C._has_storage(one) and one.dtype == torch.float32 for one in tensors):
        raise backend.Unsure("the backward pass is batched or transformed")


def _plain_gradients(launch: Launch, tensors: Sequence[Tensor], given: dict[int, Tensor]) -> list[Tensor | None]:
    """The same gradients, from the recording run again in plain torch."""
    tape, differentiable = launch.tape, torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Through a view of its own, each use of a tensor gets its own gradient, and none by way of another.
        views = [one.view_as(one) for one in tensors]
        inputs, *pasts = views[: 1 + len(tape.pasts)]
        cell = tape.as_cell(views[1 + len(pasts) :])
        outputs, histories = unroll(cell, inputs, pasts, launch.position, launch.chunk)
        outputs = torch.nn.functional.pad(outputs, (0, tape.output.width - tape.output.used))
    results = [inputs, *histories, outputs]
    moving = [index for index in given if results[index].requires_grad]
    found = iter(
        torch.autograd.grad(
            [results[index] for index in moving],
            [view for view in views if view.requires_grad],
            [given[index] for index in moving],
            create_graph=differentiable,
            allow_unused=True,
        )
    )
    return [next(found) if view.requires_grad else None for view in views]
