import pytest
import torch

import coconut_eval
from coconut_eval import stories
from coconut_eval.settings import Architecture
from coconut_eval.training.run import untrained


@pytest.fixture(scope="session")
def small():
    return coconut_eval.load("small")


@pytest.fixture(scope="session")
def tiny():
    """Random weights, large enough that every position and bias matters."""
    model = untrained(stories.vocabulary(), Architecture(width=16, layers=3, heads=2), latents=3, seed=0)
    generator = torch.Generator().manual_seed(0)
    for weight in model.network.eval().requires_grad_(False).parameters():
        weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


@pytest.fixture(scope="session")
def plain():
    """The oracle: transformers' own forward pass over one whole sequence, with no cache and no padding."""

    def outputs(model, prompt, edit=lambda slot, vector: vector, then=(), latents=None):
        gpt = model.network.transformer
        inputs, slots = list(gpt.wte(torch.tensor(prompt))), []
        for slot in range(1, (model.latents if latents is None else latents) + 1):
            slots.append(edit(slot, gpt(inputs_embeds=torch.stack(inputs)[None]).last_hidden_state[0, -1]))
            inputs.append(slots[-1])
        inputs += list(gpt.wte(torch.tensor(then, dtype=torch.long)))
        return slots, gpt(inputs_embeds=torch.stack(inputs)[None]).last_hidden_state[0]

    return outputs


@pytest.fixture
def undrawn(monkeypatch):
    """Writing the report takes most of a tiny run's time, and has its own tests."""
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
