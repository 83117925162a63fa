"""A lab for what travels around the loop of a looped model. Each name is imported when first used."""

import pkgutil
from typing import Any

from rlt import paths as paths  # it notes what the source is, before any of that is imported

__version__ = "0.2.0"

_HOMES = {
    "RLT": "rlt.models.rlt",
    "Transformer": "rlt.models.controls",
    "GRU": "rlt.models.controls",
    "Recurrent": "rlt.models.recurrent",
    "Architecture": "rlt.options",
    "plain": "rlt.backend",
    "Task": "rlt.tasks",
    "Checkpoint": "rlt.checkpoint",
    "load": "rlt.checkpoint",
    "run": "rlt.commands",
    "lightning": "rlt.training.building",
    "TaskLearner": "rlt.training.learner",
    "CurriculumData": "rlt.training.curriculum",
    **dict.fromkeys(("ExampleLearner", "ExampleData"), "rlt.training.files.example_batches"),
    "FileLearner": "rlt.training.files.learner",
    "TextData": "rlt.training.files.text_batches",
    "examine": "rlt.examination",
    **dict.fromkeys(("Looped", "Channel", "Activation"), "rlt.engine.looped"),
    **dict.fromkeys(("Prompter", "Words", "Tokenized"), "rlt.engine.prompters"),
    **dict.fromkeys(("Site", "Write", "Noise"), "rlt.engine.arms"),
    **dict.fromkeys(("Rollout", "run_arm"), "rlt.engine.rollouts"),
    "Sweep": "rlt.engine.sweeps",
    "attention_weights": "rlt.engine.attention",
    "check_model": "rlt.engine.conformance",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlt' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")
