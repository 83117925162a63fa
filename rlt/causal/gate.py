"""The one capability gate: no conclusion is drawn about a model that solves too few of its prompts."""

from rlt.causal.rates import in_words
from rlt.runs.files import Row
from rlt.runs.results import percent


def gate_failure(model: str, accuracy: Row, gate: float, prompts: str = "its prompts") -> str | None:
    """The finding for a model whose accuracy on its clean runs is below the gate, or None for one that passes."""
    if accuracy["total"] and accuracy["rate"] >= gate:
        return None
    return (
        f"{model} fails the capability gate of {percent(gate)}: it solves {in_words(accuracy)} of {prompts}, so no "
        "conclusion is drawn. The tables still hold what was measured, and gate= sets another limit."
    )
