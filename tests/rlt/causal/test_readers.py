"""Lenses, probes and subspaces, on toys whose answers are known."""

import json

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rlt.causal.lenses import JacobianLens, LensFit, summed_jacobians
from rlt.causal.probes import fit_probe, shuffled
from rlt.causal.subspaces import Interchange, learn_subspace, random_subspaces
from rlt.runs.weights import write_tensors


def mean_jacobian(onward, states):
    source = states.clone().requires_grad_()
    return summed_jacobians(onward(source), [source])[0] / len(states)


def test_the_lens_of_a_linear_map_is_the_map():
    matrix, unembedding, states = torch.randn(3, 5), torch.randn(7, 3), torch.randn(9, 5)
    lens = JacobianLens(mean_jacobian(lambda h: h @ matrix.T, states), lambda h: h @ unembedding.T)
    torch.testing.assert_close(lens(states), states @ (unembedding @ matrix).T)


def test_the_jacobian_is_a_mean_over_prompts():
    states = torch.randn(9, 4)
    torch.testing.assert_close(mean_jacobian(torch.square, states), torch.diag(2 * states.mean(0)))


def test_fits_merge_and_name_their_weights(tmp_path):
    first, second = (
        LensFit(torch.ones(1, 2, 2), (0,), "abc", "r"),
        LensFit(torch.full((1, 2, 2), 8.0), (1, 2), "abc", "r"),
    )
    first.merge(second).save(tmp_path / "lens")
    assert (LensFit.load(tmp_path / "lens", "abc").mean == 3).all()
    for other, message in [
        (first, "count twice"),
        (LensFit(first.total, (5,), "xyz", "r"), "other weights"),
        (LensFit(first.total, (5,), "abc", "s"), "differently"),
    ]:
        with pytest.raises(ValueError, match=message):
            first.merge(other)
    with pytest.raises(ValueError, match="other weights"):
        LensFit.load(tmp_path / "lens", "xyz")


def test_damaged_foreign_and_newer_lenses_are_refused(tmp_path):
    write_tensors(tmp_path / "foreign", {"total": torch.ones(1)})
    write_tensors(tmp_path / "newer", {"total": torch.ones(1)}, {"lens": json.dumps({"format": 2})})
    (tmp_path / "cut").write_bytes((tmp_path / "newer").read_bytes()[:-2])
    for name, message in [("foreign", "not written by this project"), ("newer", "format 2"), ("cut", "truncated")]:
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            LensFit.load(tmp_path / name, "abc")


@pytest.mark.parametrize("present", [[1, 3], [0, 2, 3]])
def test_a_probe_predicts_as_its_pipeline_does(present):
    labels = torch.tensor(present).repeat(100)
    states = (torch.randn(4, 6)[labels] + torch.randn(len(labels), 6)) * torch.logspace(-2, 2, 6) + 5
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(states.double(), labels)
    probabilities = fit_probe(states, labels, 4)(states).softmax(1)
    torch.testing.assert_close(
        probabilities[:, present], torch.tensor(pipeline.predict_proba(states.double())), atol=0.01, rtol=0
    )


def test_shuffled_labels_and_rounding_errors_read_as_chance():
    labels = torch.randint(4, (2000,))
    states = torch.randn(2000, 8) + 6 * torch.eye(8)[labels]

    def accuracy(states, targets):
        return (fit_probe(states[:1000], targets, 4)(states[1000:]).argmax(1) == labels[1000:]).float().mean()

    assert accuracy(states, labels[:1000]) > 0.99
    assert sum(accuracy(states, shuffled(labels[:1000], seed)) for seed in range(8)) / 8 < 0.35
    assert accuracy(1e-7 * states, labels[:1000]) < 0.35


def test_the_search_finds_a_planted_direction_under_louder_ones():
    direction = torch.linalg.qr(torch.randn(12, 1)).Q[:, 0]

    def state(bits):
        noise = 1.5 * torch.randn(len(bits), 12)
        return noise + ((2 * bits - 1) - noise @ direction)[:, None] * direction

    def batch():
        bits = torch.randint(2, (128,))
        own = state(1 - bits)
        difference = state(bits) - own

        def logits(basis):
            moved = own + (difference[:, None] @ basis @ basis.mT)[:, 0]
            return (moved @ direction)[:, None] * torch.tensor([-2, 2])

        return Interchange(difference, logits, bits)

    basis, test = learn_subspace([[batch()] for _ in range(8)], 1, 300), batch()
    assert (basis[:, 0] @ direction).abs() > 0.98
    assert (test.logits(basis).argmax(1) == test.wanted).float().mean() > 0.95
    assert (test.logits(random_subspaces(12, 1, range(128), 0)).argmax(1) == test.wanted).float().mean() < 0.2
