"""A Lightning fit that resumes bit for bit, in one process or under DDP.

Three rules make it exact. A batch, a learning rate and any dropout are functions of the step. The checkpoint is
written only after a validation, so never in the middle of a step. An interruption saves nothing.
"""

import copy
import io
import logging
import math
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from tqdm import tqdm

from rlt import backend
from rlt.runs import live
from rlt.runs.files import Row, write_atomically
from rlt.runs.run import Diverged, Run
from rlt.seeding import derive
from rlt.settings import Recipe

Batch = tuple[Tensor, ...]

# Steps between two looks at the losses, since each look makes Python wait for a GPU. A validation looks too.
CHECK_EVERY = {"cpu": 1, "cuda": 32}


class StepData(L.LightningDataModule):
    """Batches addressed by step. Its `state_dict` is checkpointed, and must be plain data.

    The loaders yield only numbers, and a batch is made just before its step, so prefetching cannot make a
    curriculum lag behind the validation that drives it.
    """

    def batch(self, step: int) -> Batch:
        """The whole batch of a step, counted from 0. Under DDP, each process takes its share of the rows."""
        raise NotImplementedError

    def validation(self) -> Sequence[Any]:
        """The batches of the validation that is about to start. Every process sees them all."""
        raise NotImplementedError

    def train_dataloader(self) -> range:
        assert self.trainer
        learner: Any = self.trainer.lightning_module
        return range(learner.steps_done, learner.max_steps)

    def val_dataloader(self) -> "_Validation":
        return _Validation(self)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        assert self.trainer
        if not self.trainer.training:
            return batch
        return tuple(part[self.trainer.global_rank :: self.trainer.world_size] for part in self.batch(batch))


class _Validation:
    """Asks for its batches anew at each validation."""

    def __init__(self, data: StepData) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data.validation())


class Learner(L.LightningModule):
    """A model with AdamW and a history. A subclass gives `loss`, `validation_step` and `review`.

    What it must remember between steps goes in `history` or in a buffer; both are checkpointed.
    """

    def __init__(self, model: nn.Module, recipe: Recipe, max_steps: int) -> None:
        super().__init__()
        self.model, self.recipe, self.max_steps = model, recipe, max_steps
        self.steps_done = 0
        self.finished = False  # `review` may set it, to stop before `max_steps`
        self.history: list[Row] = []
        self.losses: list[float] = []
        self.unchecked: list[Tensor] = []  # the loss and then the gradient's norm, for each step since the last check

    def loss(self, batch: Batch) -> Tensor:
        """The mean over rows, so that DDP's mean over processes is the loss of the joined batch."""
        raise NotImplementedError

    def review(self) -> Row:
        """After a validation: its numbers, for the history. Also the place to advance a curriculum."""
        raise NotImplementedError

    def learning_rate(self, step: int) -> float:
        return self.recipe.learning_rate

    def restarts_optimizer(self, step: int) -> bool:
        return False

    def configure_optimizers(self) -> torch.optim.Optimizer:
        recipe = self.recipe
        return torch.optim.AdamW(
            self.parameters(),
            recipe.learning_rate,
            recipe.betas,
            weight_decay=recipe.weight_decay,
            fused=True,
        )

    def training_step(self, batch: Batch) -> Tensor:
        optimizer = self.trainer.optimizers[0]
        if self.restarts_optimizer(self.steps_done):
            optimizer.state.clear()
        optimizer.param_groups[0]["lr"] = self.learning_rate(self.steps_done)
        loss = self.loss(batch)
        self.steps_done += 1
        self.unchecked.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = optimizer.param_groups[0]["params"]
        self.unchecked.append(nn.utils.clip_grad_norm_(parameters, self.recipe.clip, foreach=True))
        if len(self.unchecked) == 2 * CHECK_EVERY[self.device.type]:
            self._check_steps()

    def on_validation_start(self) -> None:
        self._check_steps()

    def _check_steps(self) -> None:
        steps = torch.stack(self.unchecked).view(-1, 2).tolist() if self.unchecked else []
        self.unchecked = []
        for step, (loss, norm) in enumerate(steps, self.steps_done - len(steps) + 1):
            if not math.isfinite(loss + norm):
                raise Diverged(
                    f"the loss or its gradient became NaN or infinite at step {step}; "
                    f"try a learning rate below {self.recipe.learning_rate}"
                )
            self.losses.append(loss)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.steps_done == self.max_steps:
            self.trainer.should_stop = True  # which makes Lightning validate, on schedule or not

    def on_validation_epoch_end(self) -> None:
        loss = torch.tensor(self.losses, device=self.device).mean()
        point = {
            "kind": "history",
            "step": self.steps_done,
            "loss": float(self.trainer.strategy.reduce(loss)),
        }
        self.history.append(point | self.review())
        self.losses = []
        self.finished = self.trainer.should_stop = self.finished or self.steps_done == self.max_steps


def fit(learner: Learner, data: StepData, run: Run, device: str) -> list[Row]:
    """Train, or resume from the run's checkpoint. Gives the history, and leaves the learner on the CPU."""
    recipe, where, path = learner.recipe, torch.device(device), run.work / "checkpoint.pt"
    if recipe.batch_size % recipe.processes:
        raise ValueError(f"a batch of {recipe.batch_size} does not divide among {recipe.processes} processes")
    first = where.index or 0
    if where.type == "cuda" and first + recipe.processes > torch.cuda.device_count():
        raise ValueError(f"{recipe.processes} processes need a GPU each; there are {torch.cuda.device_count()}")
    optimizer = _restore(path, learner, data) if path.exists() else None
    if not learner.finished:
        alone = recipe.processes == 1
        for row in learner.history:
            run.log(row)
        with _quietly(), torch.random.fork_rng(devices=[first] if where.type == "cuda" and alone else []):
            L.Trainer(
                accelerator=where.type,
                devices=recipe.processes if where.type == "cpu" else [*range(first, first + recipe.processes)],
                # Spawned workers leave the folder's lock and W&B to this process, and never rerun sys.argv.
                strategy="auto" if alone else "ddp_spawn_find_unused_parameters_true",
                plugins=[LightningEnvironment()],  # one job, even under SLURM
                callbacks=[_Surroundings(learner, run.seed), _Keeper(path, optimizer, run if alone else None)],
                max_epochs=1,
                val_check_interval=min(recipe.validate_every, learner.max_steps - learner.steps_done),
                check_val_every_n_epoch=None,
                num_sanity_val_steps=0,
                use_distributed_sampler=False,
                inference_mode=False,
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
                default_root_dir=run.work,
            ).fit(learner, datamodule=data)
        _restore(path, learner, data)
        assert learner.finished
    return learner.history


class _Surroundings(L.Callback):
    """Gives each process of a fit the backend, code, randomness and signals that the run itself has."""

    def __init__(self, learner: Learner, seed: int) -> None:
        self.seed, self.plain, self.pid = seed, backend.is_plain(), os.getpid()
        self.code = live.describe(type(learner.model)) if learner.recipe.processes > 1 else None
        self.sigterm_is_taken = signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, None)
        self.on_sigterm: Any = signal.SIG_IGN
        self.in_a_worker = ExitStack()

    def on_fit_start(self, trainer: Any, learner: Any) -> None:
        if os.getpid() == self.pid:
            self.on_sigterm = signal.getsignal(signal.SIGTERM)
            return
        if live.describe(type(learner.model)) != self.code:
            raise ValueError("the model's code was changed in memory, which new processes do not see; use one process")
        self.in_a_worker.enter_context(backend.plain(self.plain))
        self.in_a_worker.enter_context(backend.recording(backend.Usage(announced=True)))  # the run will say it

    def on_train_start(self, trainer: Any, learner: Any) -> None:
        """Lightning exits on SIGTERM. A launcher that handles it, as submitit does, waits for a signal to requeue."""
        if self.sigterm_is_taken and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.on_sigterm)

    def on_train_batch_start(self, trainer: Any, learner: Any, *_: Any) -> None:
        seed = derive(self.seed, "step", learner.steps_done, trainer.global_rank)
        torch.default_generator.manual_seed(seed)
        if learner.device.type == "cuda":
            torch.cuda.manual_seed(seed)


class _Keeper(L.Callback):
    """Checkpoints after each validation, and shows the progress."""

    def __init__(self, path: Path, optimizer: dict | None, run: Run | None) -> None:
        self.path, self.optimizer, self.run = path, optimizer, run
        self.bar: Any = None

    def on_train_start(self, trainer: Any, learner: Any) -> None:
        if self.optimizer:  # a copy, since DDP's workers get these tensors in memory that they share
            trainer.optimizers[0].load_state_dict(copy.deepcopy(self.optimizer))
        self.bar = tqdm(
            desc="resumed" if learner.steps_done else "training",
            initial=learner.steps_done,
            total=learner.max_steps,
            unit="step",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not trainer.is_global_zero,
        )

    def on_train_batch_end(self, *_: Any) -> None:
        self.bar.update()

    def on_validation_end(self, trainer: Any, learner: Any) -> None:
        if not trainer.is_global_zero:
            return
        checkpoint = {
            "learner": learner.state_dict(),
            "optimizer": trainer.optimizers[0].state_dict(),
            "data": trainer.datamodule.state_dict(),
            "history": learner.history,
            "finished": learner.finished,
            "backend": backend.so_far(),  # for the run's provenance, which a resume or DDP's workers would lose
        }
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(self.path, buffer.getvalue())
        row = learner.history[-1]
        self.bar.set_postfix({k: v for k, v in row.items() if k not in ("kind", "step")}, refresh=False)
        if self.run:
            self.run.log(row)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, trainer: Any, learner: Any, exception: BaseException) -> None:
        if self.bar is not None:
            self.bar.close()


def _restore(path: Path, learner: Learner, data: StepData) -> dict:
    """Load a checkpoint into the learner and its data, and give the optimizer's part."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged or is not our checkpoint; remove it to train afresh") from error
    learner.load_state_dict(checkpoint["learner"])
    learner.history, learner.finished = checkpoint["history"], checkpoint["finished"]
    learner.steps_done = learner.history[-1]["step"]
    data.load_state_dict(checkpoint["data"])
    backend.ran_as(checkpoint["backend"])
    return checkpoint["optimizer"]


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide Lightning's banners, and undo how it handles signals: it exits with 0 on SIGTERM."""
    logger = logging.getLogger("lightning.pytorch")
    level, on_interrupt = logger.level, signal.getsignal(signal.SIGINT)
    logger.setLevel(logging.ERROR)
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
