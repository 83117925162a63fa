"""`rlt.train`: fit a model, save it, and test it by length."""

from rlt import backend, checkpoint
from rlt.mechanism import accuracy
from rlt.mechanism.programs.subject import require_size
from rlt.models.footprint import layer_parameters, training_footprint
from rlt.options import LONGEST, TrainSettings
from rlt.plugins import import_plugin
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.memory import require_room_to_train
from rlt.runs.results import Report, Results, Section, percent, without_kind
from rlt.runs.run import Run, execute
from rlt.runs.weights import fingerprint
from rlt.seeding import seeded_torch
from rlt.tasks import Task, make_task

SUPERVISION = {"final": "the answer after the last token", "prefixes": "the answer after every token"}


def train(settings: TrainSettings) -> Results:
    plugin = import_plugin(settings.plugin)
    task, longest = make_task(settings.task.name, settings.task.options), settings.curriculum.longest
    multiples = (min(LONGEST, max(1, longest * half // 2)) for half in (1, 2, 4, 8, 16))
    lengths = settings.lengths or sorted({task.fit_length(length) for length in multiples})
    for length in (longest, *lengths):
        task.require_length(length)
    _require_room(settings, task)
    with seeded_torch(settings.seed, "weights"):
        model = checkpoint.build(settings.model, task)
    accuracy.require_room_to_measure(checkpoint.Checkpoint(model, task), lengths, settings.programs)

    def measure(run: Run) -> list[Row]:
        # Lightning takes seconds to import, which reopening a finished run need not pay.
        from rlt.training.curriculum import CurriculumData
        from rlt.training.learner import TaskLearner
        from rlt.training.loop import fit

        data = CurriculumData(task, settings.curriculum, settings.training, settings.seed)
        history = fit(TaskLearner(model, data), data, run, settings.device)
        outcome = {
            "steps": history[-1]["step"],
            "examples": history[-1]["step"] * settings.training.batch_size,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "passed_gate": history[-1]["passed_gate"],
            "supervision": SUPERVISION[settings.training.supervise],
            "gate": settings.training.gate,
            "longest": longest,
        }
        training = {"command": run.command} | outcome
        with backend.plain(settings.device != "cpu"):  # a run on a GPU need not compile the CPU's kernels
            checkpoint.save(run.folder, model.eval(), settings.model, task, training, max(longest, *lengths))
        run.hashes["weights"] = fingerprint(model.state_dict())
        trained = checkpoint.Checkpoint(model.to(settings.device), task)
        tests = accuracy.measure(trained, lengths, settings.programs, settings.seed, run)
        return [
            *tests,
            *history,
            {"kind": "training", "model": settings.model.kind, "task": task.name} | outcome,
        ]

    label = f"{task.name}-{settings.model.kind}-{settings.curriculum.name}"
    held = [type(model), task, plugin]
    return execute("rlt.train", settings, measure, analyse, label=label, held=held, root="checkpoints/local")


def _require_room(settings: TrainSettings, task: Task) -> None:
    recipe, longest = settings.training, settings.curriculum.longest
    require_size(recipe.validation_programs, longest)
    plain = settings.backend == "plain" or settings.device != "cpu"
    activations, copies = training_footprint(settings.model, recipe.batch_size, longest + task.preamble + 1, plain)
    require_room_to_train(layer_parameters(settings.model), activations, recipe.processes, settings.device, copies)


def analyse(trials: list[Row]) -> Report:
    (about,), history = without_kind(trials, "training"), without_kind(trials, "history")
    tests, last = accuracy.section(trials), history[-1]
    verdict = "passed its gate" if about["passed_gate"] else "did NOT pass its gate"
    finding = (
        f"The {about['model']} model ({about['parameters']:,} parameters) {verdict} of {percent(about['gate'])} "
        f"on {about['task']} in {about['steps']:,} steps: validation accuracy was {percent(last['accuracy'])} at "
        f"length {last['length']} of {about['longest']}. {accuracy.at_longest(tests)}"
    )
    curves = [
        {"step": row["step"], "curve": name, "value": row[key]}
        for key, name in (
            ("loss", "training loss"),
            ("accuracy", "validation accuracy"),
            ("length", "longest length"),
        )
        for row in history
    ]
    training = Section(
        "Training",
        "Validation uses its own programs, at the longest length that the curriculum has reached.",
        {"training": figures.lines(curves, "step", "value", panel="curve", ylabel=" ")},
        {"history": history},
    )
    title = f"Training: {about['model']} on {about['task']}"
    return Report(title, finding, about | accuracy.summary(tests), [tests, training], tests.tables["accuracy"])
