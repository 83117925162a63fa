"""Turn a file of bAbI into a file for `task=examples`: one row for each question, with its story so far.

python examples/babi.py qa1_single-supporting-fact_train.txt qa1_train.csv

The bAbI tasks are by Jason Weston, Antoine Bordes, Sumit Chopra, Alexander M. Rush, Bart van Merrienboer, Armand
Joulin and Tomas Mikolov: "Towards AI-Complete Question Answering: A Set of Prerequisite Toy Tasks" (2015). The data is
copyright Facebook, Inc., under CC BY 3.0. Each row carries that credit in its column `source`.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path

CREDIT = "bAbI 1.2 (Weston et al. 2015), (c) Facebook, Inc., CC BY 3.0; reformatted"


def questions(path: Path) -> Iterator[tuple[str, str, str]]:
    """Each question's input, answer and story. The supporting facts are left out, so the model must find them."""
    facts: list[str] = []
    stories = 0
    for line in path.read_text(encoding="utf-8").splitlines():
        number, _, text = line.partition(" ")
        if number == "1":
            facts = []
            stories += 1
        sentence, *labels = (part.strip() for part in text.split("\t"))
        if labels:
            yield " ".join([*facts, sentence]), labels[0], f"{path.stem}-{stories}"
        else:
            facts.append(sentence)


def convert(source: Path, target: Path) -> None:
    rows = [(*question, CREDIT) for question in questions(source)]
    with target.open("x", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("input", "answer", "group", "source"), *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Turn a file of bAbI into a CSV file of examples.")
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path, help="a file that does not exist yet")
    convert(**vars(parser.parse_args()))
