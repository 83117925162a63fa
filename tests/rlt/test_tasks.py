"""Each task against a plain solver that reads only the program's text."""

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


SOLVERS = {
    "register": register,
    "lookup": register,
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


@given(st.sampled_from(list(SOLVERS)), st.lists(st.sampled_from(["+1", "neg", "1", "+", "12", "a=1", "é", "$x$"])))
def test_any_text_is_solved_or_refused(name, words):
    task = make_task(name)
    try:
        program = task.parse(" ".join(words))
    except ValueError as error:
        assert "token" in str(error) or "program" in str(error)
    else:
        assert task.answers[task.solve(np.array([program]))[0, -1]] == SOLVERS[name](words)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("register", "+3 +7 neg", r"token 2, '\+7'"),
        ("register", " ", "empty"),
        ("register", "+1 " * 20_000, "limit is 16,384"),
        ("mod5", "3 + * 2", r"token 3, '\*', is out of place: expected a digit"),
        ("mod5", "3 +", "ends too early"),
        ("lookup", "a=1 c=2 b=0 d=0 +a", "token 2, 'c=2'.*binding of b"),
        ("lookup", "a=1 b=2 c=0 d=0 a=3", "token 5.*an operation"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_program_names_its_fault(name, text, message):
    with pytest.raises(ValueError, match=message):
        make_task(name).parse(text)


def test_streams_are_separate_and_addressed():
    task = Register()
    assert (task.draw(200, 16, 0, "test")[:10] == task.draw(10, 16, 0, "test")).all()
    streams = [task.draw(64, 16, seed, name) for seed in (0, 1) for name in ("validation", "test")]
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
