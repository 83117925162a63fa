import io
import json
import re
from dataclasses import replace

import pytest
import yaml
from PIL import Image
from toolz import get_in

import rlt
from coconut_eval import settings as coconut_settings
from coconut_eval.training import run as coconut_training
from huginn_eval import settings as huginn_settings
from huginn_eval.training import run as huginn_training
from rlt.reporting.sheet import Sheet
from rlt.runs import saved_view
from rlt.runs.results import select
from rlt.runs.tracking import Tracker, tracked
from tests.rlt.runs.mock_wandb import MockWandb


class MockViews(MockWandb):
    """Also keeps the views that it is sent."""

    def __init__(self):
        super().__init__()
        self.views = []

    def graphql(self, query, variables):
        if "upsertView(" not in query:
            return super().graphql(query, variables)
        self.views.append(variables)
        return {"upsertView": {"view": {"id": "view", "name": variables["name"]}, "inserted": True}}


@pytest.fixture
def server(monkeypatch, tmp_path):
    mock = MockViews()
    for name in ("WANDB_BASE_URL", "HTTPS_PROXY", "https_proxy"):  # so that no fallback leaves this machine
        monkeypatch.setenv(name, mock.url)
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    for name in ("WANDB_MODE", "WANDB_PROJECT", "WANDB_ENTITY"):
        monkeypatch.delenv(name, raising=False)
    yield mock
    mock.stop()


@pytest.fixture
def logged(untrained, swaps, command, monkeypatch, tmp_path):
    """The keys that W&B's own reader finds in an offline run, by kind.

    W&B takes seconds to start, so the results of five commands go into one of its runs.
    """
    picture = io.BytesIO()
    Image.new("RGB", (1, 1)).save(picture, "png")
    monkeypatch.setattr(Sheet, "render", lambda *_: {"png": picture.getvalue(), "svg": b""})
    monkeypatch.setattr(huginn_training, "TEST_PROGRAMS", 2)
    monkeypatch.setattr(coconut_training, "VALIDATION_PROBLEMS", 2)
    monkeypatch.chdir(tmp_path)
    small, quiet = {"width": 16, "heads": 2}, {"batch_size": 2, "logger": "none"}
    coconut = coconut_settings.TrainSettings(model=small | {"layers": 1}, stage_steps=[1, 1], **quiet)
    huginn = huginn_settings.TrainSettings(**small, steps=1, length=6, recurrences=1, **quiet)
    trainings = [untrained, coconut_training.train(coconut), huginn_training.train(huginn)]
    compared = rlt.run("compare", f"runs={untrained.folder}", "logger=none")
    points = [select(one.trials, kind="history")[0] | {"step": step} for step, one in enumerate(trainings)]
    for name in swaps.figures:
        (compared.folder / "figures" / f"{name}.png").write_bytes(picture.getvalue())
    joined = replace(
        compared,
        trials=points,
        summary=untrained.summary | swaps.summary,
        sections=[swaps.sections[0], compared.sections[0]],
    )
    config = yaml.safe_load((untrained.folder / "config.yaml").read_text())
    monkeypatch.setenv("WANDB_MODE", "offline")
    with tracked(Tracker(joined.folder, "rlt.train", "sweep", config)) as tracker:
        tracker.publish(joined)
    (path,) = joined.folder.glob("wandb/offline-run-*/*.wandb")
    inspected = command("wandb", "leet", "inspect", "--json", path.absolute())
    records = [json.loads(line) for line in inspected.stdout.splitlines()]
    history = {key for one in select(records, type="history") for key in one["history"]["item"]}
    summary = {key for one in select(records, type="summary") for key in one["summary"]["update"]}
    return {"history": history, "summary": summary, "config": select(records, type="run")[0]["run"]["config"]["update"]}


def is_logged(key, logged):
    """A panel's key, in any of the ways in which W&B spells one."""
    if key.startswith("config:"):
        return get_in(key.removeprefix("config:").replace(".value", "").split("."), logged["config"]) is not None
    if key.startswith(("figures/", "tables/")):
        return f"{key}.path" in logged["history"]
    name = re.sub(r"^summary(:|_metrics\.)", "", key)
    return name in logged["history" if name == key else "summary"]


def keys_of(panel):
    config = panel["config"]
    axes = [config[axis] for axis in ("xAxis", "yAxis") if axis in config]
    tables = re.findall(r'"val": "([^"]+)"', json.dumps(config))
    return [*config.get("metrics", []), *config.get("mediaKeys", []), *axes, *tables]


@pytest.mark.slow
def test_the_saved_view_names_only_keys_that_runs_log(logged, server):
    rlt.run("dashboard")
    spec = json.loads(server.views[0]["spec"])["section"]
    panels = [panel for section in spec["panelBankConfig"]["sections"] for panel in section["panels"]]
    assert [panel["viewType"] for panel in panels if not keys_of(panel)] == ["Run Comparer"]
    pinned = [key for key in spec["runSets"][0]["runFeed"]["columnPinned"] if not key.startswith("run:")]
    keys = [*pinned, *(key for panel in panels for key in keys_of(panel))]
    assert [key for key in keys if not is_logged(key, logged)] == []


def test_a_view_is_saved_where_runs_are_logged(server, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "loops")
    saved = rlt.run("dashboard", "name='My view'")
    (view,) = server.views
    assert (view["entityName"], view["projectName"], view["displayName"]) == ("team", "loops", "My view")
    assert saved.url == f"{server.url}/team/loops?nw={view['name'][3:-2]}"
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == ["Training", "Interventions", "Sweeps"]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [(None, "wandb login"), (403, "403"), ("stall", "within 0.2 seconds")])
def test_no_login_or_a_failing_server_gives_one_line(fault, reason, server, monkeypatch, capfd):
    server.fault = fault
    if fault is None:
        monkeypatch.delenv("WANDB_API_KEY")
    if fault == "stall":
        monkeypatch.setattr(saved_view, "SAVE_SECONDS", 0.2)
    with pytest.raises(ValueError, match=f"^W&B did not .*{reason}.*$"):
        rlt.run("dashboard")
    assert (server.views, *capfd.readouterr()) == ([], "", "")
