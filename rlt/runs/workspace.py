"""The panels of our W&B workspace, and the program that saves it. `saved_view` starts that in a process of its own."""

import json
import os
import sys
from typing import NoReturn

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from rlt.runs.mirror import Outcome, describe

CURVES = {
    "loss": "Training loss",
    "accuracy": "Validation accuracy",
    "length": "Longest length of the curriculum",
    "validation_exact": "Coconut: validation problems written exactly",
    "accuracy_at_one_recurrence": "Huginn: validation accuracy at one recurrence",
}
ARMS = ("identity", "output_state", "decoder_kv", "encoder_memory", "all_channels")


def sections() -> list[workspaces.Section]:
    """Only training curves are averaged. A mean of donor rates would include models below the required accuracy."""
    training = [panels.LinePlot(title=title, y=[key]) for key, title in CURVES.items()]
    interventions = [
        panels.BarPlot(
            title="Donor answers by arm (no conclusion where passed_gate is false)",
            metrics=[panels.SummaryMetric(f"donor_rate/{arm}") for arm in ARMS],
            range_x=(0, 1),
        ),
        panels.BarPlot(title="Baseline accuracy", metrics=[panels.SummaryMetric("baseline_accuracy")], range_x=(0, 1)),
        panels.MediaBrowser(title="Whose answer comes out", media_keys=["figures/interventions"]),
        panels.WeavePanelSummaryTable(table_name="tables/interventions"),
    ]
    over_seeds = [
        panels.LinePlot(
            title=f"{CURVES[key]}: mean and range over seeds",
            y=[key],
            aggregate=True,
            groupby=panels.Metric("Group"),
            groupby_aggfunc="mean",
            groupby_rangefunc="minmax",
        )
        for key in ("loss", "accuracy")
    ]
    sweeps = [
        *over_seeds,
        panels.ScatterPlot(
            title="Steps trained, by learning rate",
            x=panels.Config("training.learning_rate"),
            y=panels.SummaryMetric("steps"),
            log_x=True,
        ),
        panels.RunComparer(diff_only=True),
        panels.MediaBrowser(title="rlt.compare", media_keys=["figures/comparison"]),
        panels.WeavePanelSummaryTable(table_name="tables/comparison"),
    ]
    named: dict[str, list] = {"Training": training, "Interventions": interventions, "Sweeps": sweeps}
    return [workspaces.Section(name=name, panels=members, is_open=True) for name, members in named.items()]


def main() -> NoReturn:
    """Save the view that `argv[1]` names, and print an `Outcome` as a line of JSON."""
    try:
        outcome = Outcome(url=_save(**json.loads(sys.argv[1])))
    except Exception as error:  # W&B's failures have no common type, and each one is reported
        outcome = Outcome(problem=describe(error))
    print(f"\n{json.dumps(outcome)}", flush=True)
    os._exit(0)  # W&B's exit hook would wait for the server without a limit


def _save(name: str, project: str, entity: str | None) -> str:
    if (mode := wandb.setup().settings.mode) not in ("online", "shared"):
        raise ValueError(f"a workspace lives on the server, and W&B's mode is {mode}")
    api = wandb.Api()
    entity = entity or api.settings["entity"] or api.default_entity
    if not entity:
        raise ValueError("your login has no default entity; give one with entity=")
    pinned = workspaces.RunsetSettings(pinned_columns=["summary:passed_gate", "summary:finding"])
    view = workspaces.Workspace(entity=entity, project=project, name=name, sections=sections(), runset_settings=pinned)
    return view.save().url
