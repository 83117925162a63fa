import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rlt
from rlt.training.muon import Muon, hidden_matrices, orthogonalized


def by_svd(matrix):
    """The oracle: the iteration's polynomial, on each singular value."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(6, 16), (16, 6), (1, 5)])
def test_an_update_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = np.random.default_rng(0).normal(size=(2, *shape)) * [[[1e-3]], [[50]]]
    found = orthogonalized(torch.from_numpy(matrices)).numpy()
    np.testing.assert_allclose(found, [by_svd(matrix) for matrix in matrices], atol=1e-9)
    assert np.abs(np.linalg.svd(found, compute_uv=False) - 0.95).max() < 0.3
    assert not orthogonalized(torch.zeros(1, *shape)).any()


def test_matrices_take_muons_steps_and_other_weights_adamws():
    rng = np.random.default_rng(0)
    expected, momentum = rng.normal(size=(9, 4)), np.zeros((9, 4))
    matrix, unused = (nn.Parameter(torch.tensor(expected)) for _ in range(2))
    bias, twin = (nn.Parameter(torch.ones(4).double()) for _ in range(2))
    ours = Muon([matrix, unused, bias], [matrix, unused], lr=0.1, weight_decay=0.5)
    adamw, first = torch.optim.AdamW([twin], lr=0.1, weight_decay=0.5), unused.detach().clone()
    for gradient in rng.normal(size=(3, 9, 4)):
        matrix.grad, bias.grad, twin.grad = torch.tensor(gradient), torch.tensor(gradient[0]), torch.tensor(gradient[0])
        ours.step()
        adamw.step()
        momentum = 0.95 * momentum + gradient
        expected = 0.95 * expected - 0.1 * 0.2 * 3 * by_svd(gradient + 0.95 * momentum)
    assert_close([matrix, bias, unused], [torch.tensor(expected), twin, first])


def test_the_embedding_and_the_head_are_left_to_adamw():
    model = rlt.RLT()
    chosen = set(hidden_matrices(model))
    left = [name for name, weight in model.named_parameters() if weight.ndim == 2 and weight not in chosen]
    assert sorted(left) == ["embedding.weight", "head"]
