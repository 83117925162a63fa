"""A model's forward and backward pass on a GPU, recorded as CUDA graphs for each batch shape and then replayed.

A small recurrent model launches thousands of tiny kernels in a step, and Python takes far longer to launch them
than the GPU takes to run them. A graph launches the same kernels without Python, so its results are those of plain
torch, bit for bit. That needs code which does the same at every call, and `purity` is the judge of that.
"""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlt import backend
from rlt.backend import Unsure
from rlt.models import tables
from rlt.models.fused.definitions import require_shipped_primitives
from rlt.models.fused.purity import require_repeatable

MOST_POSITIONS = 4096  # summed over the recorded shapes; the driver keeps some hundred kernel launches for each
MEMORY_SHARE = 0.5  # of the GPU's free memory. Graphs never lend theirs, and validation needs some too.


class Graphed:
    """Calls `model(tokens)` for a training step: through graphs where that is sure, and otherwise as it is."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.recorder: _Recorder | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        if tokens.is_cuda and torch.is_grad_enabled() and not backend.is_plain():
            try:
                return self._replay(tokens)
            except Unsure as doubt:
                backend.ran_plain(str(doubt))
        return self.model(tokens)

    def release(self) -> None:
        """Give the graphs' memory back."""
        self.recorder = None

    def _replay(self, tokens: Tensor) -> Tensor:
        _require_ordinary_step()
        if self.recorder is None or not self.recorder.is_current():
            self.release()
            self.recorder = _Recorder(self.model, tokens.device)
        with torch.cuda.device(tokens.device):
            logits = _Replay.apply(self.recorder, self.recorder.recording(tokens), tokens, *self.recorder.weights)
        backend.ran_fast("graphed")
        return logits


@dataclass(frozen=True)
class _Recording:
    """The two passes at one shape, and the tensors that they read and write."""

    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    tokens: Tensor
    logits: Tensor
    logit_gradients: Tensor
    gradients: Sequence[Tensor | None]  # none for a weight that the logits do not depend on


class _Recorder:
    """The recordings of a model as it now stands. They share their memory, so each replay overwrites the last."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.evidence = model, require_repeatable(model)
        if any(tensor.device != device for tensor in self.evidence.tensors):
            raise Unsure("the model reads a tensor that is not on the GPU")
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.names, self.weights = list(trained), list(trained.values())
        self.gradients = [torch.empty_like(weight) for weight in self.weights]
        self.circumstances = self._circumstances()
        self.recordings: dict[tuple, _Recording] = {}
        self.tables: dict[Any, Any] = {}  # the graphs read these by address
        self.refusal: str | None = None
        self.latest: object = None  # stands for the forward pass whose activations are in memory
        gc.collect()  # a graph that is collected during a recording would spoil it
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.reserve = (1 - MEMORY_SHARE) * torch.cuda.mem_get_info(device)[0]

    def is_current(self) -> bool:
        return self.evidence.still_holds() and self.circumstances == self._circumstances()

    def _circumstances(self) -> list[Any]:
        """What a recording fixes, beside the code."""
        tensors = [(one.data_ptr(), one.dtype, one.shape, one.requires_grad) for one in self.evidence.tensors]
        return [tensors, torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()]

    def recording(self, tokens: Tensor) -> _Recording:
        if self.refusal:
            raise Unsure(self.refusal)
        key = tokens.shape, tokens.dtype
        if key not in self.recordings:
            if sum(shape[-1] for shape, _ in (key, *self.recordings)) > MOST_POSITIONS:
                raise Unsure("the batches have too many lengths to record a CUDA graph for each")
            try:
                self._rehearse(tokens)
                self.recordings[key] = self._record(tokens.clone())
                if torch.cuda.mem_get_info()[0] < self.reserve:
                    raise Unsure("CUDA graphs would hold too much of the GPU's memory")
            except (Unsure, RuntimeError) as error:  # no harm is done, and plain torch shows any real mistake
                self.recordings.clear()
                self.refusal = _reason(error)
                raise Unsure(self.refusal) from None
        return self.recordings[key]

    def _forward(self, tokens: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, from stand-ins for the weights: autograd ties a weight itself to the stream that last used it."""
        stand_ins = [weight.detach().requires_grad_() for weight in self.weights]
        with tables.keeping(self.tables), torch.autograd.graph.disable_saved_tensors_hooks("saved tensors have a hook"):
            logits = torch.func.functional_call(self.model, dict(zip(self.names, stand_ins, strict=True)), tokens)
        return logits, stand_ins

    def _rehearse(self, tokens: Tensor) -> None:
        """Run both passes once, to build the tables and to fail early: torch recovers badly from a failed recording."""
        others = [tensor for tensor in self.evidence.tensors if tensor.requires_grad]
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream), _never_waiting():
                logits, stand_ins = self._forward(tokens)
                found = torch.autograd.grad(logits, stand_ins + others, torch.ones_like(logits), allow_unused=True)
        finally:
            self.stream.synchronize()
        if any(gradient is not None for gradient in found[len(stand_ins) :]):
            raise Unsure("the model reads a weight by another way than as its parameter")

    def _record(self, tokens: Tensor) -> _Recording:
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(forward, self.pool, self.stream):
            logits, stand_ins = self._forward(tokens)
        logit_gradients = torch.empty_like(logits)
        with torch.cuda.graph(backward, self.pool, self.stream):
            found = torch.autograd.grad(logits, stand_ins, logit_gradients, allow_unused=True)
            gradients = [
                one if one is None else kept.copy_(one) for kept, one in zip(self.gradients, found, strict=True)
            ]
        return _Recording(forward, backward, tokens, logits.detach(), logit_gradients, gradients)


class _Replay(torch.autograd.Function):
    """A recording as one node of autograd, so that the loss, the clipping and the optimizer stay in plain torch."""

    @staticmethod
    def forward(ctx: Any, recorder: _Recorder, recording: _Recording, tokens: Tensor, *weights: Tensor) -> Tensor:
        ctx.recorder, ctx.recording = recorder, recording
        ctx.save_for_backward(tokens, *weights)
        ctx.mark = recorder.latest = object()
        recording.tokens.copy_(tokens)
        recording.forward.replay()
        return recording.logits.clone()

    @staticmethod
    def backward(ctx: Any, logit_gradients: Tensor) -> Any:
        recorder, recording, (tokens, *weights) = ctx.recorder, ctx.recording, ctx.saved_tensors
        if torch.is_grad_enabled():
            backend.ran_plain("a second derivative may be taken")
            logits = recorder.model(tokens)
            found = torch.autograd.grad(logits, weights, logit_gradients, create_graph=True, allow_unused=True)
            return None, None, None, *found
        if recorder.latest is not ctx.mark:
            recording.tokens.copy_(tokens)
            recording.forward.replay()
        recorder.latest = None  # the backward pass reuses the activations' memory
        recording.logit_gradients.copy_(logit_gradients)
        recording.backward.replay()
        return None, None, None, *(one if one is None else one.clone() for one in recording.gradients)


def _require_ordinary_step() -> None:
    backend.require_ordinary_torch("cuda")
    require_shipped_primitives()
    if torch._C._are_functorch_transforms_active():
        raise Unsure("torch.func is transforming the model")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise Unsure("several processes train together")


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Make it an error to wait for the GPU, as code must that branches on a tensor."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _reason(error: Exception) -> str:
    if isinstance(error, Unsure):
        return str(error)
    return f"a CUDA graph cannot record the model ({str(error).splitlines()[0].partition('. ')[0]})"
