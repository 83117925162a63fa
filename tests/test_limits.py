"""What cannot fit is refused before the work, in one message."""

from collections import namedtuple

import pytest
import torch

import huginn_eval
import rlt
from coconut_eval import settings as coconut
from coconut_eval.training.run import train as train_coconut
from huginn_eval import settings as huginn
from huginn_eval.training.run import train as train_huginn
from rlt import checkpoint
from rlt.mechanism.programs.subject import require_room_to_run
from rlt.models.footprint import layer_parameters
from rlt.models.recurrent import Recurrent
from rlt.runs import memory
from rlt.tasks import Register

DEEP = ("model.width=4096", "model.encoder_depth=64", "model.decoder_depth=64")
LONG = ("curriculum.longest=16384", "lengths=[4]")


@pytest.fixture
def small_machine(tmp_path, monkeypatch):
    """One with 8 GB free, in whose folder nothing may be written."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 8e9)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", *DEEP), "cannot fit.*a smaller model"),
        (("train", *DEEP, "model=gru"), "cannot fit.*a smaller model"),
        (("train", *LONG), "cannot fit.*batch_size"),
        (("train", "curriculum.longest=512", "backend=plain"), "cannot fit.*batch_size"),
        (("train", "model.width=1024", "lengths=[16384]", "programs=16"), "16 programs of length 16,384.*cannot fit"),
        (("train", f"model.window={10**19}"), "less than or equal to"),
        (("train", f"model.feedback_interval={10**19}"), "less than or equal to"),
        (("intervene", "lengths=[16384]", "pairs=1", "sweep_pairs=10000"), "too many"),
        (("intervene", "lengths=[4096]", "pairs=1", "sweep_pairs=10000"), "trials cannot fit"),
        (("evaluate", "programs=1000000", f"lengths={list(range(1, 20))}"), "trials cannot fit"),
    ],
)
def test_rlt(arguments, message, small_machine):
    with pytest.raises(ValueError, match=message):
        rlt.run(*arguments)


@pytest.mark.parametrize(
    "run",
    [
        lambda: train_coconut(coconut.TrainSettings(model={"width": 2048, "layers": 48})),
        lambda: train_coconut(coconut.TrainSettings(batch_size=65_536)),
        lambda: train_huginn(huginn.TrainSettings(width=2048, mlp_width=8192, core=16)),
        lambda: train_huginn(huginn.TrainSettings(batch_size=65_536, length=256)),
    ],
)
def test_the_other_trainings(run, small_machine):
    with pytest.raises(ValueError, match="cannot fit"):
        run()


def test_a_large_state_that_does_not_grow_is_let_through(small_machine):
    class FastWeights(Recurrent):
        def initial_state(self, batch):
            return namedtuple("State", "matrix")(torch.zeros(batch, 4, 256, 256))

        def step(self, state, tokens):
            return None, state

    subject = rlt.Checkpoint(FastWeights(), Register()).looped()
    require_room_to_run(subject, 512, 128)
    with pytest.raises(ValueError, match="cannot fit"):
        require_room_to_run(subject, 10_000, 128)


def test_a_batch_of_huginn_runs(small_machine, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 5e7)
    with pytest.raises(ValueError, match=r"cannot fit.*lower batch_size"):
        huginn_eval.evaluate(recurrences=256)


@pytest.mark.parametrize("options", [{}, {"tied": False, "decoder_depth": 3}, {"kind": "gru"}, {"kind": "transformer"}])
def test_the_count_of_parameters_is_close(options):
    config = rlt.Architecture(width=128, **options)
    counted = sum(one.numel() for one in checkpoint.build(config, Register()).parameters())
    assert 0.98 * counted < layer_parameters(config) <= counted


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    if not memory.Path("/proc/self/cgroup").exists():
        pytest.skip("cgroups are Linux's")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.available_bytes("cpu") > 12345
    (tmp_path / "memory.max").write_text("12345\n")
    assert memory.available_bytes("cpu") == 12345
