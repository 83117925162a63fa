import csv
import errno
import os
import shlex
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import rlt
from rlt.cli import compose
from rlt.commands import COMMANDS
from rlt.runs import figures
from rlt.runs.files import write_atomically
from rlt.runs.overrides import literal, overrides
from rlt.runs.results import Report, Section
from rlt.runs.run import execute
from rlt.settings import RunSettings

TEXTS = ["<script>alert(1)</script>", "$x^$", "${x}", "=1+1", "Zoë [red]"]


class Noted(RunSettings):
    note: str = ""


def analyse(trials):
    figure = figures.lines([{"x": 1, "rate": 0.5, "text": row["text"]} for row in trials], "x", series="text")
    return Report(trials[0]["text"], trials[0]["text"], {}, [Section("s", "t", {"f": figure}, {"t": trials})], trials)


def toy(out, measure=lambda run: [{"kind": "toy", "text": text} for text in TEXTS], hashes=None, **options):
    settings = Noted(out=out and str(out), logger="none", **options)
    return execute("toy", settings, measure, analyse, label="toy", hashes=hashes)


def test_text_stays_text(tmp_path, capsys):
    toy(tmp_path, note="${x} =1+1").show()
    assert all(text in capsys.readouterr().out for text in TEXTS[-1:])
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert ">$x^$</text>" in (tmp_path / "figures" / "f.svg").read_text()
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["note"] == "${x} =1+1"
    cells = [row["text"] for row in csv.DictReader((tmp_path / "tables" / "t.csv").read_text().splitlines())]
    assert cells == [text.replace("=", "'=") for text in TEXTS]


def test_a_name_follows_from_the_config_and_the_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [toy(None), toy(None), toy(None, seed=1), toy(None, note="a"), toy(None, hashes={"weights": "b"})]
    assert runs[0].folder == runs[1].folder
    assert len({run.folder for run in runs}) == len(list((tmp_path / "outputs").iterdir())) == 4


def test_finished_stages_are_not_repeated(tmp_path):
    calls = []

    def stage(name):
        calls.append(name)
        if calls == ["a", "b"]:
            raise KeyboardInterrupt
        return [{"kind": "toy", "text": name}]

    def measure(run):
        return run.stage("a", lambda: stage("a")) + run.stage("b", lambda: stage("b"))

    with pytest.raises(KeyboardInterrupt):
        toy(tmp_path, measure)
    with pytest.raises(ValueError, match="another config"):
        toy(tmp_path, measure, note="changed")
    assert [row["text"] for row in toy(tmp_path, measure).trials] == ["a", "b"]
    assert calls == ["a", "b", "b"]


def test_two_runs_on_one_folder_and_a_strangers_folder_are_refused(tmp_path):
    with pytest.raises(ValueError, match="another process is using"):
        toy(tmp_path / "busy", lambda run: toy(tmp_path / "busy"))
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(ValueError, match=r"already holds results\.json"):
        toy(tmp_path)
    assert (tmp_path / "results.json").read_text() == "mine"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_the_old_file(code, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(code, os.strerror(code))

    write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=f"cannot write .*file: {os.strerror(code)}"):
        write_atomically(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_no_home_path_or_key_reaches_a_file(untrained, tmp_path, monkeypatch):
    home = tmp_path / "ada"
    shutil.copytree(untrained.folder, home / "model")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    rlt.run("evaluate", f"checkpoint={home / 'model'}", "lengths=[4]", "logger=none", f"out={home / 'run'}")
    content = b"".join(path.read_bytes() for path in (home / "run").rglob("*") if path.is_file())
    assert b"~/model" in content
    assert str(home).encode() not in content
    assert b"hf_secret" not in content


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("train", ["task=lookup", "task.options.keys=7", "model=gru", "curriculum=direct"]),
        ("train", ["task=s5", "training.learning_rate=1e-5"]),
        ("trace", [r"program='+3 \${x}, neg'", "value=0", "checkpoint='null'"]),
        ("evaluate", [r"checkpoint='C:\Users\new\model'", r"plugin='\\server\share\task.py'"]),
        ("evaluate", ["+keep.encoder_kv=3", "checkpoint='~/a b/é'"]),
        ("intervene", ["+extra_arms.mine={channels:[decoder_kv,encoder_kv]}", "arms=[]"]),
    ],
)
def test_the_recorded_command_gives_the_same_settings(name, options):
    settings = compose(name, COMMANDS[name][0], *options)
    line = shlex.join(overrides(settings.model_dump(mode="json")))
    assert compose(name, COMMANDS[name][0], *shlex.split(line)) == settings


@given(st.text("\\\\\"'${} a,é\n", min_size=1, max_size=8))
def test_any_text_comes_back_from_its_override(text):
    assert compose("trace", COMMANDS["trace"][0], f"program={literal(text)}").program == text


def test_a_report_is_rebuilt_from_its_trials_alone(swaps, tmp_path):
    shutil.copy(swaps.folder / "trials.jsonl", tmp_path)
    rlt.run("report", f"run={tmp_path}")
    for name in ("results.json", "report.html", "tables/differences.csv", "figures/positions.png"):
        assert (tmp_path / name).read_bytes() == (swaps.folder / name).read_bytes()
    lines = (tmp_path / "trials.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "trials.jsonl").write_text("".join(lines[:100]))
    with pytest.raises(ValueError, match="truncated"):
        rlt.run("report", f"run={tmp_path}")
