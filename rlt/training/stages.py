"""What every `rlt.train` does around its fit, whatever it trains on."""

from collections.abc import Mapping

from rlt import backend, checkpoint
from rlt.models.footprint import layer_parameters, training_footprint
from rlt.models.recurrent import Recurrent
from rlt.options import TrainSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.memory import require_room_to_train
from rlt.runs.results import Section
from rlt.runs.run import Run
from rlt.runs.weights import fingerprint
from rlt.seeding import seeded_torch
from rlt.tasks import Task

ROOT = "checkpoints/local"
LOGIT_COPIES = 4  # the logits, their log-probabilities, and the gradients of both


def first_model(settings: TrainSettings, task: Task, tokens: int) -> Recurrent:
    """The untrained model, if it can be trained on batches of so many tokens a row."""
    recipe, config = settings.training, settings.model
    parameters = (task.vocabulary + len(task.answers)) * config.width
    activations, copies = LOGIT_COPIES * recipe.batch_size * tokens * len(task.answers), 0
    if checkpoint.model_class(config.kind).__module__.startswith("rlt."):  # nothing is known of a plugin's layers
        plain = settings.backend == "plain" or settings.device != "cpu"
        in_layers, copies = training_footprint(config, recipe.batch_size, tokens, plain)
        parameters, activations = parameters + layer_parameters(config), activations + in_layers
    require_room_to_train(parameters, activations, recipe.processes, settings.device, copies)
    with seeded_torch(settings.seed, "weights"):
        return checkpoint.build(config, task)


def save(run: Run, settings: TrainSettings, trained: checkpoint.Checkpoint, outcome: Row, length: int) -> Row:
    """Write the checkpoint, and move the model to the run's device. Gives the trial that describes the training."""
    model, task = trained.model, trained.task
    outcome = outcome | {
        "examples": outcome["steps"] * settings.training.batch_size,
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
    figure = figures.lines(points, "step", "value", panel="curve", ylabel=" ")
    return Section("Training", text, {"training": figure}, {"history": history})
