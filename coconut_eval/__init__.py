"""Coconut and CODI, which feed their last hidden state back as their next input: the loop, a trainer and experiments.

>>> import coconut_eval
>>> question = "Each box holds 4 red and 9 blue pens. Ann buys 8 boxes. How many pens does Ann have?"
>>> coconut_eval.load("small").solve([question])[0].answer
'104'
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coconut_eval.evaluation import run
    from coconut_eval.loading.checkpoints import load
    from coconut_eval.training.run import lightning

__all__ = ["lightning", "load", "run"]
_HOMES = {"lightning": "training.run", "load": "loading.checkpoints", "run": "evaluation"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` loads neither torch nor transformers."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
