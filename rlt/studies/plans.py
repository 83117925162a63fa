"""What a study will run: each condition's commands and settings, and the hashes of the code and data that they use."""

import hashlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from rlt import cli, commands
from rlt.checkpoint import model_class
from rlt.data.text_files import read_tokenizer
from rlt.options import FILE_TASKS, Condition, Study, StudySettings, TrainSettings, file_names
from rlt.paths import shipped
from rlt.plugins import import_plugin
from rlt.runs import live
from rlt.runs.overrides import literal
from rlt.runs.provenance import digest
from rlt.runs.source import source_hash
from rlt.settings import Settings
from rlt.tasks import Task, make_task

MODEL_OPTION = {"rlt": "model", "huginn_eval": "model"}  # every other command takes checkpoint=


def chosen_conditions(plan: Study) -> dict[str, Condition]:
    """Those that `only` names, or all. A name in `only` or `extra` that the study lacks is refused."""
    if not plan.conditions:
        raise ValueError(f"the {plan.name} study has no conditions")
    if unknown := [name for name in plan.only if name not in plan.conditions]:
        raise ValueError(f"the {plan.name} study has no condition {unknown[0]!r}; it has {', '.join(plan.conditions)}")
    used = {line.split()[0].replace(".", "_") for one in plan.conditions.values() for line in one.commands}
    if unknown := [name for name in plan.extra if name not in used]:
        raise ValueError(f"study.extra names {unknown[0]!r}, but the study runs {', '.join(sorted(used))}")
    return {name: one for name, one in plan.conditions.items() if not plan.only or name in plan.only}


def own_command(module: str) -> str | None:
    """The name under which `rlt.run` knows this module; None for a command of another package."""
    name = module.removeprefix("rlt.")
    return name if name != module and name in commands.COMMANDS else None


def planned_settings(condition: Condition, settings: StudySettings) -> list[Settings]:
    """The settings of our own commands. This also finds a mistake in the last one before the first has run."""
    planned = []
    for module, overrides in command_lines(condition, settings):
        if name := own_command(module):
            schema, _ = commands.COMMANDS[name]
            planned.append(cli.compose(name, schema, *overrides))
    return planned


def trained_classes(planned: list[Settings]) -> list[tuple[type, Task | None]]:
    """The class of each model that these commands train, with its task unless that comes from files."""
    trainings = [settings for settings in planned if isinstance(settings, TrainSettings)]
    return [(model_class(one.model.kind), _task_of(one)) for one in trainings]


def _task_of(training: TrainSettings) -> Task | None:
    return None if training.task.name in FILE_TASKS else make_task(training.task.name, training.task.options)


def data_hashes(planned: list[Settings]) -> list[str]:
    """Of the files that these commands read, so that a study is never reopened after one has changed."""
    named = [getattr(one, option, None) for one in planned for option in ("data", "validation", "test")]
    hashes = []
    for name in sorted({name for files in named for name in file_names(files)}):
        if not (path := Path(name).expanduser()).is_file():
            raise ValueError(f"there is no file {name}")
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    tokenizers = {getattr(one, "tokenizer", None) or "characters" for one in planned}
    return hashes + [digest(read_tokenizer(name)) for name in sorted(tokenizers - {"characters", "words"})]


def code_hash(planned: list[Settings]) -> str | None:
    """What must stay the same, in every process, while a condition runs.

    A user's own task may fill a cache as it runs, so it counts by its files and not by what it holds in memory.
    """
    plugins = [import_plugin(getattr(settings, "plugin", None)) for settings in planned]
    configs = [path.read_bytes() for path in sorted(shipped("configs").rglob("*.yaml"))]
    ours = [
        (kind, task) for kind, task in trained_classes(planned) if not task or type(task).__module__.startswith("rlt.")
    ]
    return live.describe(source_hash(), configs, plugins, None if any(plugins) else ours)


def command_lines(condition: Condition, settings: StudySettings) -> Iterator[tuple[str, list[str]]]:
    for index, line in enumerate(condition.commands):
        module, *overrides = shlex.split(line)
        overrides += shlex.split(settings.study.extra.get(module.replace(".", "_"), ""))
        for key in (override.partition("=")[0].lstrip("+") for override in overrides):
            if key in ("seed", "out") or (key == MODEL_OPTION.get(module, "checkpoint") and index):
                raise ValueError(f"a study sets {key}= for each run of {module} itself, so it cannot be given")
        name = own_command(module)
        if settings.data and name and "data" in commands.COMMANDS[name][0].model_fields:
            overrides.insert(0, f"data={literal(list(file_names(settings.data)))}")  # first, so that its own wins
        yield module, overrides
