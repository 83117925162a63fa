"""Scoring, on the released tokenizer."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from huginn_eval.loading.sources import locate
from huginn_eval.loading.tokens import depth_prompter
from huginn_eval.prompts.templates import template_pairs
from rlt.engine.answers import judge
from rlt.engine.cases import at_decision, encode
from rlt.engine.decoding import decode
from rlt.engine.looped import Looped
from rlt.engine.pairs import Pair

START, END_TURN = 65504, 65508


def speaking(prompter):
    model = Looped()
    model.prompter = prompter
    return model


@pytest.fixture(scope="module")
def prompter(reference):
    return depth_prompter(locate(reference / "released"), chat=False)


@pytest.mark.parametrize(
    ("answers", "text", "outcome"),
    [
        (("Paris", "Rome"), " Paris.", "recipient"),
        (("Paris", "Rome"), "Rome, of course", "donor"),
        (("Paris", "Rome"), " Parisian", "other"),
        (("Paris", "Rome"), " Paris", "recipient"),
        (("Kathmandu", "Kandahar"), " Kandahar is", "donor"),
        (("Kathmandu", "Kandahar"), " Kathleen", "other"),
        (("New", "New York"), " New York City", "donor"),
        (("New", "New York"), " New Delhi", "recipient"),
        (("1", "12"), " 12\n", "donor"),
        (("1", "12"), "1. Then", "recipient"),
        (("1", "12"), " 1.5", "other"),
        (("1", "12"), " 12,000", "other"),
        (("1", "12"), " 123", "other"),
        (("1", "12"), " 1/2", "other"),
        (("1", "12"), " 12.00 each", "donor"),
        (("1", "12"), " 12.005", "other"),
        (("1.5", "12"), " 1.50.", "recipient"),
        (("1.5", "12"), " 1.501", "other"),
        (("1,250", "16.00"), " 1250 in all", "recipient"),
        (("1,250", "16.00"), " 16.", "donor"),
        (("北京", "東京"), "東京です", "donor"),
        (("Paris", "Rome"), "", "other"),
        *((("3", "7"), text, "other") for text in (" 3:30", " 3 1/2", " 3 million", " 7 + 8 = 15", " 3½", " 7x2")),
        (("3", "7"), " 7 - the answer", "donor"),
        (("3", "7"), " 3 miles\n+ 4", "recipient"),
        (("Guinea", "can"), " Guinea-Bissau", "other"),
        (("Guinea", "can"), " can't", "other"),
        (("Guinea", "can"), " can' is the word", "donor"),
        (("15", "-5"), " $15.", "recipient"),
        (("15", "-5"), " \N{MINUS SIGN}5 degrees", "donor"),
        (("15", "-5"), " 5", "other"),
        (("15", "-5"), " -15", "other"),
        (("0.5", "5"), " .5", "recipient"),
    ],
)
def test_a_scripted_model_is_scored_by_its_text(prompter, answers, text, outcome):
    case = encode(Pair("It is", answers[0], "He is", answers[1]), prompter, 0, None)
    script = [*prompter.tokenizer.encode(text, add_special_tokens=False).ids, END_TURN]
    subject = speaking(prompter)

    def prepare(batch):
        (written,) = {one.recipient[len(case.recipient) :] for one in batch}
        assert list(written) == script[: len(written)] and batch[0].donor[len(case.donor) :] == written
        logits = torch.nn.functional.one_hot(torch.tensor([script[len(written)]])).float()
        return lambda arm, rows: SimpleNamespace(model=subject, logits=lambda: logits)

    assert decode(subject, [case], ["arm"], prepare)["arm"][0].outcome == outcome


words = st.text("a10./ ", min_size=1, max_size=4).map(str.strip).filter(bool)


@given(words, words, st.text("a10./ ", max_size=6))
def test_an_early_verdict_is_the_final_one(first, second, tail):
    answers, text = {"recipient": first, "donor": second}, first + tail
    verdicts = {judge(text[:end], answers, finished=False) for end in range(len(text) + 1)}
    assert verdicts <= {None, judge(text, answers, finished=True)}


def test_there_is_one_start_token_however_the_prompt_is_made(prompter, reference):
    chat = depth_prompter(locate(reference / "released"), chat=True).prompt("Hello")
    assert prompter.prompt("Hello") == prompter.prompt("<|begin_text|>Hello") == prompter.tokenizer.encode("Hello").ids
    assert chat.count(START) == prompter.prompt("Hello").count(START) == 1
    assert prompter.tokenizer.decode(chat, skip_special_tokens=False) == (
        "<|begin_text|><|begin_header|>user<|end_header|>\n\nHello<|end_turn|><|begin_header|>Huginn<|end_header|>\n\n"
    )
    assert {65505, END_TURN} <= prompter.stop


def test_two_hundred_templates_align_under_the_released_tokenizer(prompter):
    cases = [encode(pair, prompter, 0, 4096) for pair in template_pairs()]
    assert 200 <= sum(case.aligned for case in cases) < len(cases)


def test_the_decision_is_the_first_token_that_differs(prompter):
    cases = [
        encode(Pair("a is", first, "b is", second), prompter, 0, None) for first, second in [("12", "15"), ("1", "12")]
    ]
    (decision,) = at_decision(cases, speaking(prompter))
    assert prompter.decode(decision.donor) == "b is 1"
    assert [prompter.decode([token]) for token in decision.tokens] == ["2", "5"]


def test_a_pair_beyond_the_context_is_refused(prompter):
    with pytest.raises(ValueError, match="context is 4096"):
        encode(Pair("a " * 5000, "1", "b", "2"), prompter, 0, 4096)
