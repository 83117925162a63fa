import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import rlt
from rlt import matmul
from rlt.matmul import FastProducts


@pytest.fixture(autouse=True, params=["default", "onednn"])
def library(request, monkeypatch):
    """A CPU uses only one of them, so each test is run with both."""
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul, "USE_ONEDNN", request.param == "onednn")


@pytest.fixture
def layer():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield nn.Linear(256, 512)


@pytest.fixture
def products(monkeypatch):
    """The matrices that were multiplied the fast way."""
    seen, own = [], matmul.multiply
    monkeypatch.setattr(matmul, "multiply", lambda *arguments: seen.append(arguments[1]) or own(*arguments))
    return seen


@pytest.mark.parametrize("frozen", [(), ("weight",), ("weight", "bias")])
@pytest.mark.parametrize("as_gpt2", [False, True])
def test_values_and_two_orders_of_gradients_are_torchs(layer, products, frozen, as_gpt2):
    for name in frozen:
        getattr(layer, name).requires_grad_(False)
    rows = torch.randn(256, 3, 5).permute(1, 2, 0).requires_grad_()
    leaves = [rows, *(one for one in layer.parameters() if one.requires_grad)]

    def results():
        output = torch.addmm(layer.bias, rows.flatten(0, 1), layer.weight.T) if as_gpt2 else layer(rows)
        first = torch.autograd.grad(output.sin().sum(), leaves, create_graph=True)
        return output, first, torch.autograd.grad(first[0].square().sum(), leaves)

    expected = results()
    with FastProducts.where_sure():
        assert_close(results(), expected, atol=1e-3, rtol=1e-4)
    assert len(products) == 1


def test_it_steps_aside(layer, products):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    rows = torch.randn(4, 256)
    for around in (rlt.plain(), Watcher(), torch.autocast("cpu")):
        with around, FastProducts.where_sure():
            layer(rows)
    with FastProducts.where_sure():
        with torch.autocast("cpu"):
            assert layer(rows).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            layer(rows[:, 1:])
        layer.double()(rows.double())
    assert not products


@pytest.mark.parametrize("transposed", [False, True])
def test_pooled_gradients_are_torchs(layer, transposed):
    weight = layer.weight if transposed else nn.Parameter(layer.weight.T.contiguous())
    rows = torch.randn(2, 3, 256, requires_grad=True)
    leaves = [rows, weight, layer.bias]

    def results(product):
        matrix, x = weight.T if transposed else weight, rows
        with matmul.pooled_gradients():
            for _ in range(3):
                x = product(x, matrix, layer.bias)[..., ::2].sin()
        loss = x.square().sum()
        alone = torch.autograd.grad(loss, rows, retain_graph=True)  # a pass that never reaches the pool
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return loss, alone, first, torch.autograd.grad(sum(one.square().sum() for one in first), leaves)

    expected = results(lambda x, matrix, bias: x @ matrix + bias)
    assert_close(results(matmul.multiply), expected, atol=1e-3, rtol=1e-3)


def batched_backward(layer, x):
    totals = layer(x).sin().sum(1)
    return torch.vmap(lambda row: torch.autograd.grad(totals, x, row, create_graph=True)[0])(torch.eye(len(x)))


USES = {
    "mapped": lambda layer, x: torch.vmap(layer)(x.unflatten(0, (2, 2))),
    "written to": lambda layer, x: layer(x[None]).relu_(),
    "a Jacobian": lambda layer, x: torch.func.jacrev(lambda x: layer(x).sin().sum(1))(x),
    "a batched backward pass": batched_backward,
}


@pytest.mark.parametrize("use", USES)
def test_a_frozen_layer_passes_on_torchs_gradient(layer, use):
    rows = torch.randn(4, 256, requires_grad=True)

    def gradient():
        return torch.autograd.grad(USES[use](layer.requires_grad_(False), rows).square().sum(), rows)

    expected = gradient()
    with FastProducts.where_sure():
        assert_close(gradient(), expected, atol=1e-3, rtol=1e-4)
