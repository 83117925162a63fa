"""Whole processes: messages, imports, signals, sweeps and DDP."""

import json
import signal
import socket
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

import rlt
from rlt.commands import COMMANDS


def imported(command, *arguments):
    done = command(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.rsplit("|", 1)[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("module", [f"rlt.{name}" for name in COMMANDS])
def test_help_loads_nothing_heavy(module, command):
    modules = imported(command, module, "--help")
    assert "hydra" in modules
    assert not modules & {"torch", "lightning", "transformers"}


def test_evaluation_loads_no_lightning(command):
    modules = imported(command, "rlt.evaluate", "lengths=[4]", "logger=none")
    assert "torch" in modules
    assert not modules & {"lightning", "transformers", "wandb"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("sed=1", "'sed'"),
        ("+sed=1", "there is no option sed"),
        ("model=lstm", "Could not find 'model/lstm'"),
        ("model.width=63", "width 63 does not divide into 4 heads"),
        ("training.learning_rate=nan", "training.learning_rate=nan"),
        ("curriculum.start=99", "shortest <= start <= longest"),
        ("lengths=[é", "needs quotes inside the shell"),
        ("lengths=[]", "give at least one length"),
        ("lengths=[16385]", "error: lengths.0=16385: Input should be less than or equal to 16384\n"),
        ("seed=${nothing}", "nothing"),
        ("seed=-1", "seed=-1: Input should be greater than or equal to 0"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(option, message, command, tmp_path):
    done = command("rlt.train", option)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def wait_for(condition, is_running):
    deadline = time.monotonic() + 300
    while not condition():
        assert is_running()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ended(process, code=0):
    """What a forked command wrote to standard error."""
    process.join(300)
    errors = process.log.read_text()
    assert process.exitcode == code, errors
    assert "Traceback" not in errors
    return errors


@pytest.mark.slow
def test_signals_leave_a_run_that_resumes_bit_for_bit(tiny, forked, tmp_path):
    options = (*tiny, "training.max_steps=300", "training.gate=1", "curriculum.promote_at=0.3")
    ended(forked("rlt.train", *options, "out=whole"))
    options, checkpoint = (*options, "logger=wandb", "out=cut"), tmp_path / "cut" / "work" / "checkpoint.pt"

    def saved():
        return checkpoint.exists() and checkpoint.stat().st_mtime_ns

    for sent, code in ((signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before, process = saved(), forked("rlt.train", *options)
        wait_for(lambda before=before: saved() != before, process.is_alive)
        psutil.Process(process.pid).send_signal(sent)
        ended(process, code)
    errors = ended(forked("rlt.train", *options))
    assert "resumed" in errors
    assert "length=" in errors
    for name in ("model.safetensors", "tables/history.csv", "tables/accuracy.csv"):
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [[], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]], ids=str
)
def test_a_sweep_gives_separate_runs_in_one_group(launcher, tiny, untrained, command, tmp_path):
    done = command("rlt.train", "-m", "seed=0,1,2", *tiny, "logger=wandb", *launcher, env={"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    folders = sorted((tmp_path / "checkpoints" / "local").iterdir())
    models = [(folder / "model.safetensors").read_bytes() for folder in folders]
    assert len(set(models)) == 3
    assert models[0] == (untrained.folder / "model.safetensors").read_bytes()
    records = [json.loads((folder / "trials.jsonl").read_text().splitlines()[-1]) for folder in folders]
    assert len({record["sweep"] for record in records}) == 1
    assert [len(list(folder.glob("wandb/offline-run-*"))) for folder in folders] == [1, 1, 1]


@pytest.mark.slow
def test_two_processes_match_one_on_the_joined_batch(tiny, untrained, forked, tmp_path):
    """Had both seen the same half of each batch, the result would be that of the halved batch."""
    assert "lightning/pytorch" not in ended(forked("rlt.train", *tiny, "training.processes=2", "out=two"))
    halved = rlt.run("train", *tiny, "training.batch_size=8", f"out={tmp_path / 'half'}")
    two, one, half = (
        rlt.load(folder).model.state_dict() for folder in (tmp_path / "two", untrained.folder, halved.folder)
    )
    torch.testing.assert_close(two, one, rtol=0, atol=1e-4)
    assert (two["head"] - half["head"]).abs().max() > 1e-3  # ten times the tolerance above


def loopback():
    """Where the nodes of a test meet."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": interface}


@pytest.mark.slow
def test_two_nodes_under_torchrun_match_one_process_and_only_the_first_writes(tiny, untrained, command, tmp_path):
    env = loopback()
    torchrun = ("torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={env['MASTER_PORT']}")
    options = (*tiny, "+trainer.num_nodes=2", "training.batch_size=8", "+trainer.accumulate_grad_batches=2")
    options += ("logger=csv", "training.keep_every=20")
    nodes = [
        command(*torchrun, f"--node-rank={rank}", "-m", "rlt.train", *options, f"out=node{rank}", env=env, wait=False)
        for rank in range(2)
    ]
    try:
        for node in nodes:
            _, errors = node.communicate(timeout=300)
            assert node.returncode == 0, errors
    finally:
        for node in nodes:
            node.terminate()
    assert [path.name for path in tmp_path.iterdir()] == ["node0"]
    two, one = (load_file(folder / "model.safetensors") for folder in (tmp_path / "node0", untrained.folder))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-4)
    history = json.loads((tmp_path / "node0/results.json").read_text())["tables"]["history"]
    assert history == [pytest.approx(row, rel=1e-3) for row in untrained.tables["history"]]


@pytest.mark.slow
def test_two_slurm_nodes_resume_together_and_match_one_process(forked, tmp_path):
    """Coconut's rows differ in their number of targets, so a mean of each node's mean would not match."""
    options = ("model.width=16", "model.layers=1", "stage_steps=[10,10]", "batch_size=4", "validate_every=5")
    options += ("learning_rate=0.02", "logger=none")

    def srun(*folders):
        job = loopback() | {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NNODES": "2"}
        job |= {"SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0"}
        places = [job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank} for rank in "01"]
        return [
            forked("coconut_eval.train", *options, "+trainer.num_nodes=2", f"out={folder}", env=place)
            for folder, place in zip(folders, places, strict=True)
        ]

    nodes = srun("two", "two")
    wait_for((tmp_path / "two/work/checkpoint.pt").exists, nodes[0].is_alive)
    for node in nodes:
        node.kill()
        node.join()
    for node in srun("two", "unshared"):
        assert "differ in their step to resume from" in ended(node, 1)
    first, _ = map(ended, srun("two", "two"))
    assert "resumed" in first
    first, _ = map(ended, srun("two", "two"))
    assert "already finished" in first
    ended(forked("coconut_eval.train", *options, "out=one"))
    two, one = (json.loads((tmp_path / name / "results.json").read_text())["tables"] for name in ("two", "one"))
    assert two["history"] == [pytest.approx(row, rel=1e-3) for row in one["history"]]


@pytest.mark.slow
def test_our_command_imports_lightning_without_transformers(tiny, command):
    modules = imported(command, "rlt.train", *tiny, "model=gru", "training.max_steps=1")
    assert "lightning.pytorch" in modules
    assert not modules & {"transformers", "scipy.signal"}


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_preempted_job_is_requeued_and_resumes(processes, tiny, command, tmp_path):
    """SLURM preempts with SIGTERM, and submitit requeues on the SIGUSR2 that follows."""
    options = (*tiny, "training.max_steps=150", "training.gate=1", f"training.processes={processes}")
    launcher = ("hydra/launcher=submitit_local", "hydra.launcher.timeout_min=60")
    sweep = command("rlt.train", "-m", *options, *launcher, wait=False, env={"OMP_NUM_THREADS": "1"})

    def saved():
        return [path.stat().st_mtime_ns for path in tmp_path.glob("checkpoints/local/*/work/checkpoint.pt")]

    wait_for(saved, lambda: sweep.poll() is None)
    (job,) = [one for one in psutil.Process(sweep.pid).children(True) if "submitit.core._submit" in one.cmdline()]
    for process in (job, *job.children()):
        process.send_signal(signal.SIGTERM)
    for _ in range(2):
        before = saved()
        wait_for(lambda before=before: saved() != before, lambda: sweep.poll() is None)
    for process in (job, *job.children()):
        process.send_signal(signal.SIGUSR2)
    _, errors = sweep.communicate(timeout=300)
    assert sweep.returncode == 0, errors
    logs = "".join(path.read_text() for path in tmp_path.glob("outputs/sweeps/*/.submitit/*/*_log.*"))
    assert "this job is preempted" in logs
    assert "resumed" in logs
    assert command("rlt.train", *options, "out=whole", env={"OMP_NUM_THREADS": "1"}).returncode == 0
    (resumed,) = tmp_path.glob("checkpoints/local/*/model.safetensors")
    assert resumed.read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.slow
def test_workers_get_the_backend_and_refuse_code_that_they_cannot_see(tiny, command, tmp_path):
    done = command("rlt.train", *tiny, "training.processes=2", "backend=plain", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr[-2000:]
    assert "numba" not in done.stderr
    (tmp_path / "patched.py").write_text(
        "import rlt, rlt.models.layers\n"
        "if __name__ == '__main__':\n"
        "    rlt.models.layers.Merge.forward = lambda self, encoded, output: encoded\n"
        f"    rlt.run('train', *{tiny}, 'training.processes=2')"
    )
    assert "changed in memory" in command("patched").stderr


@pytest.mark.parametrize("out", ["~/runs/a", "résultats (2)"])
def test_a_path_needs_no_quotes_for_hydra(out, command, tmp_path):
    done = command("rlt.evaluate", "lengths=[4]", "logger=none", f"out={out}", env={"HOME": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert (tmp_path / out.removeprefix("~/") / "report.html").is_file()
