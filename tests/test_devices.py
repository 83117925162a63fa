"""Each training step and the engine's arms, on a device that is not the CPU, so that no GPU is needed.

A fake tensor refuses to meet one from another device, and it has no value for Python to wait for.
"""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

import coconut_eval
import huginn_eval
import rlt
from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.settings import TrainSettings as HuginnSettings
from huginn_eval.training.learner import DepthLearner, Registers
from rlt.cli import compose
from rlt.engine.tails import Tail, Tails
from rlt.options import TrainSettings
from rlt.tasks import Register
from rlt.training.curriculum import CurriculumData
from rlt.training.learner import TaskLearner


def task_learner(model):
    settings = compose("train", TrainSettings, f"model={model}", "curriculum=direct")
    data = CurriculumData(Register(), settings.curriculum, settings.training, 0)
    return TaskLearner(settings), data.batch(0)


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


def test_so_does_a_step_of_coconut():
    learner, data = coconut_eval.lightning("stage_steps=[0,4,4]", "batch_size=4", "model.width=16")
    batch = data.transfer_batch_to_device(data.batch(0), torch.device("meta"), 0)
    gradients = torch.autograd.grad(learner.to("meta").loss(batch), list(learner.parameters()))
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


@pytest.mark.parametrize("name", ["register", "register_gru", "small", "ouro_small"])
def test_every_kind_of_write_stays_on_the_device(name):
    model = rlt.load(name).looped() if name.startswith("register") else LoopedDepth(huginn_eval.load(name), 3)
    model.module.to("meta")
    run = rlt.Rollout(model, torch.zeros(2, 4, dtype=torch.long, device="meta"))
    site, basis = rlt.Site(model.output, 2), torch.empty(run.output(2).shape[-1], 2, device="meta")
    writes = [rlt.Write(site, source) for source in ("donor", "mean", "zero", rlt.Noise())]
    writes.append(rlt.Write(site, operation="subspace", basis=basis))
    for one in run.sites():
        layout = model.channels.get(one.name) or model.activations[one.name]
        writes += [rlt.Write(replace(one, heads=[1]))] * (one.step == 2 and layout.has("heads"))
    assert rlt.run_arm(run, writes, donor=run, calibration=run).logits().is_meta


@pytest.mark.parametrize("name", ["small", "ouro_small"])
@torch.no_grad()
def test_a_packed_batch_stays_on_the_device_and_never_waits(name, monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # it knows no meta device
    run = rlt.Rollout(LoopedDepth(huginn_eval.load(name).to("meta"), 3), torch.zeros(2, 4).long().to("meta"))
    donor = rlt.Rollout(run.model, run.inputs)
    sites = [rlt.Site("state", 1, positions=[2]), replace(run.sites(["attention"])[-1], heads=[1])]
    tails = [Tail(rlt.run_arm(run, [rlt.Write(site)], donor=donor), site.step, [1, 2]) for site in sites]
    logits = Tails(run)._logits(tails)
    assert logits.is_meta and len(logits) == 4
