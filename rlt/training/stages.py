"""What every `rlt.train` does around its fit, whatever it trains on."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rlt import backend, checkpoint
from rlt.causal.checks import is_same
from rlt.models.footprint import layer_parameters, training_footprint
from rlt.models.fused import compiling
from rlt.models.recurrent import Recurrent
from rlt.options import TrainSettings
from rlt.reporting.columns import HISTORY
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.memory import require_room_to_train
from rlt.runs.results import Section
from rlt.runs.run import Run
from rlt.runs.weights import evaluation_mode, fingerprint
from rlt.seeding import seeded_torch
from rlt.tasks import Task
from rlt.training.imports import import_lightning

ROOT = "checkpoints/local"
TRIED_LENGTH = 8  # of the programs on which a plugin's model is tried first
LOGIT_COPIES = 4  # the logits, their log-probabilities, and the gradients of both


def first_model(settings: TrainSettings, task: Task, tokens: int) -> Recurrent:
    """The untrained model, if it can be trained on batches of so many tokens a row."""
    recipe, config = settings.training, settings.model
    parameters = (task.vocabulary + len(task.answers)) * config.width
    activations, copies = LOGIT_COPIES * recipe.batch_size * tokens * len(task.answers), 0
    is_ours = checkpoint.model_class(config.kind).__module__.startswith("rlt.")
    if is_ours:  # nothing is known of a plugin's layers
        plain = settings.backend == "plain" or settings.device != "cpu"
        in_layers, copies = training_footprint(config, recipe.batch_size, tokens, plain)
        parameters, activations = parameters + layer_parameters(config), activations + in_layers
    require_room_to_train(parameters, activations, recipe.processes, settings.device, copies)
    with seeded_torch(settings.seed, "weights"):
        model = checkpoint.build(config, task)
    require_causal(model, task)
    return model


def prepare(settings: TrainSettings) -> None:
    """Import Lightning. On a first run, the CPU kernels compile meanwhile."""
    if settings.model.kind in ("rlt", "transformer") and settings.device == "cpu" and settings.backend != "plain":
        compiling.start_early()
    import_lightning()


@torch.no_grad()
def require_causal(model: Recurrent, task: Task) -> None:
    """A model that sees later tokens would read its targets or its padding, and its loss would look like any other."""
    if type(model).__module__.startswith("rlt."):
        return

    def logits(tokens: Tensor) -> Tensor:
        with evaluation_mode(model), backend.plain(), seeded_torch(0, "noise"):
            return model(tokens)

    tokens = torch.from_numpy(task.tokens(task.specimens(2, TRIED_LENGTH, "causal")))
    whole, wanted = logits(tokens), [*tokens.shape, len(task.answers)]
    if list(whole.shape) != wanted:
        raise ValueError(
            f"{model.name} gives logits of the shape {list(whole.shape)}, not [batch, time, classes] = {wanted}"
        )
    for read in range(1, tokens.shape[1]):
        changed = torch.cat([tokens[:, :read], (tokens[:, read:] + 1) % len(task.symbols)], dim=1)
        if not is_same(logits(changed)[:, :read], whole[:, :read], whole.dtype):
            raise ValueError(f"the logits of {model.name} at a token depend on later tokens; its `step` must be causal")


def save(run: Run, settings: TrainSettings, trained: checkpoint.Checkpoint, outcome: Row, length: int) -> Row:
    """Write the checkpoint, and move the model to the run's device. Gives the trial that describes the training."""
    model, task = trained.model, trained.task
    outcome = outcome | {
        "examples": outcome["steps"] * settings.rows_per_step,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
    }
    with backend.plain(settings.device != "cpu"):  # a run on a GPU need not compile the CPU's kernels
        checkpoint.save(run.folder, model.eval(), settings.model, task, {"command": run.command} | outcome, length)
    run.hashes["weights"] = fingerprint(model.state_dict())
    model.to(settings.device)
    return {"kind": "training", "model": settings.model.kind, "task": task.name} | outcome


def history_section(history: list[Row], curves: Mapping[str, str], text: str) -> Section:
    """`curves` names the columns of the history to draw."""
    points = [
        {"step": row["step"], "curve": name, "value": row[key]} for key, name in curves.items() for row in history
    ]
    figure = figures.lines(points, "step", "value", panel="curve", xlabel="training steps", ylabel=" ")
    return Section("Training", text, {"training": figure}, {"history": history}, terms=HISTORY)
