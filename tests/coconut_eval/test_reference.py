"""The real size: GPT-2 small, in the original code's layout, against that code's stored outputs."""

import json

import pytest
import torch
from safetensors.torch import load_file

import coconut_eval
from benchmarks.coconut_real_size import untrained_coconut
from coconut_eval.latent import loop
from coconut_eval.latent.model import Coconut
from coconut_eval.latent.tokens import END, LATENT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(shared, tmp_path_factory):
    shapes = json.loads((shared / "reference/coconut/state_dict_shapes.json").read_text())
    tensors = untrained_coconut()
    assert {key: list(value.shape) for key, value in tensors.items()} == shapes
    path = tmp_path_factory.mktemp("reference") / "checkpoint_0"
    torch.save(tensors, path)
    yield path
    path.unlink()


@pytest.mark.parametrize("together", [False, True])
def test_the_loop_matches_the_original_code(shared, checkpoint, together):
    cases = [json.loads(line) for line in (shared / "reference/coconut/cases.jsonl").read_text().splitlines()]
    expected = load_file(shared / "reference/coconut/expected.safetensors")
    loaded = coconut_eval.load(checkpoint, latents=6)
    vocabulary, network = loaded.vocabulary, loaded.network
    for index, case in enumerate(cases):
        model, row = Coconut(network, vocabulary, case["latents"]), index if together else 0
        questions = [one["question"] for one in (cases if together else [case])]
        prompts = [vocabulary.prompt(question) for question in questions]
        assert [*prompts[row], *[vocabulary[LATENT]] * model.latents, vocabulary[END]] == case["prompt_ids"]
        solution = model.solve(questions)[row]
        assert solution.token_ids == case["generated_ids"]
        torch.testing.assert_close(solution.feedback, expected[f"{index}.feedback"], atol=2e-3, rtol=0)
        state, _ = loop.think(network, loop.read(network, prompts), model.latents)
        state, _ = loop.advance(network, state, loop.embed(network, [vocabulary[END]], len(prompts)))
        logits = loop.unembed(network, state.output)[row, expected[f"{index}.top_ids"]]
        torch.testing.assert_close(logits, expected[f"{index}.top_logits"], atol=2e-3, rtol=0)
    assert vocabulary.encode("###") == [21017]
    assert [vocabulary.decode([token]) for token in vocabulary.spellings("18")] == ["18", " 18"]


def test_a_model_that_solves_nothing_fails_the_gate(checkpoint, tmp_path):
    options = {"latents": 6, "pairs": 4, "max_new_tokens": 3, "logger": "none", "out": str(tmp_path)}
    results = coconut_eval.run("conflict", checkpoint=str(checkpoint), **options)
    assert results.finding.startswith("The model falls short of the required accuracy")


def test_the_engine_runs_at_the_real_size_on_text_answers(checkpoint, tmp_path):
    """Its controls hold against transformers' own pass, and answers that share their first tokens are told apart."""
    facts = "Every wug is a dax. Every zup is a fep. Pia is a {}. Is Pia a dax or a fep?"
    pair = {"recipient": facts.format("wug"), "recipient_answer": "Pia is a dax."}
    pair |= {"donor": facts.format("zup"), "donor_answer": "Pia is a fep."}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
    options = {"checkpoint": str(checkpoint), "latents": 2, "prompts": str(tmp_path / "pairs.jsonl"), "logger": "none"}
    results = coconut_eval.run("depth", max_new_tokens=8, out=str(tmp_path / "run"), **options)
    assert [row["pairs_read"] for row in results.tables["depth"] if row["subset"] == "all"] == [1, 1, 1]
    assert any("its own forward pass" in row["check"] for row in results.tables["checks"])
