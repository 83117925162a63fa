"""What the first release stored still opens whole, and today's commands give its counts.

The archives in `stored` stay as they are. A later format adds its own, and migrates these.
"""

import json
import shlex
import shutil
import tarfile
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch

import coconut_eval
import huginn_eval
import rlt
from huginn_eval.settings import TrainSettings
from huginn_eval.training.learner import Registers, correct
from rlt.causal.lenses import LensFit
from rlt.runs.results import select
from tests.readability import require_readable

RUNS = [
    *(f"rlt_{name}" for name in ("train", "evaluate", "intervene", "probe", "trace", "study")),
    *(f"{package}_{name}" for package in ("coconut", "huginn") for name in ("train", "eval", "matched")),
]
GOLDENS = [
    *(f"rlt_{name}" for name in ("evaluate", "intervene", "intervene_gru", "intervene_lookup", "probe", "trace")),
    *("coconut_eval", "huginn_eval"),
]


def trials(folder, kind):
    return select(map(json.loads, (folder / "trials.jsonl").read_text().splitlines()), kind=kind)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_rebuilds(name, stored, tmp_path):
    folder = shutil.copytree(stored / name, tmp_path / name)
    old = json.loads((folder / "results.json").read_text())
    rebuilt = rlt.run("report", f"run={folder}")
    require_readable(rebuilt)
    assert rebuilt.provenance == old["provenance"]
    assert rebuilt.tables.keys() >= old["tables"].keys()
    for table, rows in old["tables"].items():
        if table.endswith("differences"):  # their intervals are now score intervals
            rows = [row | {"low": ANY, "high": ANY} for row in rows]
            assert rebuilt.tables[table] == rows
            continue
        assert rebuilt.tables[table] == [pytest.approx(row) for row in rows], table


def test_an_rlt_and_its_lens_open(stored):
    subject = rlt.load(stored / "rlt_train")
    answers = subject.answer(subject.task.draw(16, 4, 0, "test"))
    assert list(map(str, answers)) == [row["answer"] for row in trials(stored / "rlt_train", "program")]
    assert LensFit.load(stored / "rlt_probe/lens.safetensors", subject.hashes["weights"]).mean.shape == (6, 16, 16)


def test_a_coconut_and_its_lenses_open(stored, tmp_path):
    rows = trials(stored / "coconut_train", "validation")[:16]
    solutions = coconut_eval.load(stored / "coconut_train").solve([row["question"] for row in rows])
    assert [solution.answer for solution in solutions] == [row["answer"] for row in rows]
    lens = {"first": 2, "most": 4, "fits": [str(stored / "coconut_eval")]}
    coconut_eval.run(
        "lens", checkpoint=str(stored / "coconut_train"), pairs=4, lens=lens, logger="none", out=str(tmp_path)
    )
    for path in (stored / "coconut_eval/lenses").iterdir():
        assert (tmp_path / "lenses" / path.name).read_bytes() == path.read_bytes()


@torch.no_grad()
def test_a_huginn_opens(stored):
    (row,) = select(trials(stored / "huginn_train", "test"), recurrences=8)
    batch = Registers(TrainSettings(width=16, heads=2)).draw("test", len(row["correct"]))
    assert correct(huginn_eval.load(stored / "huginn_train"), batch, 8).tolist() == row["correct"]


@pytest.mark.slow
@pytest.mark.parametrize("name", GOLDENS)
def test_the_documented_commands_give_the_stored_counts(name, command, tmp_path):
    """Rounding differs among CPUs and may tip a near tie, so a few counts may be off by one or two."""
    with tarfile.open(Path(__file__).parent / "stored" / "goldens.tar.xz") as archive:
        golden = json.load(archive.extractfile(f"{name}/results.json"))
    done = command(*shlex.split(golden["provenance"]["command"])[2:], "logger=none", "out=run")
    assert done.returncode == 0, done.stderr
    tables, gaps = json.loads((tmp_path / "run/results.json").read_text())["tables"], []
    golden["tables"].pop("checks", None)  # it has no counts, and a run now checks more
    for table, rows in golden["tables"].items():
        for old, new in zip(rows, tables[table], strict=True):
            if "count" in old and old.get("lens") != "shuffled":  # a fit to noise follows the rounding
                assert new["total"] == old["total"]
                gap = abs(new["count"] - old["count"])
                if (old.get("lens"), old.get("channel")) == ("probe", "encoder_state") and old["low"] < 0.25:
                    # So does a probe at chance. The release itself is 3 of 512 off its stored counts on some CPUs.
                    assert gap <= old["total"] / 100
                else:
                    gaps.append(gap)
    assert max(gaps) <= 2 or sum(map(bool, gaps)) <= len(gaps) / 100
