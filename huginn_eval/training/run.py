"""`python -m huginn_eval.train`: train a small Huginn, Ouro or Parcae, save it in the released layout, and test it."""

import torch

from huginn_eval.depth.model import DepthModel
from huginn_eval.families import CLASSES, model_class
from huginn_eval.settings import TrainSettings
from huginn_eval.training.learner import DepthLearner, Registers, architecture_of, correct, depth_at
from rlt.causal.rates import in_words, rate
from rlt.reporting.columns import HISTORY
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.memory import require_room_to_train
from rlt.runs.results import Report, Results, Section, group, percent, select, without_kind
from rlt.runs.run import Run, execute
from rlt.runs.weights import fingerprint
from rlt.training.loop import fit

GATE, GATE_AT_ONE = 0.99, 0.6  # a model passes if it is right at its depth, and cannot do without its loop
TEST_PROGRAMS = 1024
DEPTHS_TRIED = 2000  # steps, among which the deepest stands for the whole training's
BLOCK_WIDTHS = 26  # what a block keeps of a token for the backward pass, beside its MLP


def train(settings: TrainSettings) -> Results:
    def measure(run: Run) -> list[Row]:
        model, trials = fit_and_save(settings, run)
        return trials + _test(model, settings)

    architecture_of(settings)  # sizes that the family cannot have are refused before a folder is made
    require_room(settings)
    root, held = "checkpoints/local", [model_class(settings.family)]
    return execute("huginn_eval.train", settings, measure, analyse, label=settings.family, held=held, root=root)


def require_room(settings: TrainSettings) -> None:
    width, tokens = settings.width, settings.length + 1
    blocks, backprop = settings.prelude + settings.coda, settings.backprop
    if settings.family == "ouro":
        blocks, backprop = 0, max(depth_at(step, settings) for step in range(min(settings.steps, DEPTHS_TRIED)))
    parameters = (blocks + settings.core) * width * (4 * width + 3 * settings.mlp_width)
    each_block = BLOCK_WIDTHS * width + 4 * settings.mlp_width
    activations = settings.batch_size * tokens * (blocks + backprop * settings.core) * each_block
    testing = TEST_PROGRAMS * tokens * each_block
    require_room_to_train(parameters, max(activations, testing), settings.processes, settings.device)


def fit_and_save(settings: TrainSettings, run: Run) -> tuple[DepthModel, list[Row]]:
    """The trained model on the run's device, with its history and a trial that describes it."""
    learner = DepthLearner(settings)
    history = fit(learner, Registers(settings), run, settings)
    model = learner.model.requires_grad_(False).eval()
    run.hashes["weights"] = fingerprint(model.state_dict())
    about = {
        "family": settings.family,
        "steps": settings.steps,
        "examples": learner.examples,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "recurrences": settings.recurrences,
    }
    learner.write(run.folder, run.command)
    return model.to(settings.device), [*history, {"kind": "model", **about}]


@torch.no_grad()
def _test(model: DepthModel, settings: TrainSettings) -> list[Row]:
    batch = tuple(part.to(settings.device) for part in Registers(settings).draw("test", TEST_PROGRAMS))
    depths = sorted({1, 2, 3, 4, settings.recurrences, 4 * settings.recurrences})
    return [{"kind": "test", "recurrences": n, "correct": correct(model, batch, n).tolist()} for n in depths]


def history_section(trials: list[Row]) -> Section:
    history = without_kind(trials, "history")
    curves = [
        {"step": row["step"], "rate": row[key], "depth": label}
        for label, key in (("full depth", "accuracy"), ("one recurrence", "accuracy_at_one_recurrence"))
        for row in history
    ]
    figure = figures.lines(curves, "step", series="depth", xlabel="training steps", ylabel="accuracy")
    return Section(
        "Training", "Accuracy on validation programs.", {"training": figure}, {"history": history}, terms=HISTORY
    )


def analyse(trials: list[Row]) -> Report:
    (about,), last = without_kind(trials, "model"), select(trials, kind="history")[-1]
    table = [
        key | rate(sum(row["correct"]), len(row["correct"]))
        for key, (row,) in group(select(trials, kind="test"), ["recurrences"])
    ]
    (full,), (one,) = (select(table, recurrences=depth) for depth in (about["recurrences"], 1))
    passed = last["accuracy"] >= GATE and last["accuracy_at_one_recurrence"] < GATE_AT_ONE
    finding = (
        f"Test accuracy is {in_words(full)} at {about['recurrences']} recurrences and {in_words(one)} at "
        f"one. The model {'reached' if passed else 'did not reach'} the required accuracy on validation programs: at "
        f"least {GATE:.0%} at that depth, and under {GATE_AT_ONE:.0%} at one."
    )
    summary = about | {"passed_gate": passed, "accuracy": full["rate"], "accuracy_at_one_recurrence": one["rate"]}
    figure = figures.lines(table, "recurrences", xlabel="recurrences run", ylabel="accuracy", log="x")
    by_depth = Section(
        "Accuracy by depth", "Training never saw these programs.", {"accuracy": figure}, {"accuracy": table}
    )
    family = CLASSES[about.get("family", "huginn")]  # format 1 had no other
    title = f"Did the small {family} learn register programs, and does it need its loop?"
    answer = (
        f"The model solves {percent(full['rate'])} of new programs with its whole loop, and {percent(one['rate'])} if "
        "the loop runs only once."
    )
    return Report(title, f"{answer}\n{finding}", summary, [by_depth, history_section(trials)], table)
