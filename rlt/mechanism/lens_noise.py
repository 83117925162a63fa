"""Whether a Jacobian lens is mostly noise, from two fits on separate halves of its prompts.

The lens is the mean of the two fits, and its error is about half of their difference. So where they differ by more than
the lens's own norm, the error is over half of that norm.
"""

from collections.abc import Sequence

from rlt.runs.files import Row
from rlt.runs.results import group

# By the distance between the two fits, over the norm of their mean.
VERDICTS = {1.0: "mostly noise", 0.5: "noisy"}


def sentence(lens: str, disagreements: Sequence[float], places: str, prompts: int) -> str | None:
    """For a finding, or None if the two fits agree well at each of the lens's `places`."""
    for limit, verdict in VERDICTS.items():
        if beyond := [value for value in disagreements if value > limit]:
            return (
                f"{lens} is {verdict} at {len(beyond)} of its {len(disagreements)} {places}: fits on the two halves "
                f"of its {prompts} prompts differ by up to {max(beyond):.2f} times its own size, so what it reads "
                "there is no firm evidence."
            )
    return None


def sentences(fits: Sequence[Row]) -> list[str]:
    """From the trials of `jacobians.Agreement`."""
    found = []
    for key, rows in group(fits, ["model"]):
        disagreements = [row["half_sample_disagreement"] for row in rows]
        lens = f"The Jacobian lens of \u201c{key['model']}\u201d"
        found.append(sentence(lens, disagreements, "steps", rows[0]["prompts"]))
    return [text for text in found if text]
