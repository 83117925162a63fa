"""Each task against a plain solver that reads only the program's text."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlt.plugins import import_plugin
from rlt.tasks import Register, Task, make_task


def register(words):
    value, table = 0, {}
    for word in words:
        if "=" in word:
            table[word[0]] = int(word[2])
        else:
            value = -value if word == "neg" else value + int(table.get(word[1], word[1]))
    return str(value % 5)


def swaps(words):
    items = list("12345")
    for first, second in (word for word in words if word != "id"):
        i, j = int(first) - 1, int(second) - 1
        items[i], items[j] = items[j], items[i]
    return "".join(items)


def permutations(words):
    items = "12345"
    for word in words:
        items = "".join(items[int(position) - 1] for position in word)
    return items


def brackets(words):
    """Python's own value for the last number or bracket that is complete."""
    text = "".join(words).rstrip("+-*(")
    if text.endswith(")"):
        start = max(at for at in range(len(text)) if text[at:].count("(") == text[at:].count(")"))
        return str(eval(text[start:]) % 5)
    return str(eval(re.search(r"((?<![\d)])-)?\d$", text)[0]) % 5) if text else "0"


def addition(words):
    """Python's own sum, at the column that comes next."""
    question, equals, written = "".join(words).partition("=")
    digits = str(sum(int(operand[::-1]) for operand in question.split("+") if operand))
    digits = digits.zfill(question.find("+"))[::-1]
    return digits[len(written)] if equals and len(written) < len(digits) else "end"


SOLVERS = {
    "register": register,
    "lookup": register,
    "recall": register,
    "brackets": brackets,
    "addition": addition,
    "parity": lambda words: str(words.count("1") % 2),
    "s5_swaps": swaps,
    "s5": permutations,
    "mod5": lambda words: str(eval("".join(words).rstrip("+-*")) % 5),
}
EXAMPLES = [
    ("register", "+3 neg +1", "3"),
    ("lookup", "a=2 b=4 c=0 d=1 +b neg +1 +a", "4"),
    ("parity", "1 0 1 1", "1"),
    ("s5_swaps", "12 25", "25341"),
    ("s5", "21345 15342", "25341"),
    ("mod5", "3 + 4 * 2 - 1", "0"),
    ("recall", "c=1 a=2 +a c=4 neg +c", "2"),
    ("brackets", "( 3 - ( 2 * 4 ) )", "0"),
    ("addition", "5 2 + 7 9", "2"),
    ("addition", "9 9 9 + 1 = 0 0 0", "1"),
]


def agrees(task, solver):
    programs = task.draw(40, 15, 0, "test")
    return all(
        task.answers[value] == solver(task.text(program[: end + 1]).split())
        for program, values in zip(programs, task.solve(programs), strict=True)
        for end, value in enumerate(values)
    )


@pytest.mark.parametrize("name", SOLVERS)
def test_the_answer_after_every_token(name):
    assert agrees(make_task(name), SOLVERS[name])


def test_swaps_with_the_identity_reach_both_signs_at_one_length():
    tasks = make_task("s5_swaps"), make_task("s5_swaps", {"identity": True})
    assert agrees(tasks[1], swaps)
    assert tasks[1].symbols == (*tasks[0].symbols, "id")
    assert [len(set(task.solve(task.draw(4096, 16, 0, "test"))[:, -1])) for task in tasks] == [60, 120]


def test_minimal_lookup_pairs_differ_in_a_key_that_only_the_last_operation_reads():
    task = make_task("lookup")
    for programs in zip(*task.minimal_pairs(np.random.default_rng(0), 64, 9), strict=True):
        recipient, donor = (task.text(program).split() for program in programs)
        (binding,) = [own for own, other in zip(recipient, donor, strict=True) if own != other]
        assert "=" in binding
        assert recipient.index(f"+{binding[0]}") == len(recipient) - 1
        assert register(recipient) != register(donor)


def minimal_pairs(name, length):
    """The words of each pair, and the positions at which they differ."""
    task = make_task(name)
    for programs in zip(*task.minimal_pairs(np.random.default_rng(0), 64, length), strict=True):
        recipient, donor = (task.text(program).split() for program in programs)
        assert task.parse(" ".join(donor)) == programs[1].tolist()
        yield recipient, donor, np.flatnonzero(programs[0] != programs[1]).tolist()


def test_minimal_recall_pairs_differ_in_a_second_binding_that_only_the_last_operation_reads():
    for recipient, donor, (changed,) in minimal_pairs("recall", 9):
        key = recipient[changed][0]
        assert any(word.startswith(f"{key}=") for word in recipient[:changed])
        assert [word for word in recipient[changed + 1 :] if key in word] == [f"+{key}"] == recipient[-1:]
        assert register(recipient) != register(donor)


def test_minimal_bracket_pairs_differ_in_the_operand_that_waits_longest():
    for recipient, donor, changed in minimal_pairs("brackets", 16):
        assert (changed, len(recipient)) == ([1], 16)
        assert brackets(recipient[:-1]) == brackets(donor[:-1])


def test_minimal_addition_pairs_differ_only_in_the_carry_into_the_last_column():
    for recipient, donor, changed in minimal_pairs("addition", 4):
        assert changed == [2, 7]
        assert (int(addition(recipient)) - int(addition(donor))) % 10 in (1, 9)


def test_recall_samples_its_operations_in_the_stated_shares():
    task = make_task("recall")
    programs = [task.text(program).split() for program in task.draw(512, 16, 0, "test")]
    assert len({"".join(word[0] for word in words[:4]) for words in programs}) == 24  # every order of four keys
    operations = [word for words in programs for word in words[4:]]
    assert np.mean(["=" in word for word in operations]) == pytest.approx(0.25, abs=0.02)
    assert np.mean([word == "neg" for word in operations]) == pytest.approx(0.15, abs=0.02)


def test_brackets_have_every_length_and_a_left_operand_of_uniform_length():
    task = make_task("brackets")
    for length in range(1, 13):
        for program in task.draw(8, length, 0, "test"):
            assert len(task.parse(task.text(program))) == length
    texts = [task.text(program).replace(" ", "") for program in task.draw(1024, 8, 0, "test")]
    lefts = [len(re.match(r"\((-?\d|\(-?\d\))", text)[1]) for text in texts]
    assert np.bincount(lefts)[1:] / 1024 == pytest.approx([0.25] * 4, abs=0.05)


def test_sums_to_train_on_have_one_shorter_operand_and_are_right():
    task = make_task("addition")
    programs = task.sample_to_train(np.random.default_rng(0), 512, 4)
    sizes = set()
    for program in programs:
        first, second, written = re.split("[+=]", task.text(program).replace(" ", ""))
        assert (int(first[::-1]) + int(second[::-1])) % 10**4 == int(written[::-1])
        sizes.add((len(first.rstrip("0")), len(second.rstrip("0"))))
    assert sizes >= {(4, 1), (4, 2), (4, 4), (1, 4), (3, 4)}
    assert (programs[:, [3, 8]] == 0).mean() == pytest.approx(0.1 + 0.9 * 3 / 8, abs=0.05)


def test_recall_hybrids_take_the_table_as_it_is_at_the_site():
    task = make_task("recall", {"keys": 1})
    recipient, donor = (np.array([task.parse(text)]) for text in ("a=0 +a a=1 +a", "a=4 +a a=2 +a"))
    assert task.hybrids(recipient, donor, 3) == {"donor_register": (4 + 1) % 5, "donor_table": 0 + 2}


def test_a_wrong_solver_is_noticed():
    class NeverNegates(Register):
        def step(self, value, symbol):
            return (value + symbol + 1) % 5

    assert not agrees(NeverNegates(), register)


@pytest.mark.parametrize(("name", "text", "answer"), EXAMPLES)
def test_documented_examples(name, text, answer):
    task = make_task(name)
    assert task.answers[task.solve(np.array([task.parse(text)]))[0, -1]] == answer


def test_lookup_hybrids_take_one_part_each():
    task = make_task("lookup", {"keys": 2})
    recipient, donor = (np.array([task.parse(text)]) for text in ("a=1 b=0 +1 +a +a", "a=2 b=0 +4 +a +a"))
    assert task.hybrids(recipient, donor, 3) == {"donor_register": (4 + 1 + 1) % 5, "donor_table": (1 + 2 + 2) % 5}


@given(st.sampled_from(list(SOLVERS)), st.integers(0, 999), st.sampled_from([" ", ",", " , ", "\t", "  ", "\r\n"]))
def test_text_as_people_type_it(name, seed, separator):
    task = make_task(name)
    (program,) = task.draw(1, 7, seed, "test")
    assert task.parse(f"\ufeff {task.text(program).upper().replace(' ', separator)}\n") == program.tolist()


WORDS = ["+1", "neg", "1", "+", "12", "a=1", "é", "$x$", "(", ")", "-", "=", "+a"]


@given(st.sampled_from(list(SOLVERS)), st.lists(st.sampled_from(WORDS)))
def test_any_text_is_solved_or_refused(name, words):
    task = make_task(name)
    try:
        program = task.parse(" ".join(words))
    except ValueError as error:
        assert "token" in str(error) or "program" in str(error)
    else:
        assert task.answers[task.solve(np.array([program]))[0, -1]] == SOLVERS[name](task.text(program).split())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("register", "+3 +7 neg", r"token 2, '\+7'"),
        ("register", " ", "empty"),
        ("register", "+1 " * 20_000, "limit is 16,384"),
        ("mod5", "3 + * 2", r"token 3, '\*', is out of place: expected a digit"),
        ("mod5", "3 +", "ends too early"),
        ("recall", "c=1 a=2 b=0 +a +d", "token 5.*a binding of d before it is read"),
        ("recall", "a=3 +a", "ends too early.*more than 4 tokens"),
        ("brackets", "3 + 4", r"token 2, '\+'.*brackets of its own"),
        ("brackets", "( 3 + 4 * 2 )", r"token 5, '\*'.*expected \)"),
        ("brackets", "( - ( 3 ) )", "token 3.*expected a digit"),
        ("brackets", "( 3 + ( 4 )", r"ends too early.*expected \)"),
        ("addition", "5 2", "ends too early.*a second number"),
        ("addition", "5 + = 1", "token 3.*expected a digit"),
        ("addition", "5 + 2 + 1", "token 4.*expected a digit or ="),
        ("addition", "5 + 7 = 2 1", "2 digits after =, where at most 1"),
        ("lookup", "a=1 c=2 b=0 d=0 +a", "token 2, 'c=2'.*binding of b"),
        ("lookup", "a=1 b=2 c=0 d=0 a=3", "token 5.*an operation"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_program_names_its_fault(name, text, message):
    with pytest.raises(ValueError, match=message):
        make_task(name).parse(text)


@pytest.mark.parametrize("name", ["register", "recall", "brackets", "addition"])
def test_streams_are_separate_and_addressed(name):
    task = make_task(name)
    assert (task.draw(200, 16, 0, "test")[:10] == task.draw(10, 16, 0, "test")).all()
    streams = [task.draw(64, 16, seed, split) for seed in (0, 1) for split in ("validation", "test")]
    assert len({tuple(program) for stream in streams for program in stream}) == 4 * 64


def test_unknown_tasks_options_and_plugins_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no task 'sort'.*register"):
        make_task("sort")
    with pytest.raises(ValueError, match="options of the task lookup"):
        make_task("lookup", {"kes": 3})
    with pytest.raises(ValueError, match="already a built-in"):
        type("Mine", (Task,), {"name": "parity"})
    (tmp_path / "json.py").touch()
    with pytest.raises(ValueError, match="name of another module"):
        import_plugin(str(tmp_path / "json.py"))


@pytest.mark.parametrize(
    ("name", "tight", "spaced"),
    [("mod5", "3+4*2-1", "3 + 4 * 2 - 1"), ("parity", "101101", "1 0 1 1 0 1"), ("register", "+3NEG +1", "+3 neg +1")],
)
def test_tokens_need_no_spaces_where_one_reading_fits(name, tight, spaced):
    assert make_task(name).parse(tight) == make_task(name).parse(spaced)


def test_tokens_that_run_together_in_two_ways_are_refused():
    task = type("Tally", (Task,), {"symbols": ("1", "11", "2")})()
    with pytest.raises(ValueError, match="more than one way"):
        task.parse("1112")
