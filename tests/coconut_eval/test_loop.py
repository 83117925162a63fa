from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from coconut_eval.latent import loop, model
from coconut_eval.latent.tokens import END

QUESTION = "Each box holds 4 red and 9 blue pens. Ann buys 8 boxes. How many pens does Ann have?"


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(0, 200), min_size=1, max_size=20), min_size=1, max_size=4),
    st.integers(0, 3),
)
def test_a_ragged_batch_matches_transformers_on_each_row(tiny, plain, prompts, latents):
    state, slots = loop.think(tiny.network, loop.read(tiny.network, prompts), latents)
    _, outputs = loop.advance(tiny.network, state, loop.embed(tiny.network, [7, 8, 9], len(prompts)))
    for row, prompt in enumerate(prompts):
        expected_slots, expected = plain(tiny, prompt, then=[7, 8, 9], latents=latents)
        assert_close(list(slots[row]), expected_slots, atol=1e-4, rtol=1e-4)
        assert_close(outputs[row], expected[-3:], atol=1e-4, rtol=1e-4)


def test_a_step_leaves_its_state_untouched(tiny):
    state, _ = loop.think(tiny.network, loop.read(tiny.network, [[1, 2, 3], [4]]), 1)
    first = loop.think(tiny.network, state, 3)[1]
    loop.think(tiny.network, state._replace(output=-state.output), 3)
    assert torch.equal(loop.think(tiny.network, state, 3)[1], first)


def test_decoding_is_greedy(tiny, plain):
    (solution,) = tiny.solve([QUESTION], max_new_tokens=4)
    written = [tiny.vocabulary[END]]
    for _ in range(4):
        _, outputs = plain(tiny, tiny.vocabulary.prompt(QUESTION), then=written)
        written.append(int(tiny.network.lm_head(outputs[-1]).argmax()))
    assert (solution.token_ids, solution.finished, solution.answer) == (written[1:], False, "")


def test_solutions_keep_their_order_across_batches(small, monkeypatch):
    longer = "Ben makes 2 small and 3 large cups a day for 4 days. Then Ben loses 1. How many cups is that in all?"
    monkeypatch.setattr(model, "MAX_BATCH", 2)
    solutions = small.solve([QUESTION, longer, QUESTION.upper()])
    assert [solution.answer for solution in solutions] == ["104", "19", "104"]
    assert small.vocabulary.decode(solutions[0].token_ids) == "### 104"
    assert solutions[0].finished and solutions[0].feedback.shape == (6, 96)
    assert small.solve([]) == []
    assert replace(small, latents=0).solve([QUESTION])[0].feedback.shape == (0, 96)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("Ann has 4 zebras.", "question 2: .* does not know the word 'zebras'"),
        ("Ann has 1.5 pens.", "word '1.5'"),
        ("Ann has 1,120 pens.", "word '1,120'"),
        ("pens " * 50, "question 2: too long"),
        ("  ", "empty"),
        ("Ann has <|latent|> pens.", "control token"),
    ],
)
def test_what_the_model_cannot_read_is_refused(small, question, message):
    with pytest.raises(ValueError, match=message):
        small.solve([QUESTION, question])


def test_the_longest_question_that_fits_runs(tiny):
    assert len(tiny.solve(["pens " * (64 - 1 - 3 - 8)])[0].token_ids) == 8


def test_a_bare_string_is_not_a_list_of_questions(small):
    with pytest.raises(ValueError, match="list of questions"):
        small.solve(QUESTION)
