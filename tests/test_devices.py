"""Each training step, on a device that is not the CPU and whose tensors are fake, so that no GPU is needed.

A fake tensor refuses to meet one from another device, and it has no value for Python to wait for.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from huginn_eval.settings import TrainSettings as HuginnSettings
from huginn_eval.training.learner import DepthLearner, Registers
from rlt import checkpoint
from rlt.cli import compose
from rlt.options import TrainSettings
from rlt.tasks import Register
from rlt.training.curriculum import CurriculumData
from rlt.training.learner import TaskLearner


def task_learner(model):
    settings = compose("train", TrainSettings, f"model={model}", "curriculum=direct")
    data = CurriculumData(Register(), settings.curriculum, settings.training, 0)
    return TaskLearner(checkpoint.build(settings.model, Register()), data), data.batch(0)


def huginn_learner():
    return DepthLearner(HuginnSettings()), Registers(HuginnSettings()).batch(0)


def step_elsewhere(learner, batch):
    learner, batch = learner.to("meta"), [part.to("meta") for part in batch]
    with FakeTensorMode(allow_non_fake_inputs=True):
        return torch.autograd.grad(learner.loss(batch), list(learner.parameters()))


@pytest.mark.parametrize("model", ["rlt", "rlt2", "rlt0", "gru", "transformer", "huginn"])
def test_a_step_stays_on_its_device_and_never_waits(model):
    gradients = step_elsewhere(*(huginn_learner() if model == "huginn" else task_learner(model)))
    assert {gradient.device.type for gradient in gradients} == {"meta"}


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x + torch.ones(x.shape[-1]), RuntimeError, "device"),
        (lambda x: x / x.max().item(), (DataDependentOutputException, RuntimeError), "scalar|item"),
    ],
)
def test_a_stray_tensor_or_a_wait_would_be_seen(mistake, error, message):
    learner, batch = task_learner("rlt")
    learner.model.merge.register_forward_hook(lambda _, __, output: mistake(output))
    with pytest.raises(error, match=message):
        step_elsewhere(learner, batch)
