"""A model with its task: building, saving, loading and predicting."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from rlt.generation import generate
from rlt.models.recurrent import KINDS, Recurrent, rows_at_once
from rlt.options import Architecture, TaskChoice
from rlt.paths import shipped
from rlt.plugins import import_plugin
from rlt.runs import live, witness
from rlt.runs.files import FORMAT, Row, read_json, require_format, write_json
from rlt.runs.provenance import describe_device, digest, versions
from rlt.runs.source import source_hash
from rlt.runs.weights import evaluation_mode, fingerprint, read_tensors, write_tensors
from rlt.sums import greedy_sums
from rlt.tasks import Addition, Examples, Programs, Task, Text, make_task
from rlt.token_loop import ExampleLoop, TokenLoop

SIBLINGS = ("coconut_small", "huginn_small", "ouro_small")  # shipped beside ours, and loaded by their own packages
WITNESS_PROGRAMS, LONGEST_WITNESS = 4, 1024


def model_class(kind: str) -> type[Recurrent]:
    if kind not in KINDS:
        raise ValueError(
            f"there is no model of the kind {kind!r}, only {', '.join(sorted(KINDS))}; "
            "give the file that defines it as plugin=FILE.py"
        )
    return KINDS[kind]


@torch.inference_mode(False)  # weights that are made in that mode can have no part in a gradient
def build(architecture: Architecture, task: Task) -> Recurrent:
    model = model_class(architecture.kind)
    arguments = (architecture, task.vocabulary, len(task.answers))
    try:
        inspect.signature(model).bind(*arguments, **architecture.options)
    except TypeError as error:
        raise ValueError(
            f"the options of the model {architecture.kind} are wrong, or its constructor does not start with "
            f"(config, vocabulary, classes): {error}"
        ) from None
    return model(*arguments, **architecture.options)


@dataclass(frozen=True)
class Checkpoint:
    """What every experiment takes. To study a model of your own, make one from it and its task."""

    model: Recurrent
    task: Task
    name: str = "model"
    about: Row = field(default_factory=dict)  # the architecture, and how it was trained

    @property
    def device(self) -> torch.device:
        return self.model.device_of_weights()

    @property
    def hashes(self) -> dict[str, str]:
        return {"weights": fingerprint(self.model.state_dict())}

    def looped(self) -> TokenLoop:
        """The model as the engine takes it."""
        loop = ExampleLoop if isinstance(self.task, Examples) else TokenLoop
        return loop(self.model, self.task)

    def tokens(self, programs: Programs) -> Tensor:
        return torch.from_numpy(self.task.tokens(programs)).to(self.device)

    @torch.no_grad()
    def answer(self, programs: Programs) -> np.ndarray:
        """The index of the model's answer to each program."""
        rows = rows_at_once(programs.shape[1] + 1)
        parts = (self.tokens(programs[start : start + rows]) for start in range(0, len(programs), rows))
        with evaluation_mode(self.model):
            return np.concatenate([choose(self.model(tokens)[:, -1]) for tokens in parts])

    def predict(self, programs: Sequence[str]) -> list[str]:
        """The model's answer to each program's text. Programs may differ in length."""
        if isinstance(programs, str):
            raise ValueError(f"predict takes a list of programs, such as [{programs!r:.40}]")
        return self.answer_each([self.task.parse(text) for text in programs])

    def answer_each(self, programs: Sequence[Sequence[int]]) -> list[str]:
        """The model's answer to each of these programs, which may differ in length."""
        lengths, answers = np.array([len(program) for program in programs]), np.empty(len(programs), dtype=object)
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length)
            answers[rows] = self._answer_texts(np.array([programs[row] for row in rows.tolist()]))
        return answers.tolist()

    def _answer_texts(self, programs: Programs) -> list[str]:
        if isinstance(self.task, Addition):
            return greedy_sums(self.model, self.task, programs)
        return [self.task.answers[answer] for answer in self.answer(programs)]

    def generate(self, prompt: str = "", tokens: int = 200, temperature: float = 1.0, seed: int = 0) -> str:
        """The prompt and so many more tokens, from a model of text. At temperature 0, each is the likeliest."""
        if not isinstance(self.task, Text):
            raise ValueError(
                f"generate is for a model of task=text; {self.name} is one of {self.task.name}, so use predict"
            )
        return generate(self.model, self.task, prompt, tokens, temperature, seed)


def choose(logits: Tensor) -> np.ndarray:
    """The best class of each row. `argmax` alone would turn NaN into an answer."""
    if logits.isnan().any():
        raise ValueError("the model's logits hold NaN, so it has no answer")
    return logits.argmax(-1).cpu().numpy()


def save(folder: Path, model: Recurrent, architecture: Architecture, task: Task, training: Row, length: int) -> None:
    """`length` is that of the longest programs that the model was meant for, and so of its witness."""
    tokens = task.tokens(task.specimens(WITNESS_PROGRAMS, min(length, LONGEST_WITNESS), "witness"))
    seen = witness.testify(model, lambda: model(torch.from_numpy(tokens)))
    programs = [" ".join(map(str, row)) for row in tokens.tolist()]
    write_tensors(folder / "model.safetensors", model.state_dict())
    about = {
        "format": FORMAT,
        "architecture": architecture.model_dump(mode="json"),
        "task": {"name": task.name, "options": task.options},
        "weights": fingerprint(model.state_dict()),
        "training": training,
        "witness": seen | {"tokens": programs, "words": _words(task), "code": _code(model)},
    }
    write_json(folder / "model.json", about)


def load(
    source: str | Path, device: str = "cpu", check_code: bool = True, plugin: str | Path | None = None
) -> Checkpoint:
    """A shipped checkpoint by name, or a training run's folder. `./NAME` is a folder with a shipped name.

    Unless `check_code` is false, it is refused if today's code does not compute what the training's code did.
    `plugin` is the file that defines its model or task, if those are the user's own.
    """
    describe_device(device)
    import_plugin(plugin)
    folder = _folder_of(source)
    path = folder / "model.json"
    about = read_json(path)
    require_format(about, path)
    try:
        architecture = Architecture(**about["architecture"])
        choice = TaskChoice(**about["task"])
    except (KeyError, TypeError, ValidationError) as error:
        raise ValueError(f"{path} does not describe a model of rlt.train and its task") from error
    task = make_task(choice.name, choice.options)
    weights, _ = read_tensors(folder / "model.safetensors")
    if fingerprint(weights) != about.get("weights"):
        raise ValueError(f"{folder / 'model.safetensors'} does not hold the weights that model.json names")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # loading must not move the user's generator
        model = build(architecture, task).eval()
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"the weights in {folder} do not fit the architecture and task in model.json") from error
    if check_code and "witness" in about:
        _check_code(about["witness"], model, task, str(source))
    return Checkpoint(model.to(device), task, folder.resolve().name, about)


def _folder_of(source: str | Path) -> Path:
    cards = shipped("checkpoints").glob("*/model.json")
    names = sorted(card.parent.name for card in cards if card.parent.name not in SIBLINGS)
    folder = shipped("checkpoints") / source if source in names else Path(source).expanduser()
    if folder.name in ("model.json", "model.safetensors"):
        folder = folder.parent
    if (folder / "model.json").is_file():
        return folder
    if (folder / "work" / "checkpoint.pt").exists():
        raise ValueError(f"the training in {folder} has not finished; run its command again to resume it")
    raise ValueError(f"{source} is neither a folder with a model.json nor a shipped name: {', '.join(names)}")


def _check_code(seen: Row, model: Recurrent, task: Task, name: str) -> None:
    if seen.get("words") != _words(task):
        witness.refuse(name, f"the task {task.name} now has other symbols or answers, or another order of them")
    if seen.get("code") is None or seen["code"] != _code(model):
        tokens = np.array([program.split() for program in seen["tokens"]], dtype=np.int64)
        witness.require_same(seen, model, lambda: model(torch.from_numpy(tokens)), name)


def _words(task: Task) -> str:
    """What the model's token and class numbers mean."""
    return digest([task.symbols, task.answers])


def _code(model: Recurrent) -> str | None:
    """Where this is unchanged, so is the computation, and loading need not run the witness."""
    held = live.describe(model)
    return digest([source_hash(), versions(), held]) if held else None
