"""`rlt.train`: fit a model, save it, and test it by length."""

from rlt.checkpoint import Checkpoint
from rlt.mechanism import accuracy, described
from rlt.mechanism.programs.subject import require_size, task_in_words
from rlt.options import LONGEST, TrainSettings
from rlt.plugins import import_plugin
from rlt.reporting.opening import setting_of
from rlt.reporting.parts import Opening
from rlt.runs.files import Row
from rlt.runs.results import Report, Results, percent, without_kind
from rlt.runs.run import Run, execute
from rlt.runs.trials import as_rows
from rlt.tasks import make_task
from rlt.training import stages
from rlt.training.files import examples, text

ON_FILES = {"examples": examples, "text": text}  # these tasks have a `train` and an `analyse` of their own
CURVES = {"loss": "training loss", "accuracy": "validation accuracy", "length": "longest length"}
SUPERVISION = {"final": "the answer after the last token", "prefixes": "the answer after every token"}


def train(settings: TrainSettings) -> Results:
    if settings.task.name in ON_FILES:
        return ON_FILES[settings.task.name].train(settings)
    plugin = import_plugin(settings.plugin)
    task, longest = make_task(settings.task.name, settings.task.options), settings.curriculum.longest
    multiples = (min(LONGEST, max(1, longest * half // 2)) for half in (1, 2, 4, 8, 16))
    lengths = settings.lengths or sorted({task.fit_length(length) for length in multiples})
    for length in (longest, *lengths):
        task.require_length(length)
    require_size(settings.training.validation_programs, longest)
    subject = Checkpoint(stages.first_model(settings, task, task.size(longest) + 1), task)
    accuracy.require_room_to_measure(subject, lengths, settings.programs)

    def measure(run: Run) -> list[Row]:
        stages.prepare(settings)  # only now, since reopening a finished run need not pay for it
        from rlt.training.curriculum import CurriculumData
        from rlt.training.learner import TaskLearner
        from rlt.training.loop import fit

        data = CurriculumData(task, settings.curriculum, settings.training, settings.seed)
        history = fit(TaskLearner(settings, task, subject.model), data, run, settings)
        outcome = {
            "steps": history[-1]["step"],
            "passed_gate": history[-1]["passed_gate"],
            "supervision": SUPERVISION[settings.training.supervise],
            "gate": settings.training.gate,
            "longest": longest,
        }
        about = stages.save(run, settings, subject, outcome, max(longest, *lengths))
        tests = accuracy.measure(subject, lengths, settings.programs, settings.seed, run)
        in_words = [task_in_words(subject), *described.model(settings.model.kind, subject.looped())]
        return [*tests, *history, about, *as_rows(in_words)]

    label = f"{task.name}-{settings.model.kind}-{settings.curriculum.name}"
    held = [type(subject.model), task, plugin]
    return execute("rlt.train", settings, measure, analyse, label=label, held=held, root=stages.ROOT)


def analyse(trials: list[Row]) -> Report:
    (about,), history = without_kind(trials, "training"), without_kind(trials, "history")
    if about["task"] in ON_FILES:
        return ON_FILES[about["task"]].analyse(trials)
    tests, last = accuracy.section(trials), history[-1]
    verdict = "reached the required accuracy" if about["passed_gate"] else "did NOT reach the required accuracy"
    finding = (
        f"The {about['model']} model ({about['parameters']:,} parameters) {verdict} of {percent(about['gate'])} "
        f"on {about['task']} in {about['steps']:,} steps: validation accuracy was {percent(last['accuracy'])} at "
        f"length {last['length']} of {about['longest']}.\n{accuracy.at_longest(tests)}"
    )
    caption = "Validation uses its own programs, at the longest length that the curriculum has reached."
    training = stages.history_section(history, CURVES, caption)
    title = f"Did the {about['model']} model learn the task \u201c{about['task']}\u201d?"
    summary, opening = about | accuracy.summary(tests), Opening(setting_of(trials))
    return Report(title, finding, summary, [tests, training], tests.tables["accuracy"], opening)
