import pytest
import torch

import rlt

TINY = (
    "model.width=16",
    "model.heads=2",
    "model.mlp_width=32",
    "training.batch_size=16",
    "training.validation_programs=32",
    "training.validate_every=10",
    "training.max_steps=30",
    "lengths=[4]",
    "programs=16",
    "logger=none",
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny():
    """Overrides for a training that takes a moment and learns nothing."""
    return TINY


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """The results of such a training. Tests copy its folder before they change it."""
    return rlt.run("train", *TINY, f"out={tmp_path_factory.mktemp('untrained')}")


@pytest.fixture(scope="session")
def swaps(tmp_path_factory):
    """`rlt.intervene` on the shipped model."""
    return rlt.run("intervene", "logger=none", "sweep_pairs=16", f"out={tmp_path_factory.mktemp('swaps')}")
