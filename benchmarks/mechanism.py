"""Interventions, probes and lenses through the Python API."""

from functools import partial
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import rlt
from benchmarks.timing import compare
from rlt.causal.probes import ITERATIONS, fit_probe
from rlt.mechanism.bench import Bench
from rlt.mechanism.programs.interchange import choose_arms, interchange
from rlt.mechanism.programs.pairs import Pairs, draw_pairs
from rlt.mechanism.programs.readouts import fit_jacobians
from rlt.mechanism.programs.subject import rollout_of
from rlt.runs.run import Run
from rlt.tasks import Programs

LENGTH = 16


def forward_pass(subject: rlt.Checkpoint, pairs: Pairs) -> None:
    subject.answer(pairs.recipient)
    subject.answer(pairs.donor)


def jacobians(subject: rlt.Checkpoint, programs: Programs, plain: bool) -> None:
    model, labels = subject.looped(), [str(step) for step in range(LENGTH)]
    with rlt.plain(plain):
        fit_jacobians(model, Bench(model, subject.name, Run(Path(), subject.hashes), len(programs), labels), programs)


@torch.no_grad()
def measure() -> list[dict]:
    subject, rows = rlt.load("register"), []
    task, model = subject.task, subject.looped()
    arms = choose_arms(model, None, {})
    for count in (512, 5120):
        pairs = draw_pairs(task, count, LENGTH, LENGTH // 2, 0)
        ours, theirs = partial(interchange, model, pairs, arms, 0), partial(forward_pass, subject, pairs)
        rows.append(compare("eight arms and their checks", f"{count} pairs", ours, "one pass over the pairs", theirs))
    for count in (1024, 10_240):
        programs = task.draw(count, LENGTH, 0, "calibration")
        states = model.features(rollout_of(model, programs).state())["decoder_kv"]
        labels = torch.from_numpy(task.solve(programs)[:, -1])
        pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=ITERATIONS))
        ours, theirs = partial(fit_probe, states, labels, 5), partial(pipeline.fit, states.numpy(), labels.numpy())
        rows.append(compare("probe on decoder KV", f"{count} programs", ours, "scikit-learn pipeline", theirs))
    for count in (13, 128):
        programs = task.draw(count, LENGTH, 0, "calibration")
        ours, theirs = (partial(jacobians, subject, programs, plain) for plain in (False, True))
        rows.append(compare("Jacobian lens", f"{count} programs", ours, "plain torch", theirs))
    return rows
