"""The required accuracy, set by `gate=`: no conclusion is drawn about a model that solves too few of its prompts."""

from rlt.causal.rates import in_words
from rlt.runs.files import Row
from rlt.runs.results import percent


def gate_failure(model: str, accuracy: Row, gate: float, prompts: str = "its prompts") -> str | None:
    """The finding for a model that solves too few of its clean runs, or None for one that solves enough."""
    if accuracy["total"] and accuracy["rate"] >= gate:
        return None
    return (
        f"{model} falls short of the required accuracy of {percent(gate)}: it solves {in_words(accuracy)} of "
        f"{prompts}, so no conclusion is drawn. The tables still hold what was measured, and the option gate= sets "
        "another limit."
    )
