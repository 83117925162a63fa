"""Every cell of the manual's table of experiments, and the example of a user's own model."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import transformers

import coconut_eval
import huginn_eval
import rlt
from rlt.checkpoint import build
from rlt.mechanism.settings import Experiment
from rlt.paths import shipped
from rlt.seeding import seeded_torch
from rlt.tasks import Register
from tests.readability import unexplained

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples" / "looped_transformer.py"
REASONS = {"nothing reread": "no channel that is reread", "nothing carried": "no carried channel"}
TABLES = {
    **dict.fromkeys(("swap", "injection", "state"), "interventions"),
    **{"depth": "depth", "patch": "patch", "probe": "probes", "lens": "lens", "edit": "edits"},
    **{"subspace": "subspaces", "look": "look"},
}
SMALL = {
    "lens": {"prompts": 2, "sites": 1, "strengths": [1]},
    "subspace": {"ranks": [2], "descent": 2},
    "attenuation": [0.5],
    "draws": 2,
}


def documented_table():
    text = (ROOT / "docs" / "experiments.md").read_text()
    header, _, *rows = (
        re.search(r"^\| `experiment=` \| RLT .*?\n\n", text, re.DOTALL | re.MULTILINE)[0].strip().split("\n")
    )
    models = header.strip("| ").split(" | ")[1:]
    cells = [row.strip("| ").split(" | ") for row in rows]
    return {model: {row[0].strip("`"): row[column] for row in cells} for column, model in enumerate(models, 1)}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "vocab_size": 16}
    with seeded_torch(0):
        config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = shipped("checkpoints") / "huginn_small" / "tokenizer.json"
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(words)).save_pretrained(folder)
    return str(folder)


def pairs_file(path, pairs):
    splits = ["calibration", "calibration", "validation", "test", "test"]
    columns = ("recipient", "recipient_answer", "donor", "donor_answer", "split")
    path.write_text(
        "\n".join(
            json.dumps(dict(zip(columns, (*pair, split), strict=True)))
            for pair, split in zip(pairs, splits, strict=True)
        )
    )
    return str(path)


def programs():
    moves = [("+1", 1), ("+2", 2), ("+3", 3), ("+4", 4), ("+4 +1", 0)]
    return [(f"+1 {text}", str((1 + value) % 5), f"+2 {text}", str((2 + value) % 5)) for text, value in moves]


def stories():
    told = "Each box holds {} red and 2 blue pens. Ann buys {} boxes. How many pens does Ann have?"
    return [(told.format(4, boxes), str(6 * boxes), told.format(5, boxes), str(7 * boxes)) for boxes in range(2, 7)]


def runner(model, decoder):
    """The way in which a user runs an experiment on this model."""
    if model == "Coconut":
        return lambda experiment, **options: coconut_eval.run(experiment, **options)
    if model in ("Huginn", "Decoder", "Looped decoder"):
        which = {"Huginn": {"recurrences": 3}, "Decoder": {"model": decoder}}
        looped = {"model": decoder, "loop": {"repeats": 2, "layers": [1, 1]}}
        return lambda experiment, **options: huginn_eval.evaluate(
            experiment=experiment, **which.get(model, looped), **options
        )
    with seeded_torch(0):
        network = build(rlt.Architecture(kind=model.lower(), width=16, heads=2), Register())
    return lambda experiment, **options: rlt.examine(rlt.Checkpoint(network, Register()), experiment, **options)


@pytest.mark.slow
@pytest.mark.parametrize("model", documented_table())
def test_every_experiment_runs_or_is_refused_as_the_manual_says(model, decoder, tmp_path, monkeypatch):
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    cells, run = documented_table()[model], runner(model, decoder)
    assert set(cells) == set(get_args(Experiment))
    pairs = stories() if model == "Coconut" else programs()
    common = {"prompts": pairs_file(tmp_path / "pairs.jsonl", pairs), "logger": "none"}
    for experiment, cell in cells.items():
        options = common | {"out": str(tmp_path / experiment)} | ({} if model == "Coconut" else SMALL)
        options |= {"prompt": pairs[0][0]} if experiment == "look" else {}
        if cell != "yes":
            with pytest.raises(ValueError, match=REASONS[cell]):
                run(experiment, **options)
            continue
        results = run(experiment, **options)
        tables = results.tables
        assert not unexplained(results), experiment
        assert tables[TABLES[experiment]], experiment
        assert ("heads" in tables) == (experiment == "patch" and model != "GRU")


def test_the_examples_adapter_is_short():
    adapter = re.search(r"# The adapter begins.\n(.*)# The adapter ends", EXAMPLE.read_text(), re.DOTALL)[1]
    assert "class Adapter" in adapter and len(adapter.strip().splitlines()) <= 40
    assert runpy.run_path(str(EXAMPLE))["follow"](["ab", "bc", "ac", "ab", "bc"])[-1] == "c"


@pytest.mark.slow
def test_the_example_runs_as_its_docstring_says(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, check=True)
    done = command("rlt", f"plugin={EXAMPLE}", "model=looped", "prompts=pairs.csv", "experiment=patch", "out=run")
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "run" / "results.json").read_text())["summary"]
    assert summary["passed_gate"] and summary["heads"]["looped"]["heads"]
    assert rlt.run("report", f"run={tmp_path / 'run'}").summary["heads"] == summary["heads"]
