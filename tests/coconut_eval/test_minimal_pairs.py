import re
from fractions import Fraction

import pytest

from coconut_eval.data.arithmetic import Calculation
from coconut_eval.data.minimal_pairs import pairs_of, vary
from coconut_eval.data.problems import Problem, read_problems


def varied(question, steps, answer, seed=0):
    return vary(Problem(question, tuple(f"<<{step}>>" for step in steps.split()), answer), seed)


@pytest.mark.parametrize(
    ("question", "steps", "answer", "solve"),
    [
        ("Of {} eggs she eats three and sells the rest at $2.", "16-3=13 13*2=26", "26", lambda n: (n - 3) * 2),
        ("It costs ${}, and 10% more in tax.", "1200*.1=120 1,200+120=1320", "1,320", lambda n: n + Fraction(n, 10)),
        ("Share {} pens among 4.", "48/4=12", "12", lambda n: Fraction(n, 4)),
        ("Buy {} at $0.10 and one at $0.20.", "7*0.1=.7 .7+.2=.9", "0.90", lambda n: Fraction(n + 2, 10)),
    ],
)
def test_a_donors_answer_is_its_storys(question, steps, answer, solve):
    old = re.match(r"\d+", steps)[0]
    found = [varied(question.format(f"{int(old):,}"), steps, answer, seed) for seed in range(12)]
    for one in found:
        new = int(one.change.partition(" to ")[2].replace(",", ""))
        assert one.donor == question.format(f"{new:,}") != one.recipient
        assert Fraction(one.donor_answer) == solve(new) and ("." in one.donor_answer) <= ("." in answer)
    assert len({one.donor for one in found}) > 1


@pytest.mark.parametrize(
    ("question", "steps", "answer", "reason"),
    [
        ("Add 17 and 4.", "", "21", "no steps"),
        ("Add 17 and 4.", "17+4=21", "Ann", "no number"),
        ("Add 17 and 4.", "17+4=22", "22", "not an exact"),
        ("Share 17 among 3.", "17/3=5.67", "5.67", "not an exact"),
        ("Square 17 2.", "17**2=289", "289", "not an exact"),
        ("Solve for 17.", "17=17", "17", "not an exact"),
        ("Add 17 and 4.", "17+4=21", "42", "not the answer"),
        ("Add 17 and 4, times 3.", "21*3=63", "63", "from nowhere"),
        ("Take the larger of 17 * 2 and 4 * 3.", "4*3=12 17*2=34", "34", "result is never used"),
        ("For 2 days she gets 17.", "17+17=34", "34", "question is never used"),
        ("She has 17 and he has 17.", "17+17=34", "34", "safe"),
        ("She has 17 pens. Give each of the seventeen 3 caps.", "17*3=51", "51", "safe"),
        ("She has 21 pens. Give each of the twenty-one 3 caps.", "21*3=63", "63", "safe"),
        ("He has 12. She has 3 rows of 4.", "3*4=12 12+12=24", "24", "safe"),
        ("She walks 60 miles in 2 hours. How many minutes a mile?", "2*60=120 120/60=2", "2", "safe"),
        ("A hen lays 7 a day. How many in 3 weeks?", "7*3=21 21*7=147", "147", "safe"),
        ("Her 5 marks are 1, 1, 4, 4 and 0. The mean?", "1+1+4+4+0=10 10/5=2", "2", "safe"),
        ("Of 40 pets, 17 are cats and 23 dogs. How many legs are not the cats'?", "40-17=23 23+23=46", "46", "safe"),
        ("It is 3/16 of 4.", "3/16*4=.75", "0.75", "safe"),
        ("From 3 to 11 pm.", "11-3=8", "8", "safe"),
        ("Take 25% of 4.", "25/100*4=1", "1", "safe"),
        ("Add 17 pens to 3 bags, then take 3 bags and 17.", "17+3=20", "20", "safe"),
        ("He gets $2 for the first 6 days of a week, and $3 on the last.", "6*2=12 12+3=15", "15", "safe"),
        ("She has 17 pens and loses 3. Each costs $14.", "17-3=14 14*14=196", "196", "safe"),
        (
            "She has 17 pens, loses 3, and sells each for a fortnight's fourteen.",
            "17-3=14 14*14=196",
            "196",
            "no change",
        ),
        ("Share 9 pens among 3.", "9/3=3", "3", "no change"),
    ],
)
def test_a_problem_in_doubt_gives_no_pair(question, steps, answer, reason):
    found = varied(question, steps, answer)
    assert reason in found.result and found.donor is None and pairs_of([found]) == []


def test_a_change_keeps_to_its_side_of_a_threshold():
    for seed in range(20):
        donor = varied("Past 40 days she gets $2. She works 45.", "45-40=5 5*2=10", "10", seed).donor
        limit, _, worked = map(int, re.findall(r"\d+", donor))
        assert worked > limit


@pytest.mark.parametrize("text", ["__import__('os')", "2**3", "7//2", "1/0", "2(3)", "1.2.3", "x+1", "", "(" * 200])
def test_only_the_four_operations_are_computed(text):
    with pytest.raises(ValueError):
        Calculation.parse(text).value()


@pytest.mark.slow
def test_gsm8k_gives_the_documented_pairs(shared):
    found = [vary(problem, 0) for problem in read_problems(shared / "gsm8k/test.txt")]
    kept = [one for one in found if one.donor]
    assert (len(kept), len(found)) == (498, 1319)
    for one in kept:
        assert sum(a != b for a, b in zip(one.recipient.split(), one.donor.split(), strict=True)) == 1
