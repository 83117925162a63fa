from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

import rlt
from rlt.models import primitives


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_longer_loop_builds_no_more_tables(device):
    model = rlt.RLT(rlt.Architecture(width=16, heads=2, feedback_interval=2, memory_window=3)).to(device)

    def built(length):
        with rlt.plain(), Calls() as calls:
            model(torch.zeros(2, length, dtype=torch.long, device=device))
        return calls.counts["sin"], calls.counts["tril"]

    assert all(built(8)) and built(8) == built(32)


def test_no_table_outlives_its_loop(monkeypatch):
    model, tokens = rlt.RLT(rlt.Architecture(width=16, heads=2)), torch.randint(6, (2, 9))
    with rlt.plain():
        with torch.inference_mode():
            before = model(tokens)
        model(tokens).sum().backward()  # which could not save a table that was made in inference mode
        monkeypatch.setattr(primitives.rotation, "__defaults__", (50.0,))
        assert not torch.allclose(model(tokens), before)


@pytest.mark.parametrize(("position", "count"), [(0, 64), (63, 2), (64, 1), (100, 200)])
def test_rope_is_the_same_on_either_side_of_a_blocks_end(position, count):
    x = torch.randn(2, count, 12, dtype=torch.float64)
    angles = torch.arange(position, position + count)[:, None] * torch.tensor([1, 0.01] * 2, dtype=torch.float64)
    turned = torch.view_as_complex(x[..., :8].unflatten(-1, (4, 2))) * torch.exp(1j * angles)
    expected = torch.cat([torch.view_as_real(turned).flatten(-2), x[..., 8:]], dim=-1)
    torch.testing.assert_close(primitives.rope(x, position, 8, 2), expected)
