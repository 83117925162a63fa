import contextlib
import csv
import io
import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from huginn_eval.prompts.templates import template_pairs
from rlt.data.pair_files import REQUIRED, parse_pairs, read_pairs
from rlt.engine.pairs import Pair, assign_groups, assign_splits, check_splits

HEADER = ",".join(REQUIRED)
ROWS = [("Café, or thé? I say", "café", "Café, or eau? I say", "eau"), ("=1+1 is", "2", "=1+2 is", "3")]
PAIRS = [Pair(*row, group=min(row[0], row[2])) for row in ROWS]


def as_csv(rows, header=REQUIRED, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def as_json_lines(rows):
    return "\n".join(json.dumps(dict(zip(REQUIRED, row, strict=True)), ensure_ascii=False) for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        as_csv(ROWS),
        as_csv(ROWS).replace(" ", "\xa0"),
        "\ufeff" + as_csv(ROWS, delimiter=";"),
        as_csv(ROWS, delimiter="\t", lineterminator="\r"),
        as_csv(ROWS, ["Recipient", "Recipient Answer", " DONOR ", "donorAnswer"], quoting=csv.QUOTE_ALL),
        "My pairs,,,\n\n" + as_csv([ROWS[0], [], ["", "", "", ""], ROWS[1]]),
        as_csv([(f"{a} ", f" {b}", f"{c} ", f" {d}") for a, b, c, d in ROWS]).replace("é", "e\u0301"),
        "\ufeff" + as_json_lines(ROWS).replace("\n", "\r\n\r\n").replace('"2"', "2"),
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "pairs").write_bytes(text.encode())
    assert read_pairs(tmp_path / "pairs") == PAIRS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no header"),
        (HEADER, "no pairs"),
        (f"{HEADER}\na,1,250,b,2", "line 2 has more cells"),
        (f"{HEADER}\na,1,b", "line 2: donor_answer is missing"),
        (f"{HEADER}\na,16,b,16.00", "line 2: both answers"),
        (f"{HEADER}\na,1,a,2", "same prompt"),
        (f"{HEADER}\na,1,b,2\na,1,b,2", "line 3 repeats"),
        (f'{HEADER}\n"a,1,b,2\nc,1,d,2', "unexpected end"),
        (f"{HEADER},split\na,1,b,2,train", "split is 'train'"),
        (f"{HEADER},split\na,1,b,2,test\nc,1,d,2,", "line 3: split is missing"),
        (f"{HEADER}\n" + "a,1,b,2\n" * 10_001, "too many"),
        ('{"recipient": "a"', "line 1 is not one whole JSON object"),
        (as_json_lines([("a", True, "b", False)]), "not text or a number"),
    ],
    ids=lambda value: value[-20:],
)
def test_faults_are_named(text, message, tmp_path):
    (tmp_path / "mine.csv").write_text(text)
    with pytest.raises(ValueError, match=f"mine.csv: .*{message}"):
        read_pairs(tmp_path / "mine.csv")


def test_other_encodings_are_refused(tmp_path):
    (tmp_path / "mine.csv").write_bytes(as_csv(ROWS).encode("cp1252"))
    with pytest.raises(ValueError, match="not UTF-8"):
        read_pairs(tmp_path / "mine.csv")


cells = st.text('ab ,;"\n\t|$<{é\u2028', max_size=8)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_text_survives_both_formats(texts, delimiter):
    rows = [(f"{i}{a}.", f"x{b}x", f"{i}{a}!", f"y{b}y") for i, (a, b) in enumerate(texts)]
    assert (
        parse_pairs(as_csv(rows, delimiter=delimiter))
        == parse_pairs(as_json_lines(rows))
        == assign_groups([Pair(*row) for row in rows])
    )


@given(st.sampled_from([f"{HEADER}\n", "{", ""]), st.text('ab1,;"\n{}[]: ', max_size=40))
def test_noise_gives_pairs_or_a_message(start, noise):
    with contextlib.suppress(ValueError):
        assert all(isinstance(pair, Pair) for pair in parse_pairs(start + noise))


def test_pairs_that_share_a_prompt_share_a_split():
    pairs = [Pair(f"{i}a", "x", f"{i}{other}", "y") for i in range(40) for other in "bc"]
    split = assign_splits(assign_groups(pairs))
    check_splits(split)
    assert Counter(pair.split for pair in split) == {"calibration": 8, "validation": 16, "test": 56}
    assert assign_splits(assign_groups(pairs[::-1])) == split[::-1]
    with pytest.raises(ValueError, match="'0a' is in two splits"):
        check_splits([pairs[0], replace(pairs[1], split="validation")])


def test_the_templates_are_many_distinct_minimal_pairs():
    pairs = template_pairs()
    check_splits(pairs)
    assert len({text for pair in pairs for text in (pair.recipient, pair.donor)}) == 2 * len(pairs) >= 400
    assert len({(pair.kind, pair.split) for pair in pairs}) == 3 * 3
    for pair in pairs:
        assert sum(a != b for a, b in zip(pair.recipient.split(), pair.donor.split(), strict=True)) == 1
        if pair.kind == "arithmetic":
            for side, answer in pair.answers.items():
                _, a, operation, b, _ = getattr(pair, side).split()
                operations = {"+": int.__add__, "plus": int.__add__, "-": int.__sub__, "times": int.__mul__}
                assert int(answer) == operations[operation](int(a), int(b))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER},notes\na,7,b,1,250", "line 2: the comma in 1,250"),
        (f"{HEADER},,\na,7,b,8,,\nc,7,d,1,250,", "line 3: the comma in 1,250"),
        (f"{HEADER},notes\na,1,250,b,7", "the comma in 1,250"),
        (f"{';'.join(REQUIRED)}\na;1,5;b;1.250", "1.250 is ambiguous"),
    ],
)
def test_an_ambiguous_number_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_pairs(text)


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        (f'{HEADER},notes\na,7,b,"1,250",\nc,7,d,"1",250', ["1,250", "1"]),
        (f"{HEADER},id\na,7,b,1,99\nc,7,d,1,100", ["1", "1"]),
        (f"[draft] pairs\n{HEADER}\na,7,b,1.250", ["1.250"]),
    ],
)
def test_what_is_not_ambiguous_is_read(text, answers):
    assert [pair.donor_answer for pair in parse_pairs(text)] == answers


def test_pairs_are_grouped_by_their_column_and_by_shared_prompts():
    pairs = parse_pairs(f"{HEADER},group\na,1,b,2,x\nc,1,d,2,x\nd,2,e,3,\nf,1,g,2,\nh,1,i,2,y")
    assert [pair.group for pair in pairs] == ["a", "a", "a", "f", "h"]
    assert len({pair.group for pair in template_pairs()}) == 92
