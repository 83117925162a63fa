"""However the primitives are put together, default settings give what plain torch gives."""

import random

import torch

import rlt
from rlt import backend
from rlt.models.primitives import attend, extend, gated_add, keep, linear, newest, rms_norm, rope, swiglu
from rlt.models.scan import WHOLE, scan


def random_cell(rng):
    """The source of a cell that puts the primitives together in any way, sensible or not."""
    lines, values, histories = [], ["x"], {0: "h[0]", 1: "h[1]"}

    def value():
        return rng.choice(values[-3:])

    def weight():
        return f"w[{rng.randrange(3)}]"

    def history(index):
        return f"keep({histories[index]}, {rng.randint(1, 4)})" if rng.random() < 0.1 else histories[index]

    todo = [*rng.choices(["linear", "norm", "gate", "mlp", "rope", "newest", "attend"], k=5), 0, 1]
    for step in rng.sample(todo, len(todo)):
        name = f"v{len(lines)}"
        if step in (0, 1):
            lines.append(f"{name} = extend({history(step)}, {f'linear({value()}, w[3])' if step else value()})")
            histories[step] = name
            continue
        made = {
            "linear": f"linear({value()}, {weight()}, {rng.choice([value(), None])})",
            "norm": f"rms_norm({value()}, w[4])",
            "gate": f"gated_add({value()}, {value()}, {value()}, w[4], 0.5)",
            "mlp": f"swiglu(linear({value()}, w[3]))",
            "rope": f"rope({value()}, {rng.choice(['position'] * 5 + ['position + 1'])}, 8, 2)",
            "newest": f"linear({value()}, {weight()}, newest({history(0)}))",
            "attend": f"attend({value()}, {history(1)}, 2, {rng.choice([None, 1, 2, 3])})",
        }
        lines.append(f"{name} = {made[step] if step != 'newest' or rng.random() < 0.7 else f'newest({history(0)})'}")
        values.append(name)
    kept = ", ".join(f"keep({histories[index]}, {rng.choice([None, None, 1, 2, 3])})" for index in (0, 1))
    return "\n    ".join(["def cell(x, h, position):", *lines, f"return {values[-1]}, [{kept}]"])


def test_random_cells_give_what_plain_torch_gives():
    used = (attend, extend, gated_add, keep, linear, newest, rms_norm, rope, swiglu)
    ways = []
    for seed in range(300):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        shapes = [(16, 16)] * 3 + [(32, 16), (16,), (2, 6, 16), (2, 2, 16), (2, 3, 32)]
        tensors = [(torch.randn(shape) / 3).requires_grad_() for shape in shapes]
        source, position, chunk = random_cell(rng), rng.randrange(4), rng.choice([1, 1, 2, 4, WHOLE])
        exec(source, scope := {one.__name__: one for one in used} | {"w": tuple(tensors[:5])})
        results = []
        for plain in (True, False):
            with rlt.plain(plain), backend.recording(usage := backend.Usage(announced=True)):
                try:
                    outputs, carried = scan(scope["cell"], tensors[5], tensors[6:], position, chunk)
                except RuntimeError:
                    results.append([])
                    continue
            loss = outputs.square().sum() + carried[seed % 2].square().sum()
            results.append([outputs, *carried, *torch.autograd.grad(loss, tensors, materialize_grads=True)])
        for expected, found in zip(*results, strict=True):
            assert found.shape == expected.shape, source
            assert (found - expected).norm() <= 1e-4 * expected.norm(), source
        ways.append(bool(usage.fast))
    assert 50 < sum(ways) < 250
