"""A finding says no more than its trials show."""

import pytest
import torch

import rlt
from rlt.mechanism.programs.probing import probe
from rlt.options import ProbeSettings
from rlt.runs.results import select
from rlt.tasks import Register

SMALL_PROBE = {
    "channels": ["output_state"],
    "length": 6,
    "fit_programs": 64,
    "programs": 32,
    "lens_programs": 4,
    "ranks": [2],
    "subspace_steps": 2,
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: rlt.run(*arguments, "logger=none")


@pytest.mark.parametrize(
    ("option", "claim", "unsaid"),
    [
        ("pairs=5", "too few jointly correct pairs", "moves most"),
        ("arms=[decoder_kv]", "decoder_kv does not move most answers", "output_state"),
        ("arms=[]", "no arm was tested", "moves most"),
    ],
)
def test_what_no_carrier_means(option, claim, unsaid, run):
    results = run("intervene", "lengths=[16]", "sweep=false", "controls=false", option)
    assert results.summary["carrier"] is None
    assert claim in results.finding
    assert unsaid not in results.finding


def test_a_repeated_program_or_pair_counts_once(run):
    results = run("probe", "checkpoint=parity", "length=4", "ranks=[]")
    assert {row["total"] for row in results.tables["probes"]} == {6}
    results = run("intervene", "checkpoint=parity", "lengths=[2]", "sweep=false")
    assert {row["total"] for row in select(results.tables["interventions"], subset="all")} == {4}


def test_probes_and_lenses_run_in_inference_mode(tmp_path):
    outside = probe(ProbeSettings(**SMALL_PROBE, logger="none", out=str(tmp_path / "outside")))
    with torch.inference_mode():
        inside = probe(ProbeSettings(**SMALL_PROBE, logger="none", out=str(tmp_path / "inside")))
        own = rlt.RLT()
        own.load_state_dict(rlt.load("register").model.state_dict())
        made_inside = probe(
            ProbeSettings(**SMALL_PROBE, logger="none", out=str(tmp_path / "own")), rlt.Checkpoint(own, Register())
        )
    assert outside.tables == inside.tables == made_inside.tables
