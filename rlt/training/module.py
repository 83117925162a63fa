"""The base of every LightningModule: an optimizer on a schedule, metrics, and the progress that a checkpoint carries.

A batch, a learning rate and any dropout are functions of the optimizer step, so a resumed training is exact.
"""

import copy
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torchmetrics import MeanMetric, Metric

from rlt.runs.files import Row
from rlt.runs.overrides import overrides
from rlt.runs.run import Diverged
from rlt.runs.weights import evaluation_mode
from rlt.seeding import derive
from rlt.settings import Recipe
from rlt.training.muon import Muon, hidden_matrices
from rlt.training.steps import Batch, Part

READ_EVERY_STEP = {"cpu"}  # on other devices, reading a loss makes Python wait, so it is left until the epoch ends


class Learner(L.LightningModule):
    """A subclass gives `loss`, `measure` and `write`, and puts its constructor's arguments in `hparams` as plain data.

    `history` has a row for each validation of the training.
    """

    def __init__(self, model: nn.Module, recipe: Recipe, max_steps: int, seed: int) -> None:
        super().__init__()
        self.model, self.recipe, self.max_steps, self.seed = model, recipe, max_steps, seed
        self.means: dict[str, Metric] = {}  # of the validation under way
        self.start_afresh()

    def start_afresh(self) -> None:
        self.steps_done = 0
        self.examples = 0
        self.history: list[Row] = []
        self.losses: list[float] = []  # of each step since the last validation
        self.unread: list[Tensor] = []  # the newest of those, which are still on the device
        self.passes: list[Tensor] = []  # the loss of each forward pass of the step under way
        self.rows = 0  # of those passes, in this process
        self.last_update: dict[str, Tensor] = {}
        self.owes_validation = False

    # What a subclass gives

    def loss(self, batch: Batch) -> Tensor:
        """The mean over rows, so that the mean over processes and passes is the loss of the joined batch."""
        raise NotImplementedError

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        """For a batch of the validation: by name, the values whose mean is wanted."""
        raise NotImplementedError

    def write(self, folder: Path, command: str | None) -> None:
        """The files of a checkpoint that the experiments take."""
        raise NotImplementedError

    def review(self, means: dict[str, float]) -> Row:
        """A validation's numbers, from its means."""
        return dict(means)

    def advance(self, row: Row) -> None:
        """Act on a validation of the training, which is now the last of `history`."""

    def rate_share(self, step: int) -> float:
        """A step's learning rate, as a share of the recipe's."""
        return 1.0

    def restarts_optimizer(self, step: int) -> bool:
        return False

    def bulky_arguments(self) -> Row:
        """Plain data that the constructor needs from a checkpoint, and that a logger has no use for."""
        return {}

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.max_steps

    @property
    def data(self) -> Any:
        """The datamodule in use, or the user's own validation loader. `trainer.datamodule` may be an earlier call's."""
        trainer = self.trainer
        loop = trainer.validate_loop if trainer.state.fn == "validate" else trainer.fit_loop.epoch_loop.val_loop
        return loop._data_source.instance

    # Saving for the experiments

    def save(self, folder: str | Path) -> None:
        """Write the model as it is now, as a folder that the package's `load` and its experiments take."""
        folder = Path(folder).expanduser()
        if (folder / "run.json").exists():
            raise ValueError(f"{folder} holds a run, whose results are of other weights; choose another folder")
        if self._trainer is None or self.trainer.is_global_zero:
            self.write(folder, None)

    def model_to_write(self) -> Any:
        """The model on the CPU in float32: itself, or else a copy, which leaves a training undisturbed."""
        weight = next(self.model.parameters())
        if weight.is_cpu and weight.dtype == torch.float32:
            return self.model
        return copy.deepcopy(self.model).to("cpu", torch.float32)

    # The training step

    @property
    def part(self) -> Part:
        """This process's rows in the forward pass that comes next."""
        trainer = self.trainer
        number = len(self.passes) * trainer.world_size + trainer.global_rank
        return Part(trainer.accumulate_grad_batches, trainer.world_size, number)

    def setup(self, stage: str) -> None:
        """As Lightning has it, a new Trainer starts a new training from these weights unless it gets `ckpt_path`."""
        if stage == "fit" and self.trainer.global_step == 0:
            self.start_afresh()

    def configure_optimizers(self) -> Any:
        recipe = self.recipe
        # A fused optimizer unscales gradients too late for clipping, so Lightning refuses one under mixed precision.
        is_mixed = isinstance(self.trainer.precision_plugin, MixedPrecision)
        options: Row = {"lr": recipe.learning_rate, "betas": recipe.betas, "weight_decay": recipe.weight_decay}
        optimizer: Optimizer
        if recipe.optimizer == "muon":
            optimizer = Muon(self.parameters(), hidden_matrices(self.model), fused=not is_mixed, **options)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), fused=not is_mixed, **options)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: max(0, self.rate_share(self.steps_done)))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        if self.trainer.max_steps > self.max_steps:
            warnings.warn(
                f"The schedule ends the training by step {self.max_steps:,}, before the Trainer's max_steps of "
                f"{self.trainer.max_steps:,}. To train for longer, give the learner more steps.",
                stacklevel=1,
            )
        self.passes, self.rows = [], 0
        if self.owes_validation and self.trainer.enable_validation:
            self._make_up_validation()
        self._stop_if_finished()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        seed = derive(self.seed, "step", self.steps_done, self.part.number)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def training_step(self, batch: Batch) -> Tensor:
        loss = self.loss(batch)
        self.passes.append(loss.detach())
        self.rows += len(tree_leaves(batch)[0])
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        trainer = self.trainer
        if self.restarts_optimizer(self.steps_done):
            optimizer.state.clear()
        loss = self.passes[0] if len(self.passes) == 1 else torch.stack(self.passes).mean()
        loss = trainer.strategy.reduce(loss.clone())
        self.unread.append(loss)
        self.examples += self.rows * trainer.world_size
        self.steps_done += 1
        self.passes, self.rows = [], 0
        if self.device.type in READ_EVERY_STEP:
            self._read_losses()
        if self._logs_steps or self._ends_epoch:
            self._note_update(optimizer, loss)

    def _note_update(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Nothing here goes to the progress bar, which would wait for the device at every step."""
        gradients = [weight.grad for weight in self.parameters() if weight.grad is not None]
        self.last_update = {
            "learning_rate": torch.tensor(optimizer.param_groups[0]["lr"], dtype=torch.float64),
            "gradient_norm": nn.utils.get_total_norm(gradients),
        }
        if self._logs_steps:
            self.log_dict({"step_loss": loss} | self.last_update)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """The Trainer's `gradient_clip_val`, if it has one, takes the place of the recipe's `clip`."""
        limit = self.recipe.clip if gradient_clip_val is None else gradient_clip_val
        self.clip_gradients(optimizer, limit, gradient_clip_algorithm)

    def on_train_batch_end(self, *_: Any) -> None:
        self._stop_if_finished()

    def on_train_epoch_end(self) -> None:
        self._read_losses()

    @property
    def _logs_steps(self) -> bool:
        """`log_every_n_steps=0` spares a step the cost of `self.log`, which is some percent of a small model's."""
        return self.trainer.log_every_n_steps > 0  # type: ignore[attr-defined]

    @property
    def _ends_epoch(self) -> bool:
        return self.trainer.is_last_batch or self.steps_done == self.max_steps

    def _stop_if_finished(self) -> None:
        if self.finished:
            self.trainer.should_stop = True  # after a step, this makes Lightning validate, on schedule or not

    def _read_losses(self) -> None:
        losses = torch.stack(self.unread).tolist() if self.unread else []
        self.unread = []
        for step, loss in enumerate(losses, self.steps_done - len(losses) + 1):
            self._require_finite("the loss", loss, step)
            self.losses.append(loss)

    def _require_finite(self, what: str, value: float, step: int) -> None:
        if not math.isfinite(value):
            raise Diverged(
                f"{what} became NaN or infinite at step {step}; try a learning rate below {self.recipe.learning_rate}"
            )

    # Validation

    def on_validation_start(self) -> None:
        self._read_losses()
        self._require_finite("a weight", nn.utils.get_total_norm(self.parameters(), math.inf).item(), self.steps_done)
        self.means = {}

    def validation_step(self, batch: Batch) -> None:
        for name, values in self.measure(batch).items():
            if name not in self.means:  # by default, torchmetrics would leave a NaN out of the mean
                self.means[name] = MeanMetric(nan_strategy=math.inf).set_dtype(torch.float64).to(self.device)
            self.means[name].update(values.double())

    def on_validation_epoch_end(self) -> None:
        row = self._conclude_validation(self.trainer.state.fn == "fit" and not self.trainer.sanity_checking)
        numbers = {name: torch.tensor(value, dtype=torch.float64, device=self.device) for name, value in row.items()}
        self.log_dict(numbers, prog_bar=True, sync_dist=True)

    def _conclude_validation(self, is_part_of_training: bool) -> Row:
        means = {name: mean.compute().item() for name, mean in self.means.items()}  # over all processes
        means = self.trainer.strategy.broadcast(means)  # machines that round differently must still decide alike
        self._require_finite("the validation's loss", sum(means.values()), self.steps_done)
        row = self.review(means)
        if not (is_part_of_training and self.losses):
            return row
        row = {"loss": fmean(self.losses)} | row
        update = {name: value.item() for name, value in self.last_update.items() if value.isfinite()}
        self.history.append({"kind": "history", "step": self.steps_done} | row | update)
        self.losses, self.last_update, self.owes_validation = [], {}, False
        self.advance(row)
        self._stop_if_finished()
        return row

    @torch.no_grad()
    def _make_up_validation(self) -> None:
        """A checkpoint by step comes before its step's validation, which Lightning skips when it resumes from there."""
        trainer: Any = self.trainer
        self.on_validation_start()
        with evaluation_mode(self), trainer.precision_plugin.val_step_context():
            for batch in trainer.val_dataloaders:
                self.validation_step(trainer.strategy.batch_to_device(batch))
        self._conclude_validation(is_part_of_training=True)

    # Checkpoints

    def get_extra_state(self) -> Row:
        """Torch puts this in the `state_dict`, so it also comes back from spawned processes."""
        self._read_losses()
        return {
            "steps_done": self.steps_done,
            "examples": self.examples,
            "history": list(self.history),
            "losses": list(self.losses),
            "last_update": dict(self.last_update),
        }

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        self.steps_done, self.examples = state["steps_done"], state["examples"]
        self.history, self.losses = list(state["history"]), list(state["losses"])
        self.last_update, self.unread = dict(state["last_update"]), []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self.trainer
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = dict(self.hparams) | self.bulky_arguments()
        checkpoint["state_dict"]["_extra_state"] = self.get_extra_state()  # `WeightAveraging` leaves that of step 0
        validates_each_epoch = trainer.enable_validation and trainer.check_val_every_n_epoch == 1
        checkpoint["owes_validation"] = validates_each_epoch and self._ends_epoch and bool(self.losses)
        if not trainer.is_last_batch:
            # Lightning counts an epoch that `max_steps` cut short as done, so a resume would shift every validation.
            for epochs in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
                epochs["processed"] = epochs["completed"] = max(0, epochs["started"] - 1)
        if self.passes:  # no checkpoint holds the gradients of an unfinished step, so a resume makes its passes anew
            batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            passes = batches["current"]["processed"] % trainer.accumulate_grad_batches
            for span in ("total", "current"):
                batches[span] = {name: count - passes for name, count in batches[span].items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.owes_validation = checkpoint["owes_validation"]
        stored = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]
        theirs = overrides({name: stored[name] for name in self.hparams})
        ours = overrides(dict(self.hparams))
        if self._trainer is not None and (changed := [setting for setting in theirs if setting not in ours]):
            warnings.warn(
                f"The checkpoint was trained with other settings ({', '.join(changed)}). A training that resumes "
                "from it keeps its optimizer, with that one's peak learning rate, betas and weight decay.",
                stacklevel=1,
            )
