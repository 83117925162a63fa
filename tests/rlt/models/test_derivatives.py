"""However a derivative is taken, default settings give the right one."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import rlt
from rlt import Architecture, backend

SMALL = {"width": 16, "heads": 2, "mlp_width": 32}


def through_a_step(dtype):
    torch.manual_seed(0)
    model, tokens = rlt.RLT(Architecture(**SMALL)).to(dtype), torch.randint(6, (1, 4))
    with torch.no_grad():
        state = model.step(model.initial_state(1), tokens)[1]
    return lambda output: model.step(state._replace(output_state=output), tokens)[0].sum(), state.output_state


def with_duals(function, x, direction):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


functional = torch.autograd.functional
SLOPES = {
    "jvp": lambda f, x, v: functional.jvp(f, x, v)[1],
    "func.jvp": lambda f, x, v: torch.func.jvp(f, (x,), (v,))[1],
    "duals": with_duals,
    "func.grad": lambda f, x, v: (torch.func.grad(f)(x) * v).sum(),
    "batched backward": lambda f, x, v: (functional.jacobian(f, x, vectorize=True) * v).sum(),
    "checkpoint": lambda f, x, v: (functional.jacobian(lambda y: checkpoint(f, y, use_reentrant=False), x) * v).sum(),
}
CURVATURES = {
    "hessian": lambda f, x, v: v[0] @ functional.hessian(f, x)[0, :, 0] @ v[0],
    "func.hessian": lambda f, x, v: v[0] @ torch.func.hessian(f)(x)[0, :, 0] @ v[0],
}


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("way", [*SLOPES, *CURVATURES])
def test_derivatives_equal_finite_differences(way, plain):
    (exact, at), direction, step = through_a_step(torch.float64), torch.linspace(-1, 1, 16)[None], 1e-4
    behind, here, ahead = (exact(at + sign * step * direction.double()).item() for sign in (-1, 0, 1))
    expected = (ahead - behind) / (2 * step) if way in SLOPES else (ahead - 2 * here + behind) / step**2
    assert abs(expected) > 1e-2
    with rlt.plain(plain):
        found = (SLOPES | CURVATURES)[way](*through_a_step(torch.float32), direction)
    assert found.item() == pytest.approx(expected, rel=2e-3)


def gradient_penalty(model, tokens):
    gradients = torch.autograd.grad(model(tokens).square().sum(), list(model.parameters()), create_graph=True)
    return sum(one.square().sum() for one in gradients) / 1000


def replaced_data(model, tokens):
    loss = model(tokens).square().mean()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    _ = [torch.full_like(parameter, torch.nan) for parameter in model.parameters()]  # these take the freed memory
    return loss


def written_in_place(model, tokens):
    logits, state = model.step(model.initial_state(len(tokens)), tokens)
    state.encoder_memory[:, 0] = 0
    return logits.div_(2).square().mean() + model.step(state, tokens)[0].square().mean()


def encoder_alone(model, tokens):
    return model.step(model.initial_state(len(tokens)), tokens)[1].encoder_kv[0].square().mean()


@pytest.mark.parametrize("loss", [gradient_penalty, replaced_data, written_in_place, encoder_alone])
def test_unusual_losses_get_the_gradients_of_plain_torch(loss):
    model, tokens = rlt.RLT(Architecture(**SMALL)), torch.randint(6, (3, 5))
    twin = copy.deepcopy(model)
    with backend.recording(usage := backend.Usage()):
        loss(model, tokens).backward()
    with rlt.plain():
        loss(twin, tokens).backward()
    assert usage.fast
    found, expected = ({name: one.grad for name, one in each.named_parameters()} for each in (model, twin))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
