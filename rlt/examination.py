"""`python -m rlt` and `rlt.examine`: every experiment, on a user's own `Looped` model or on one of our checkpoints."""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rlt import checkpoint
from rlt.data.pair_files import read_pairs
from rlt.engine.conformance import check_model
from rlt.engine.looped import Looped
from rlt.engine.pairs import Pair
from rlt.mechanism.programs.pairs import task_pairs
from rlt.mechanism.programs.subject import task_in_words
from rlt.mechanism.settings import ExamineSettings
from rlt.mechanism.suite import run_suite
from rlt.plugins import import_plugin
from rlt.runs.provenance import describe_device
from rlt.runs.results import Results
from rlt.seeding import seeded_torch

CHECKED_PAIRS = 64  # among whose prompts the conformance check looks for two of one length


def examine(model: Looped | checkpoint.Checkpoint, experiment: str = "all", **options: Any) -> Results:
    """The command as a call, for a model in memory: `rlt.examine(model, "patch", prompts="pairs.csv")`."""
    if not isinstance(model, Looped | checkpoint.Checkpoint):
        raise ValueError(f"examine takes an rlt.Looped or an rlt.Checkpoint, not a {type(model).__name__}")
    name = getattr(model, "name", type(model).__name__)
    if torch.device(options.get("device", model.device)).type != model.device.type:
        raise ValueError(f"the model is on {model.device}; move it to {options['device']} first")
    options = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
    given = {"model": name, "experiment": experiment, "device": str(model.device), **options}
    return command(ExamineSettings.model_validate(given), model)


def command(settings: ExamineSettings, own: Looped | checkpoint.Checkpoint | None = None) -> Results:
    describe_device(settings.device)
    plugin = import_plugin(settings.plugin)
    subject = own or _from_plugin(settings) or _from_checkpoint(settings)
    pairs: Sequence[Pair] = read_pairs(settings.prompts) if settings.prompts else []
    model: Looped
    about = []
    if isinstance(subject, checkpoint.Checkpoint):
        model, name, held = subject.looped(), subject.name, [subject.model, subject.task]
        about = [] if pairs else [task_in_words(subject)]
        pairs = pairs or task_pairs(subject.task, settings.pairs, settings.seed)
    else:
        model, name, held = subject, settings.model, [subject.module, subject]
    if not pairs and settings.prompt is None:
        raise ValueError(f"{name} has no pairs of its own; give a file of them as prompts=FILE")
    texts = [text for pair in pairs[:CHECKED_PAIRS] for text in pair.prompts.values()]
    check_model(model, texts or [str(settings.prompt)])
    return run_suite("rlt", settings, settings, {name: model}, pairs, held=[*held, plugin], about=about)


def _plugin_models(file: str | None) -> dict[str, type[Looped]]:
    found = vars(sys.modules[Path(file).expanduser().resolve().stem]).values() if file else ()
    classes = [one for one in found if isinstance(one, type) and issubclass(one, Looped) and one is not Looped]
    return {vars(one).get("name", one.__name__): one for one in classes}


def _from_plugin(settings: ExamineSettings) -> Looped | None:
    if not (kind := _plugin_models(settings.plugin).get(settings.model)):
        return None
    try:
        inspect.signature(kind).bind(**settings.options)
    except TypeError as error:
        raise ValueError(f"{settings.model} is built from +options.NAME=VALUE, and those are wrong: {error}") from None
    with seeded_torch(settings.seed, "weights"):
        model = kind(**settings.options)
    model.module.to(settings.device)
    return model


def _from_checkpoint(settings: ExamineSettings) -> checkpoint.Checkpoint:
    if (known := _plugin_models(settings.plugin)) and not Path(settings.model).expanduser().exists():
        raise ValueError(f"{settings.plugin} has no model named {settings.model!r}; it has {', '.join(known)}")
    if settings.options:
        raise ValueError(f"options are for the model of a plugin, and {settings.model} is not one")
    return checkpoint.load(settings.model, settings.device, settings.check_code)
