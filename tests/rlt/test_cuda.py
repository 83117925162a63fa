import pytest
import torch

import rlt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_logits_match_the_cpu():
    tokens = torch.randint(6, (8, 33))
    torch.testing.assert_close(
        rlt.load("register", "cuda").model(tokens.cuda()).cpu(), rlt.load("register").model(tokens), atol=1e-3, rtol=0
    )


def test_training(tiny, untrained, tmp_path):
    results = rlt.run("train", *tiny, "device=cuda", f"out={tmp_path}")
    assert results.provenance["device"].startswith("cuda")
    assert results.tables["history"][0]["loss"] == pytest.approx(untrained.tables["history"][0]["loss"], abs=1e-3)


@pytest.mark.parametrize("checkpoint", ["register", "register_gru"])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("evaluate", "accuracy_at_16"),
        ("intervene", "donor_rate/output_state"),
        ("probe", "probe/output_state"),
        ("trace", "passed_gate"),
    ],
)
def test_experiments(name, key, checkpoint, tmp_path):
    assert (
        rlt.run(name, f"checkpoint={checkpoint}", "device=cuda", "logger=none", f"out={tmp_path}").summary[key] >= 0.99
    )
