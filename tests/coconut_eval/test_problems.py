import json
import random
import re
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coconut_eval import stories
from coconut_eval.data import problems
from coconut_eval.data.pairs import conflict_pairs, sum_pairs
from coconut_eval.data.problems import read_problems
from rlt.engine.answers import as_number

ROWS = [
    ("Zoë’s shelf #3 holds 1,200 | 50 books?", ("<<1200+50=1250>>",), "1,250"),  # noqa: RUF001
    ("No steps\u2028here?", (), "-3"),
    ("Half of 32?", ("<<32/2=16.00>>", "<<1/4=1/4>>"), "16"),
]


def render(rows, form):
    if form == "lines":
        return "".join(f"{question}||{' '.join(steps)} #### {answer}\n" for question, steps, answer in rows)
    if form == "coconut":
        return json.dumps(
            [{"question": q, "steps": list(steps) or [""], "answer": a} for q, steps, a in rows], indent=1
        )
    worked = [{"Question": q, "answer": f"So {' and '.join(steps)}\n#### {a}"} for q, steps, a in rows]
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in worked)


def read(folder, content, **options):
    path = folder / "problems.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_problems(path, **options)


@pytest.mark.parametrize("form", ["lines", "coconut", "openai"])
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff\n" + text.replace("\n", "\r\n\r\n"), str.rstrip])
def test_the_three_formats_agree_however_they_are_saved(tmp_path, form, saved):
    found = read(tmp_path, saved(render(ROWS, form)))
    assert [(one.question, one.steps, one.answer) for one in found] == ROWS
    assert found[2].values == ("16", None)


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n|"), max_size=20), min_size=1, max_size=4),
    st.sampled_from(["lines", "coconut", "openai"]),
)
def test_any_question_survives(tmp_path_factory, questions, form):
    rows = [(f"Q{question}?", ("<<1+1=2>>",), "2") for question in questions]
    found = read(tmp_path_factory.mktemp("any"), render(rows, form))
    assert [one.question for one in found] == [row[0] for row in rows]


@given(st.lists(st.sampled_from([*"[]{},:\n 1", '"question"', '"answer"', '"steps"', "||", "####", "<<1=1>>"])))
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, pieces):
    try:
        assert all(one.answer for one in read(tmp_path_factory.mktemp("junk"), "".join(pieces)))
    except ValueError as error:
        assert str(error).startswith("problems.txt")


@given(st.decimals(-(10**9), 10**9, places=3), st.sampled_from(["f", ",f", ".5f", "+f"]))
def test_numbers_compare_as_decimals_do(number, style):
    assert Decimal(as_number(format(number, style))) == number
    assert as_number(format(number, style)) == as_number(f"{number:f}")


@pytest.mark.parametrize("text", ["", ".", "-", "1,25", "0,250", "1.2.3", "1e3", "nan", "3/4", "12 apples"])
def test_other_text_is_no_number(text):
    assert as_number(text) is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My problems\nQ?|| #### 1\n", "line 1: expected one"),
        ("Q?|| #### 1\n\nQ?||<<1=1>>\n", "line 3: expected one"),
        ("Q?|| #### 1 R?|| #### 2\n", "line 1: expected one"),
        ("Q?||1+1=2 #### 2\n", "line 1: steps are written"),
        ("Q?|| #### 1,25\n", "line 1: the answer '1,25' is not a number"),
        ("|| #### 1\n", "line 1: the question is empty"),
        ('{"question": "Q", "answer": 1}\n{"question": "Q"}\n', 'line 2: .* "answer"'),
        ('{"question": "Q", "answer": 1}\n{"question": "Q\n', "line 2: .* not valid JSON"),
        (
            '[\n{"question": "Q", "answer": 1},\n{"question": "Q", "answer": 1, "steps": 3}]',
            'line 3: "steps"',
        ),
        ('[{"question": "Q", "answer": 1},', "not closed"),
        ("\n", "no problems"),
        ("Q?|| #### 1\ncafé?|| #### 1".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_a_bad_row_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_answers_may_be_text(tmp_path, shared):
    assert read(tmp_path, "Q?|| #### 3/4")[0].answer == "3/4"
    prosqa = read_problems(shared / "prosqa" / "valid.json")
    assert len(prosqa) == 300
    assert all(one.answer.endswith(".") and " is a " in one.answer and one.steps for one in prosqa)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(problems, "MAX_FILE_BYTES", 5)
    with pytest.raises(ValueError, match="over the limit"):
        read(tmp_path, "Q?|| #### 1")


def test_gsm8k_reads_with_its_known_oddities(shared):
    found = read_problems(shared / "gsm8k" / "test.txt")
    assert len(found) == 1319
    assert sum(not one.steps for one in found) == 18
    assert sum("," in one.answer for one in found) == 14
    assert sum("#" in one.question for one in found) == 1


def test_training_never_shows_a_held_out_triple_in_either_order():
    held_out = {*stories.triples("test"), *stories.triples("validation")}
    assert (len(stories.triples("test")), len(held_out)) == (192, 256)
    assert held_out.isdisjoint(stories.triples("calibration"))
    assert not any({(a, b, c), (b, a, c)} & held_out for a, b, c in stories.training_triples())


def test_the_split_is_the_one_that_the_shipped_model_was_trained_on():
    assert sum(index * (100 * a + 10 * b + c) for index, (a, b, c) in enumerate(stories.triples("test"))) == 13140922


def test_a_story_says_what_its_answer_computes():
    rng = random.Random(0)
    for story in (stories.training_story(rng) for _ in range(300)):
        question = story.problem.question
        b = -abs(story.b) if re.search("less|minus", question) else abs(story.b)
        d = -abs(story.d) if re.search("loses|sells", question) else abs(story.d)
        assert sorted(map(int, re.findall(r"\d+", question))) == sorted(abs(n) for n in (story.a, b, story.c, d) if n)
        assert int(story.problem.answer) == (story.a + b) * story.c + d > 0
        assert len(story.problem.steps) in (2, 3)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_donors_change_sum_and_multiplier_within_their_split(split):
    pairs = conflict_pairs(split, len(stories.triples(split)), seed=3)
    assert {(pair.recipient.a, pair.recipient.b, pair.recipient.c) for pair in pairs} == set(stories.triples(split))
    for _, own, donor, hybrid in pairs:
        assert own.a + own.b != donor.a + donor.b and own.c != donor.c and own.wording == donor.wording
        assert (donor.a, donor.b, donor.c) in stories.triples(split)
        assert hybrid.values[-1] == (donor.a + donor.b) * own.c
        assert len({own.values[-1], donor.values[-1], hybrid.values[-1]}) == 3
    assert conflict_pairs(split, 5, seed=3) == pairs[:5] != conflict_pairs(split, 5, seed=4)


@pytest.mark.parametrize("same_labels", [False, True])
def test_the_engines_pairs_change_the_sum_or_the_multiplier_alone(same_labels):
    def triple(question):
        (addends,) = re.findall(r"(\d) (?:red and|small and|\w+ plus) (\d)", question)
        (multiplier,) = (Counter(re.findall(r"\d", question)) - Counter(addends)).elements()
        return (*map(int, addends), int(multiplier))

    pairs = sum_pairs(40, 1, same_labels)
    assert Counter(pair.split for pair in pairs)["test"] == 40
    assert {pair.kind for pair in pairs} == ({"sum", "multiplier"} if same_labels else {"sum"})
    for pair in pairs:
        (a, b, c), (x, y, z) = triple(pair.recipient), triple(pair.donor)
        assert {(a, b, c), (x, y, z)} <= set(stories.triples(pair.split))
        assert (pair.recipient_label, pair.donor_label) == (str(a + b), str(x + y))
        assert (pair.recipient_answer, pair.donor_answer) == (str((a + b) * c), str((x + y) * z))
        assert (a + b == x + y, c == z) == (pair.kind == "multiplier", pair.kind == "sum")
