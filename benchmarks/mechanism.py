"""Interventions, probes and lenses through the Python API."""

from functools import partial

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import rlt
from benchmarks.timing import compare
from rlt.causal.probes import ITERATIONS, fit_probe
from rlt.mechanism.programs.interchange import choose_arms, interchange, state_after
from rlt.mechanism.programs.pairs import Pairs, draw_pairs
from rlt.mechanism.programs.readouts import fit_jacobians
from rlt.tasks import Programs

LENGTH = 16


def forward_pass(subject: rlt.Checkpoint, pairs: Pairs) -> None:
    subject.answer(pairs.recipient)
    subject.answer(pairs.donor)


def plain_jacobians(subject: rlt.Checkpoint, programs: Programs) -> None:
    with rlt.plain():
        fit_jacobians(subject, programs)


def measure() -> list[dict]:
    subject, rows = rlt.load("register"), []
    task, arms = subject.task, choose_arms(subject, None, {})
    for count in (512, 5120):
        pairs = draw_pairs(task, count, LENGTH, LENGTH // 2, 0)
        ours, theirs = partial(interchange, subject, pairs, arms, 0, "swap"), partial(forward_pass, subject, pairs)
        rows.append(compare("eight arms and their checks", f"{count} pairs", ours, "one pass over the pairs", theirs))
    for count in (1024, 10_240):
        programs = task.draw(count, LENGTH, 0, "calibration")
        with torch.no_grad():
            states = subject.model.features(state_after(subject, programs, LENGTH))["decoder_kv"]
        labels = torch.from_numpy(task.solve(programs)[:, -1])
        pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=ITERATIONS))
        ours, theirs = partial(fit_probe, states, labels, 5), partial(pipeline.fit, states.numpy(), labels.numpy())
        rows.append(compare("probe on decoder KV", f"{count} programs", ours, "scikit-learn pipeline", theirs))
    for count in (13, 128):
        programs = task.draw(count, LENGTH, 0, "calibration")
        ours, theirs = partial(fit_jacobians, subject, programs), partial(plain_jacobians, subject, programs)
        rows.append(compare("Jacobian lens", f"{count} programs", ours, "plain torch", theirs))
    return rows
