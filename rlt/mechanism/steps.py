"""How reports number steps: from 1, so that a number is also how many have run, and 0 is before the first.

Slots have names instead, as in the published study. Slot 1 is the first, and it is fed back after 0 steps. A loop over
tokens counts from the end of the prompt, since that is where prompts of unequal length align.
"""

from collections.abc import Sequence

from rlt.reporting.glossary import counted
from rlt.runs.files import Row


def swap_axis(plan: Row) -> str:
    """The column that says where a swap was made."""
    return "remaining" if plan["over"] == "tokens" else "step"


def swap_label(plan: Row) -> str:
    if plan["over"] == "tokens":
        return "tokens read after the swap"
    return "steps run before the swap" if plan["over"] == "slots" else f"{plan['step_name']}s run before the swap"


def in_words(swap: Row, plan: Row) -> str:
    """Where a trial's or a table row's swap was made."""
    if plan["over"] == "tokens":
        return f"with {counted(swap['remaining'], 'token')} left to read"
    if plan["over"] == "slots":
        return f"after {counted(swap['step'], 'step')}, as slot {swap['step'] + 1} is fed back"
    return f"after {swap['step']} of {counted(swap['step'] + swap['remaining'], plan['step_name'])}"


def with_steps_run(readings: Sequence[Row], plan: Row) -> list[Row]:
    """The rows of a lens or a probe, whose `step` is a place among the states that were read, with a column `run`."""
    if plan["over"] != "tokens":
        return [row | {"run": row["step"] + 1} for row in readings]
    last = max(row["step"] for row in readings)
    return [row | {"run": row["step"] - last} for row in readings]


def reading_label(plan: Row) -> str:
    """For the column `run`."""
    labels = {"tokens": "tokens from the prompt's end", "slots": "slot", "depth": f"{plan['step_name']}s run"}
    return labels[plan["over"]]


def reading_in_words(run: int, plan: Row) -> str:
    if plan["over"] == "tokens":
        return f"{counted(-run, 'token')} before the prompt's end" if run else "at the prompt's end"
    return f"at slot {run}" if plan["over"] == "slots" else f"after {counted(run, plan['step_name'])}"
