"""On a GPU: the training step, a whole training, and patching. It runs only by name, as `python -m benchmarks gpu`."""

import sys
from collections.abc import Callable

import torch

import rlt
from benchmarks import patching
from benchmarks.commands import beside
from benchmarks.peer import NAME, Peer
from benchmarks.timing import command, compare
from benchmarks.training import SHAPES, stepper
from rlt import backend
from rlt.seeding import repeatable_sums
from rlt.training.graphs import Graphed


def waited_for(step: Callable[[], None]) -> Callable[[], None]:
    def whole_step() -> None:
        step()
        torch.cuda.synchronize()

    return whole_step


def training_steps() -> list[dict]:
    rows = []
    for case, batch, length, width, vocabulary, classes in SHAPES:
        data = torch.randint(vocabulary, (batch, length)).cuda(), torch.randint(classes, (batch,)).cuda()
        ours = rlt.RLT(rlt.Architecture(width=width), vocabulary, classes).cuda()
        theirs = Peer(width, vocabulary, classes).cuda()
        size = f"{batch} x {length}"
        graphed = repeatable_sums("cuda")(waited_for(stepper(ours, *data, Graphed(ours))))  # as `rlt.train` runs it
        with backend.recording(usage := backend.Usage()):
            rows.append(compare(f"GPU {case}", size, graphed, NAME, waited_for(stepper(theirs, *data))))
        assert usage.in_words() == "graphed", usage.in_words()
        if (batch, length, width) == (128, 17, 64):
            plain = waited_for(stepper(ours, *data))
            rows.append(compare("GPU training step, graphs alone", size, graphed, "our plain torch", plain))
    return rows


def whole_trainings() -> list[dict]:
    ours = command("rlt.train", "`device=cuda`", "device=cuda")
    return [
        beside(ours, f"the same, with {NAME}", command("benchmarks.peer", "", "device=cuda")),
        beside(ours, "the same, with `backend=plain`", command("rlt.train", "", "device=cuda", "backend=plain")),
    ]


def measure() -> list[dict]:
    if not torch.cuda.is_available():
        sys.exit("error: the group gpu needs a CUDA device, and torch finds none")
    assert torch.get_float32_matmul_precision() == "highest", "TF32 must be off"
    print(f"On an {torch.cuda.get_device_name()}, with torch {torch.__version__}.", file=sys.stderr)
    return [*training_steps(), *whole_trainings(), *patching.measure("cuda")]
