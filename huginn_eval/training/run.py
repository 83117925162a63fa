"""`python -m huginn_eval.train`: train a small Huginn, Ouro or Parcae, save it in the released layout, and test it."""

from functools import partial

import torch

from huginn_eval.depth.model import DepthModel
from huginn_eval.families import CLASSES, model_class
from huginn_eval.loading import checkpoint
from huginn_eval.prompts import programs
from huginn_eval.settings import TrainSettings
from huginn_eval.training.learner import DepthLearner, Registers, architecture_of, correct, depth_at
from rlt.causal.rates import in_words, rate
from rlt.runs import figures, witness
from rlt.runs.files import FORMAT, Row, write_atomically, write_json
from rlt.runs.memory import require_room_to_train
from rlt.runs.results import Report, Results, Section, group, select, without_kind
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
    history = fit(learner, Registers(settings), run, settings.device)
    model = learner.model.requires_grad_(False).eval()
    run.hashes["weights"] = fingerprint(model.state_dict())
    about = {
        "family": settings.family,
        "steps": settings.steps,
        "examples": settings.steps * settings.batch_size,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "recurrences": settings.recurrences,
    }
    checkpoint.save(model, run.folder)
    write_atomically(run.folder / "tokenizer.json", programs.tokenizer().to_str(pretty=True) + "\n")
    card: Row = {"format": FORMAT, "task": programs.TASK.name, "length": settings.length}
    card |= {"architecture": model.architecture.model_dump(), "weights": run.hashes["weights"]}
    card["witness"] = witness.testify(model, partial(checkpoint.witness_outputs, model))
    write_json(run.folder / "model.json", card | {"training": settings.model_dump(exclude={"out", "logger"})})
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
    figure = figures.lines(curves, "step", series="depth", ylabel="accuracy")
    return Section("Training", "Accuracy on validation programs.", {"training": figure}, {"history": history})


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
        f"one. The model {'passed' if passed else 'did not pass'} the gate on validation programs: at least "
        f"{GATE:.0%} at that depth, and under {GATE_AT_ONE:.0%} at one."
    )
    summary = about | {"passed_gate": passed, "accuracy": full["rate"], "accuracy_at_one_recurrence": one["rate"]}
    figure = figures.lines(table, "recurrences", ylabel="accuracy", log="x")
    by_depth = Section(
        "Accuracy by depth", "On programs that training never saw.", {"accuracy": figure}, {"accuracy": table}
    )
    title = f"A small {CLASSES[about.get('family', 'huginn')]} on register programs"  # format 1 had no other
    return Report(title, finding, summary, [by_depth, history_section(trials)], table)
