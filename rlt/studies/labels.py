"""What a study's runs are called. A label says what ran, which overrides may have made something else."""

from dataclasses import replace
from pathlib import Path

import yaml
from toolz import unique

from rlt.options import Architecture, Condition, TaskChoice
from rlt.runs.files import Row
from rlt.runs.results import Report

FAMILIES = ("rlt", "rlt0", "rlt2", "gru", "transformer")  # any other name for a model is the user's own


def labels_for(name: str, condition: Condition, training: Path | None) -> Row:
    """`training` is the folder of the condition's `rlt.train`, if it has one."""
    labels: Row = {"condition": name, "task": condition.task, "model": condition.model}
    if training is None:
        return labels
    config = yaml.safe_load((training / "config.yaml").read_bytes())
    model, task = Architecture(**config["model"]), TaskChoice(**config["task"])
    labels["as_published"] = (model, task) == (Architecture(), TaskChoice())
    family, declared = _family(model), condition.model.partition("_")[0]
    if task.name == condition.task and (family == declared or declared not in FAMILIES):
        return labels
    ran = f"{family} on {task.name}"
    return labels | {
        "condition": f"{ran} (in place of {name})",
        "task": task.name,
        "model": f"{family} (in place of {name})",
        "replaced_by": ran,
    }


def retitled(report: Report, trials: list[Row], study: str, extra: dict[str, str]) -> Report:
    """The report, saying first how its runs differ from those of the study whose name it has."""
    ran = " and ".join(unique(row["replaced_by"] for row in trials if "replaced_by" in row))
    changes = "; ".join(f"{module.replace('rlt_', 'rlt.')} {overrides}" for module, overrides in extra.items())
    finding = f"{report.finding} The study's commands were changed: {changes}." if changes else report.finding
    if not ran:
        return replace(report, finding=finding)
    opening = f"This ran {ran}, which is not what the {study} study runs."
    return replace(report, title=f"The {study} study's experiments, run with {ran}", finding=f"{opening} {finding}")


def _family(model: Architecture) -> str:
    if model.kind != "rlt":
        return model.kind
    return {0: "rlt0", 1: "rlt"}.get(model.feedback_interval, "rlt2")
