import multiprocessing
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _wandb_keeps_to_its_own_folder(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wandb"))
    os.environ.update(WANDB_DATA_DIR=folder, WANDB_CACHE_DIR=folder, WANDB_CONFIG_DIR=folder)


@pytest.fixture(scope="session")
def shared():
    """Outside data, kept beside the checkout. CI must have it."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{folder} is absent")
    return folder


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Run folders that the first release wrote, one for each command. Tests copy one before they change it."""
    folder = tmp_path_factory.mktemp("format1")
    with tarfile.open(ROOT / "tests" / "stored" / "format1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


class Checkout:
    """A copy of the project that a test may edit, and run in processes of their own."""

    def __init__(self, folder):
        self.folder = folder
        for part in ("rlt", "coconut_eval", "huginn_eval", "configs", "checkpoints"):
            shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("local"))

    def edit(self, file, old, new):
        text = (self.folder / file).read_text()
        assert old in text
        (self.folder / file).write_text(text.replace(old, new))

    def python(self, *arguments, env=None):
        env = os.environ | {"PYTHONPATH": str(self.folder)} | (env or {})
        line = [sys.executable, *map(str, arguments)]
        return subprocess.run(line, cwd=self.folder, env=env, capture_output=True, text=True, timeout=600)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout")


PRELOAD = [
    "rlt.training.loop",
    "rlt.training.job",
    "rlt.models.fused.function",
    "rlt.mechanism.intervention",
    "rlt.mechanism.programs.probing",
    "coconut_eval.evaluation",
    "coconut_eval.training.run",
    "huginn_eval.evaluation",
    "huginn_eval.training.run",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_svg",
    "numba",
]
FORKED = """
import os, runpy, signal, sys
os.environ.update(env)
os.chdir(cwd)
os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
sys.argv = line
runpy.run_module(line[0], run_name="__main__", alter_sys=True)
"""


@pytest.fixture
def forked(tmp_path, tmp_path_factory):
    """Starts a command as `command` does, from a server that has already made the imports. `log` has its stderr."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(PRELOAD)
    logs = tmp_path_factory.mktemp("logs")

    def start(module, *arguments, env=None, cwd=tmp_path):
        log = logs / f"{len(started)}.txt"
        names = {"line": [module, *map(str, arguments)], "env": os.environ | (env or {}), "cwd": cwd, "log": log}
        process = context.Process(target=exec, args=(FORKED, names))
        process.start()
        process.log = log
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def command(tmp_path):
    """Runs `python -m MODULE ARGUMENTS` in an empty folder; with `wait=False`, only starts it."""

    def run(module, *arguments, env=None, wait=True):
        line = [sys.executable, "-m", module, *map(str, arguments)]
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}), "text": True}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return (subprocess.run if wait else subprocess.Popen)(line, **options, **streams)

    return run
