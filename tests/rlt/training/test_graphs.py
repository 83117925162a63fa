"""CUDA graphs give what plain torch gives, bit for bit, or step aside. Their judge is tested without a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rlt
from rlt import Architecture, backend
from rlt.checkpoint import KINDS
from rlt.models import layers, primitives
from rlt.models.fused.purity import require_repeatable
from rlt.seeding import repeatable_sums
from rlt.training import graphs
from rlt.training.graphs import Graphed

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MERGE, STEP = layers.Merge.forward, rlt.RLT.step
SMALL = {"width": 16, "heads": 2, "mlp_width": 32}
MODELS = {
    "rlt": {},
    "rlt2": {"feedback_interval": 4, "encoder_window": 3, "memory_window": 2},
    "rlt0": {"feedback_interval": 0},
    "untied": {"tied": False, "decoder_depth": 1},
    "odd sizes": {"width": 18, "heads": 3, "mlp_width": 7},
    "transformer": {"kind": "transformer"},
}


def build(device="cpu", **options):
    torch.manual_seed(0)
    architecture = Architecture(**SMALL | options)
    return KINDS[architecture.kind](architecture, 6, 5).to(device)


def after_merge(change, extra=lambda model: None):
    def edit(model, patch):
        model.merge.extra, model.merge.change = extra(model), change
        patch.setattr(layers.Merge, "forward", changed_merge)

    return edit


def changed_merge(self, encoded, output):
    return self.change(self, MERGE(self, encoded, output))


def counting_step(self, state, tokens):
    self.calls = getattr(self, "calls", 0) + 1
    return STEP(self, state, (tokens + self.calls) % 6)


def closure(model, patch):
    scale = 2
    after_merge(lambda self, x: x * scale)(model, patch)


# A graph can repeat these, and must be recorded again for them.
REPEATABLE = {
    "another scale": lambda model, patch: setattr(model.merge, "scale", 0.25),
    "a sum": after_merge(lambda self, x: x + F.gelu(x)),
    "LayerNorm": after_merge(lambda s, x: s.extra(x), lambda model: nn.LayerNorm(16, device=model.head.device)),
    "an unused weight": lambda model, patch: patch.setattr(layers.Merge, "forward", lambda self, encoded, _: encoded),
    "a frozen weight": lambda model, patch: model.to_memory.requires_grad_(False),
    "a weight in new memory": lambda model, patch: setattr(model.head, "data", model.head.data * 2),
    "a hook on a weight": lambda model, patch: model.head.register_hook(lambda gradient: -gradient),
}
# Each has the reason that the judge gives.
IMPURE = {
    "Embedding has a hook": lambda m, patch: m.embedding.register_forward_hook(lambda _, __, output: output * 2),
    "RLT has a hook": lambda model, patch: model.register_forward_hook(lambda _, __, output: -output),
    "Merge has a hook": lambda model, patch: model.merge.register_full_backward_pre_hook(lambda _, g: (g[0] * 3,)),
    "uses dropout": after_merge(lambda self, x: self.extra(x), lambda model: nn.Dropout(0.3)),
    "uses randn_like": after_merge(lambda self, x: x + torch.randn_like(x)),
    "uses .mul_": after_merge(lambda s, x: x + s.extra.mul_(0.9), lambda model: model.head.new_ones(1)),
    "uses extra": after_merge(lambda self, x: self.extra.append(1) or x / len(self.extra), lambda model: []),
    "sets an attribute": lambda model, patch: patch.setattr(rlt.RLT, "step", counting_step),
    "reads an outer variable": closure,
    "primitives was replaced": lambda model, patch: patch.setattr(primitives.rotation, "__defaults__", (50.0,)),
}
# These show only on a GPU.
UNRECORDABLE = {
    "cannot record the model": after_merge(lambda self, x: x if x.sum() > 0 else -x),
    "not on the GPU": after_merge(lambda self, x: x * self.extra, lambda model: torch.tensor(0.5)),
    "by another way": after_merge(lambda self, x: x * self.extra[0], lambda model: (model.final_norm,)),
    "a hook on every module": lambda model, patch: patch.setitem(
        torch.nn.modules.module._global_forward_hooks, -1, lambda one, _, x: x * 2 if one is model.merge else None
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_shipped_models_are_repeatable(name):
    model = build(**MODELS[name])
    assert set(map(id, require_repeatable(model).tensors)) == set(map(id, model.parameters()))


@pytest.mark.parametrize("reason", IMPURE)
def test_the_judge_refuses_what_a_graph_would_not_repeat(reason, monkeypatch):
    IMPURE[reason](model := build(), monkeypatch)
    with pytest.raises(backend.Unsure, match=reason):
        require_repeatable(model)


def test_a_verdict_ends_with_an_edit_outside_the_cells(monkeypatch):
    evidence = require_repeatable(model := build())
    model.eval().train()  # as each validation does
    assert evidence.still_holds()
    monkeypatch.setattr(F, "embedding", lambda tokens, weight, *_: 2 * weight[tokens])
    assert not evidence.still_holds()


def trained(plain, edit=None, lengths=(3, 6, 3, 1, 6, 3), rows=5, **options):
    """The logits and gradients of some steps, with an edit after the second, and the way that they ran."""
    model, results = build("cuda", **options), []
    graphed, optimizer = Graphed(model), torch.optim.AdamW(model.parameters(), 0.01)
    usage = backend.Usage()
    with pytest.MonkeyPatch.context() as patch, rlt.plain(plain), backend.recording(usage), repeatable_sums("cuda"):
        for step, length in enumerate(lengths):
            if edit and step == 2:
                edit(model, patch)
            logits = graphed(torch.randint(6, (rows, length), device="cuda"))
            model.zero_grad()
            logits.square().mean().backward()
            optimizer.step()
            results.append([logits, {name: one.grad for name, one in model.named_parameters()}])
    return results, usage.in_words()


def way_of_the_same_training(*edit, **options):
    found, way = trained(False, *edit, **options)
    expected, plain_way = trained(True, *edit, **options)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert plain_way == "plain"
    return way


@cuda
@pytest.mark.parametrize("name", MODELS)
def test_graphs_train_as_plain_torch_does(name):
    assert way_of_the_same_training(**MODELS[name]) == "graphed"


@cuda
def test_so_they_do_at_the_studys_width_and_past_one_block_of_angles():
    assert way_of_the_same_training(lengths=(17, 70, 17, 70), rows=256, width=64, heads=4, mlp_width=160) == "graphed"


@cuda
@pytest.mark.parametrize("name", REPEATABLE)
def test_a_pure_edit_within_a_training_acts(name):
    assert way_of_the_same_training(REPEATABLE[name]) == "graphed"


@cuda
@pytest.mark.parametrize("reason", IMPURE | UNRECORDABLE)
def test_any_other_edit_runs_in_plain_torch_and_says_why(reason, capsys):
    way = way_of_the_same_training((IMPURE | UNRECORDABLE)[reason])
    assert way.startswith("partly graphed and partly plain") and reason in way
    assert reason in capsys.readouterr().err


@cuda
@pytest.mark.parametrize(
    ("limit", "value", "reason"), [("MOST_POSITIONS", 8, "lengths"), ("MEMORY_SHARE", -9, "memory")]
)
def test_graphs_keep_to_their_limits(limit, value, reason, monkeypatch):
    monkeypatch.setattr(graphs, limit, value)
    assert reason in way_of_the_same_training()


@cuda
def test_autocast_and_several_processes_run_in_plain_torch(tmp_path):
    with torch.autocast("cuda", torch.bfloat16):
        assert way_of_the_same_training() == "plain, because autocast is on"
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'group'}", rank=0, world_size=1)
    try:
        assert way_of_the_same_training() == "plain, because several processes train together"
    finally:
        torch.distributed.destroy_process_group()


def several_passes(forward, model, tokens):
    return forward(tokens).sum() + forward(tokens.flip(1)).square().sum() + forward(tokens[:, :2]).exp().sum()


def second_backward_pass(forward, model, tokens):
    logits = forward(tokens)
    logits.sum().backward(retain_graph=True)
    return logits.square().sum()


def gradient_penalty(forward, model, tokens):
    (gradient,) = torch.autograd.grad(forward(tokens).square().sum(), model.to_memory, create_graph=True)
    return gradient.square().sum()


@cuda
@pytest.mark.parametrize("loss", [several_passes, second_backward_pass, gradient_penalty])
def test_unusual_losses_get_the_gradients_of_plain_torch(loss):
    tokens, ours, plain = torch.randint(6, (4, 5), device="cuda"), build("cuda"), build("cuda")
    loss(Graphed(ours), ours, tokens).backward()
    loss(plain, plain, tokens).backward()
    for found, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() <= 1e-5 * expected.grad.norm()


@cuda
@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_those_of_float64_on_the_cpu(name):
    tokens, ours, exact = torch.randint(6, (8, 19)), build("cuda", **MODELS[name]), build(**MODELS[name]).double()
    Graphed(ours)(tokens.cuda()).square().mean().backward()
    exact(tokens).square().mean().backward()
    for found, expected in zip(ours.parameters(), exact.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).norm() <= 1e-4 * expected.grad.norm()
