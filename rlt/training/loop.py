"""A command's Trainer: it resumes bit for bit from the run's folder, in one process, several, or on several nodes."""

import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from rlt import backend
from rlt.runs import launchers
from rlt.runs.files import Row
from rlt.runs.run import Run
from rlt.seeding import repeatable_sums
from rlt.settings import TrainerSettings
from rlt.training.callbacks import AtomicFiles, Curves, KeptModels, ResumePoint, SameRun, StepBar, Surroundings
from rlt.training.module import Learner
from rlt.training.steps import StepData

CHECKPOINT = "checkpoint.pt"  # in the run's `work`
CSV_EVERY = 50  # steps, as is Lightning's default


def fit(learner: Learner, data: StepData, run: Run, settings: TrainerSettings) -> list[Row]:
    """Train, or resume from the run's checkpoint. Gives the history, and leaves the learner on the CPU.

    Under a launcher, every process but the first ends here.
    """
    path, launch = run.work / CHECKPOINT, launchers.find(settings)
    spawns = launch is None and settings.recipe.processes > 1
    devices = _devices(settings)
    seeded_gpus = devices if isinstance(devices, list) and not spawns else []
    with _contained(is_quiet=not settings.trainer.keys() & {"profiler", "enable_model_summary"}):
        options = _processes(settings, launch, spawns) | _outputs(learner, run, settings, launch, spawns)
        with torch.random.fork_rng(devices=seeded_gpus), repeatable_sums(settings.device):
            trainer = L.Trainer(**options | settings.trainer, devices=devices, max_epochs=-1, num_sanity_val_steps=0)
            trainer.fit(learner, datamodule=data, ckpt_path=path if path.exists() else None)
    if launch and launch.rank > 0:
        sys.exit(0)
    if spawns:
        backend.ran_as(AtomicFiles().load_checkpoint(path)["backend"])
    assert learner.finished
    return learner.history


def _devices(settings: TrainerSettings) -> int | list[int]:
    """On each node, as Lightning takes them: a count of processes on the CPU, or a list of GPUs."""
    device, processes = torch.device(settings.device), settings.recipe.processes
    if device.type == "cpu":
        return processes
    first = device.index or 0
    if first + processes > torch.cuda.device_count():
        raise ValueError(f"{processes} processes need a GPU each; there are {torch.cuda.device_count()}")
    return list(range(first, first + processes))


def _processes(settings: TrainerSettings, launch: launchers.Launch | None, spawns: bool) -> dict[str, Any]:
    environment: Any = LightningEnvironment()  # one job, even under SLURM
    strategy = "auto"
    if launch:
        environment = SLURMEnvironment(auto_requeue=False) if launch.name == "srun" else TorchElasticEnvironment()
        strategy = "ddp_find_unused_parameters_true"
    elif spawns:  # such workers leave the folder's lock and W&B to this process, and never rerun sys.argv
        strategy = "ddp_spawn_find_unused_parameters_true"
    accelerator = torch.device(settings.device).type
    return {"accelerator": accelerator, "strategy": strategy, "plugins": [environment, AtomicFiles()]}


def _outputs(
    learner: Learner, run: Run, settings: TrainerSettings, launch: launchers.Launch | None, spawns: bool
) -> dict[str, Any]:
    callbacks: list[L.Callback] = [SameRun(run)] if launch else []
    callbacks += [Surroundings(learner, spawns), ResumePoint(run.work / CHECKPOINT)]
    if not spawns:
        callbacks.append(Curves(run))
    if settings.trainer.get("enable_progress_bar", True):
        callbacks.append(StepBar())
    if settings.recipe.keep_every:
        callbacks.append(KeptModels(run, settings.recipe.keep_every))
    to_csv = settings.logger == "csv"
    return {
        "callbacks": callbacks,
        "logger": CSVLogger(run.folder, "logs") if to_csv else False,
        "log_every_n_steps": CSV_EVERY if to_csv else 0,
        "enable_model_summary": False,
        "default_root_dir": run.work,
    }


@contextmanager
def _contained(is_quiet: bool) -> Iterator[None]:
    """Hide Lightning's banners, and undo what it does to torch's settings and to signals: SIGTERM exits with 0."""
    logger = logging.getLogger("lightning.pytorch")
    level, on_interrupt = logger.level, signal.getsignal(signal.SIGINT)
    deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    logger.setLevel(logging.ERROR if is_quiet else level)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    except SIGTERMException:
        print("Terminated. Run the same command again to resume.", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)
        raise KeyboardInterrupt from None
    finally:
        logger.setLevel(level)
        torch.use_deterministic_algorithms(deterministic, warn_only=only_warns)
