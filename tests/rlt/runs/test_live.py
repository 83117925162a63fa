"""The hash of objects in memory changes with what they compute, and with nothing else."""

from contextvars import ContextVar
from functools import cache, partial
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

import rlt
from rlt.models import layers, primitives
from rlt.runs import live
from rlt.tasks import Register


@pytest.mark.parametrize(
    ("owner", "name", "make"),
    [
        (layers, "rms_norm", lambda n: partial(primitives.rms_norm, eps=n)),
        (F, "silu", lambda n: [torch.relu, torch.tanh][n - 1]),
    ],
)
def test_the_hash_sees_a_replaced_function(owner, name, make, monkeypatch):
    hashes = [live.describe(rlt.RLT)]
    for n in (1, 2, 2):
        monkeypatch.setattr(owner, name, make(n))
        hashes.append(live.describe(rlt.RLT))
    assert len(set(hashes)) == 3 and hashes[2] == hashes[3] and None not in hashes


def unchanged(module, inputs, options, output):
    return output


def test_the_same_hook_registered_again_is_the_same_code():
    model, hashes = rlt.RLT(), []
    for _ in range(2):
        with model.merge.register_forward_hook(unchanged, with_kwargs=True):
            hashes.append(live.describe(model))
    assert hashes[0] == hashes[1] != live.describe(model)


ORDINARY = """
import dataclasses, enum, functools, logging, re
import numba, numpy as np, scipy.stats, yaml
from numpy.random import default_rng
from scipy.stats import binom

Mode = enum.Flag("Mode", "A B")
WORD, LOG, RNG, NAMES = re.compile("a+"), logging.getLogger("mine"), default_rng(0), {"a", "b", "c"}
double = numba.njit(lambda x: 2 * x)
kind = functools.singledispatch(lambda x: 0)

@dataclasses.dataclass(frozen=True)
class Options:
    size: int = 3

def f(x):
    import joblib
    LOG.debug("%s", (default_rng, RNG, NAMES, joblib, double, np.abs(x), binom.pmf(1, 2, 0.5), scipy.stats.norm))
    return WORD.match("a"), yaml.safe_load("1"), Mode.A | Mode.B, kind(x), Options()

from rlt.runs import live
before = live.describe(f)
f(1)
assert live.describe(f) == before is not None
print(before)
"""


def test_ordinary_code_has_one_hash_in_every_process(command, tmp_path):
    (tmp_path / "ordinary.py").write_text(ORDINARY)
    first, second = (command("ordinary", env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first.returncode == 0, first.stderr
    assert first.stdout == second.stdout


def function(source, **names):
    exec(source, scope := {"__name__": "users", **names})
    return scope["f"]


def module(**names):
    made = ModuleType("helpers")
    vars(made).update(names)
    return made


@pytest.mark.parametrize(
    "make",
    [
        lambda n: function(f"def f(x): return [y + {n} for y in x]"),
        lambda n: function(f"def f(x, *, by={n}): return x + by"),
        lambda n: function("def f(x): return x + TABLE['a'][0]", TABLE={"a": [n]}),
        lambda n: function("def f(x): return helpers.g(x)", helpers=module(g=function(f"def f(x): return {n}"))),
        lambda n: function("def f(x): return getattr(helpers, x)", helpers=module(g=n)),
        lambda n: torch.no_grad()(cache(function(f"def f(x): return {n}"))),
        lambda n: partial(F.dropout, p=n / 9),
        lambda n: [F.relu, F.gelu, torch.tanh][n],
        lambda n: lambda: n,
        lambda n: type("Mine", (Register,), {"twice": property(lambda self: n)})(),
        lambda n: {"a", "b", str(n)},
        lambda n: ContextVar("scale", default=n),
        lambda n: torch.ones(3) * n,
        lambda n: torch.Generator().manual_seed(n).get_state().numpy(),
    ],
)
def test_the_hash_follows_what_an_object_is_made_of(make):
    first, again, other = (live.describe(make(n)) for n in (1, 1, 2))
    assert None is not first == again != other
