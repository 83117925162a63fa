"""The numbers that a question gives without writing them in digits: in words, as units, or as percentages."""

import re
from fractions import Fraction

from coconut_eval.data.arithmetic import exact
from coconut_eval.data.problems import NUMBER_IN_TEXT

PERCENT = r"\s?(?:%|per\s?cent)"
SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
ORDINALS = "third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
CARDINALS = {
    **{word: number for number, word in enumerate([*SMALL.split(), "seventeen", "eighteen", "nineteen"])},
    **{word: 10 * number for number, word in enumerate(TENS.split(), 2)},
}
# By a pattern for a whole word, less any plural ending.
CUES = {
    **{word: str(number) for word, number in CARDINALS.items()},
    **{word: f"1 {number} 1/{number}" for number, word in enumerate(ORDINALS.split(), 3)},
    r"twice|doubl\w+|pair|couple|both|twin": "2",
    r"thrice|tripl\w+": "3",
    r"quadrupl\w+": "4",
    r"half|halve[ds]?": "1 2 1/2",
    "quarter": "1 4 1/4 25",
    "dozen": "12",
    "hundred|century|centuries": "100",
    "thousand|kilo\\w+|kg|km|ml|milli(?:liter|meter|gram)": "1000",
    "million": "1000000",
    "decade": "10",
    "hour|hourly|minute": "60",
    "day|daily": "24",
    "week|weekly": "7",
    "weekday": "5",
    "weekend": "2",
    "month|monthly": "4 12 30",
    "year|yearly|annual|annually": "12 52 365",
    "foot|feet|inch|inche": "12",
    "yard": "3",
    "pound|ounce": "16",
    "cent|penny|pennie|centimeter|cm": "100",
    "dime": "10 1/10",
    "nickel": "5 1/20",
}


def percentages(question: str) -> set[Fraction]:
    return {exact(number) for number in re.findall(f"({NUMBER_IN_TEXT.pattern}){PERCENT}", question)}


def implied_numbers(question: str) -> set[Fraction]:
    """
    >>> [str(number) for number in sorted(implied_numbers("Twenty-one hens lay 3 dozen eggs."))]
    ['1', '12', '20', '21']
    """
    text = question.lower()
    cued = [numbers for cue, numbers in CUES.items() if re.search(rf"\b(?:{cue})s?\b", text)]
    found = {Fraction(number) for numbers in cued for number in numbers.split()}
    for tens, units in re.findall(rf"\b({TENS.replace(' ', '|')})[- ](\w+)", text):
        found.add(Fraction(CARDINALS[tens] + CARDINALS.get(units, 0)))
    if re.search(PERCENT, text):
        found |= {Fraction(100), Fraction(1, 100), *(share / 100 for share in percentages(text))}
    return found
