"""What a command adds to Lightning's Trainer, where the stock part would not keep a promise of ours."""

import io
import os
import pickle
import signal
import sys
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.plugins.io import TorchCheckpointIO
from tqdm import tqdm

from rlt import backend
from rlt.runs import live
from rlt.runs.files import Row, write_atomically
from rlt.runs.folders import kept_folder
from rlt.runs.run import Run
from rlt.runs.source import source_hash
from rlt.training.module import Learner

ON_THE_BAR = 4  # of a validation's numbers, which is what a terminal has room for


class AtomicFiles(TorchCheckpointIO):
    """Lightning's own saving is not atomic across disks, and its loading may run what a pickle names."""

    def save_checkpoint(self, checkpoint: Row, path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(Path(path), buffer.getvalue())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> Row:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise ValueError(f"{path} is damaged or is not our checkpoint; remove it to train afresh") from error


class ResumePoint(ModelCheckpoint):
    """One file, written after each validation, and so never in the middle of a step."""

    FILE_EXTENSION = ".pt"

    def __init__(self, path: Path) -> None:
        super().__init__(path.parent, path.stem, save_on_train_epoch_end=True, enable_version_counter=False)

    def on_save_checkpoint(self, trainer: Any, learner: Any, checkpoint: Row) -> None:
        checkpoint["backend"] = backend.so_far()  # for the run's provenance, which a resume or workers would lose

    def on_load_checkpoint(self, trainer: Any, learner: Any, checkpoint: Row) -> None:
        backend.ran_as(checkpoint["backend"])


class KeptModels(L.Callback):
    """Saves the model before the first step, and then every so many steps, as folders that the experiments take."""

    def __init__(self, run: Run, every: int) -> None:
        self.folder, self.command, self.every = run.folder, run.command, every

    def on_train_start(self, trainer: Any, learner: Any) -> None:
        if learner.steps_done == 0:
            self.on_train_batch_end(trainer, learner)

    def on_train_batch_end(self, trainer: Any, learner: Any, *_: Any) -> None:
        if trainer.is_global_zero and not learner.passes and learner.steps_done % self.every == 0:
            learner.write(kept_folder(self.folder, learner.steps_done), self.command)


class Curves(L.Callback):
    """Sends the history to W&B's own process, where a failure cannot reach the training, as a `WandbLogger`'s would."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def on_train_start(self, trainer: Any, learner: Any) -> None:
        for row in learner.history:
            self.run.log(row)

    def on_validation_end(self, trainer: Any, learner: Any) -> None:
        for row in learner.history[-1:]:
            self.run.log(row)


class StepBar(ProgressBar):
    """One bar for the whole training, on standard error. Lightning's would start anew after every validation."""

    def __init__(self) -> None:
        super().__init__()
        self.bar: Any = None
        self.is_shown = True

    def disable(self) -> None:
        self.is_shown = False

    def enable(self) -> None:
        self.is_shown = True

    def on_train_start(self, trainer: Any, learner: Any) -> None:
        self.bar = tqdm(
            desc="resumed" if learner.steps_done else "training",
            initial=learner.steps_done,
            total=learner.max_steps,
            unit="step",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not self.is_shown,
        )

    def on_train_batch_end(self, trainer: Any, learner: Any, *_: Any) -> None:
        self.bar.update(learner.steps_done - self.bar.n)

    def on_validation_end(self, trainer: Any, learner: Any) -> None:
        if not trainer.sanity_checking:
            numbers = [item for item in learner.history[-1].items() if item[0] not in ("kind", "step")]
            self.bar.set_postfix(dict(numbers[:ON_THE_BAR]), refresh=False)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()


class Surroundings(L.Callback):
    """Gives each process of a fit the backend, code, quiet and signals that the run itself has."""

    def __init__(self, learner: Learner, spawns: bool) -> None:
        self.plain, self.pid = backend.is_plain(), os.getpid()
        self.code = live.describe(type(learner.model)) if spawns else None
        self.sigterm_is_taken = signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, None)
        self.on_sigterm: Any = signal.SIG_IGN
        self.in_a_worker = ExitStack()

    def setup(self, trainer: Any, learner: Any, stage: str) -> None:
        if os.getpid() == self.pid:
            self.on_sigterm = signal.getsignal(signal.SIGTERM)
            return
        if live.describe(type(learner.model)) != self.code:
            raise ValueError("the model's code was changed in memory, which new processes do not see; use one process")
        warnings.filterwarnings("ignore", module="lightning")
        self.in_a_worker.enter_context(backend.plain(self.plain))
        self.in_a_worker.enter_context(backend.recording(backend.Usage(announced=True)))  # the run will say it

    def on_train_start(self, trainer: Any, learner: Any) -> None:
        """Lightning exits on SIGTERM. A launcher that handles it, as submitit does, waits for a signal to requeue."""
        if self.sigterm_is_taken and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.on_sigterm)


class SameRun(L.Callback):
    """Processes that a launcher started have each read their own options, files and checkpoint. These must agree."""

    def __init__(self, run: Run) -> None:
        self.ours = {"options": run.command, "data or base model": dict(run.hashes), "code": source_hash()}

    def on_train_start(self, trainer: Any, learner: Any) -> None:
        ours = self.ours | {"step to resume from": learner.steps_done}
        everyone: list[Any] = [None] * trainer.world_size
        torch.distributed.all_gather_object(everyone, ours)
        for what in ours:
            if any(theirs[what] != ours[what] for theirs in everyone):
                raise ValueError(
                    f"the processes of this training differ in their {what}; every node needs the same command, "
                    "code and files, and a run folder that they all see"
                )
