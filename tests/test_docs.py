"""The manual's examples run, and its commands and links exist."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import rlt
from rlt import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def commands(page):
    lines = "".join(blocks(page, "(?:ba)?sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[2:] for line in lines if re.match(r"python -m (?!benchmarks)", line)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not heading or heading in anchors(target), f"{file}#{heading}"
    for image in re.findall(r'<img src="(.*?)"', page.read_text()):
        assert (page.parent / image).exists(), image
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_every_command_has_valid_settings(page, monkeypatch):
    """Many take minutes or need weights from a hub, so this stops each where its work would begin."""
    checked = []
    monkeypatch.setattr(cli, "main", lambda name, schema, _: checked.append(cli.compose(name, schema, *overrides)))
    for module, *arguments in commands(page):
        swept = "-m" in arguments
        overrides = [one for one in arguments if not one.startswith(("-", "hydra"))]
        overrides = [
            re.sub(r"=(?:range\(\d+\)|(\w+),.*)$", lambda m: f"={m[1] or 0}", one) if swept else one
            for one in overrides
        ]
        monkeypatch.delitem(sys.modules, module if "." in module else f"{module}.__main__", raising=False)
        runpy.run_module(module, run_name="__main__")
    assert len(checked) == len(commands(page))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run_and_print_what_they_promise(page, command, tmp_path):
    """A block that starts with `# NAME.py` is a file. The others run in order, as the cells of a notebook would.

    Shell commands run only in the tutorials. A comment after a `print` is a line of the output.
    """
    cells = []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if name := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / name[1]).write_text(block)
        elif language == "python":
            cells.append(block)
        elif language == "sh" and page.name.startswith("tutorial"):
            cells.append(f"subprocess.run(['bash', '-ec', {block!r}], check=True, stdout=subprocess.DEVNULL)")
    script = "\n".join(["import subprocess", *cells])
    (tmp_path / "cells.py").write_text(script)
    done = command("cells", env={"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"})
    assert done.returncode == 0, done.stderr[-3000:]
    unread = iter(done.stdout.splitlines())  # so that each promise needs a line of its own, in order
    for promised in re.findall(r"^print\(.*\)  # (.*)$", script, re.MULTILINE):
        assert promised in unread, done.stdout


@pytest.mark.parametrize(
    ("row", "channels"),
    [
        ("Recipient, given the donor's output state", ["output_state"]),
        ("Recipient, given all else", ["decoder_kv", "encoder_memory", "encoder_kv"]),
    ],
)
def test_the_readmes_worked_pair(row, channels):
    model = rlt.load("register").looped()
    recipient = rlt.Rollout(model, torch.tensor([model.prompter.prompt("+3 neg +2")]))
    donor = rlt.Rollout(model, torch.tensor([model.prompter.prompt("+2 +2 +2")]))
    swapped = rlt.run_arm(recipient, [rlt.Write(rlt.Site(name, step=3)) for name in channels], donor=donor)
    (line,) = [line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith(f"| {row}")]
    assert line.endswith(f"| `+3 neg` | ? | `+2` | **{swapped.logits().argmax().item()}** |")


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(
        r"`((?:rlt|coconut_eval|huginn_eval|configs)/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text()
    )
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_every_page_and_the_citation_has_this_version():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == rlt.__version__


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for name in [*tracked, "checkpoints/local/model.safetensors"]:  # a user's own models must stay out
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes((ROOT / name).read_bytes() if name in tracked else b"")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "rlt",
        "coconut_eval",
        "huginn_eval",
    }
    assert not (site / "rlt" / "checkpoints" / "local").exists()
    modules = [name for name in tracked if re.match(r"(rlt|coconut_eval|huginn_eval)/.*\.py$", name)]
    assert [name for name in modules if not (site / name).exists()] == []
    # -S skips the path files that would find the checkout; the libraries are named by hand instead.
    libraries = next(path for path in sys.path if path.endswith("site-packages"))
    for line in (
        "rlt.train task=parity training.max_steps=5 lengths=[4] out=model",
        "rlt.intervene checkpoint=lookup lengths=[8] pairs=16 sweep=false",
        "coconut_eval experiment=conflict",
        "huginn_eval experiment=depth",
    ):
        arguments = [sys.executable, "-S", "-m", *line.split(), "logger=none"]
        done = subprocess.run(
            arguments, cwd=tmp_path, env={"PYTHONPATH": f"{site}:{libraries}"}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "report.html" in done.stdout
