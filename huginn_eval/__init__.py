"""Does a depth-recurrent model carry its answer, or reread it? Huginn and its kin, with decoders as controls."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from huginn_eval.depth.model import DepthModel
    from huginn_eval.training.learner import DepthLearner, Registers
    from rlt.runs.results import Results


def load(
    source: str | Path = "small", dtype: Any = "float32", device: Any = "cpu", check_code: bool = True
) -> "DepthModel":
    """A model of any depth family, from a name such as `small` or `ouro`, a folder or a hub id."""
    from huginn_eval.loading import checkpoint

    return checkpoint.load(source, dtype, device, check_code)


def lightning(*overrides: str) -> tuple["DepthLearner", "Registers"]:
    """The two modules that `python -m huginn_eval.train` would fit with these overrides, for a Trainer of your own."""
    from huginn_eval.settings import TrainSettings
    from huginn_eval.training.learner import DepthLearner, Registers
    from rlt.cli import compose

    settings = compose("huginn_train", TrainSettings, *overrides)
    settings.require_no_trainer()
    return DepthLearner(settings), Registers(settings)


def evaluate(**options: Any) -> "Results":
    """`python -m huginn_eval` as a call, with the same options."""
    from huginn_eval import evaluation
    from huginn_eval.settings import EvalSettings

    return evaluation.evaluate(EvalSettings(**options))
