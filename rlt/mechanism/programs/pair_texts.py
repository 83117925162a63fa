"""The programs of each pair as text, which a report shows beside the trials."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlt.mechanism.programs.pairs import Pairs
from rlt.reporting.parts import PairText
from rlt.runs.files import Row
from rlt.runs.trials import Trial
from rlt.tasks import Programs

MOST_TOKENS = 64  # on each side of the swap; the middle of a longer stretch is left out
SWAP_MARK = "\N{BOX DRAWINGS LIGHT VERTICAL}"


@dataclass(frozen=True)
class PairTexts(Trial):
    """All the pairs of one site, as a list for each of their parts."""

    kind = "pair_texts"
    length: int
    step: int
    is_swept: bool
    pairs: list[int]
    recipients: list[str]  # up to the swap
    donors: list[str]
    endings: list[str]  # which both share
    recipient_answers: list[str]
    donor_answers: list[str]


def texts_of(pairs: Pairs, is_swept: bool) -> PairTexts:
    symbols, answers, expected = np.array(pairs.task.symbols), np.array(pairs.task.answers), pairs.expected()

    def written(programs: Programs) -> list[str]:
        if programs.shape[1] <= MOST_TOKENS:
            return [" ".join(program) for program in symbols[programs].tolist()]
        starts, ends = written(programs[:, : MOST_TOKENS // 2]), written(programs[:, -MOST_TOKENS // 2 :])
        gap = f"[{programs.shape[1] - MOST_TOKENS:,} tokens left out]"
        return [f"{start} {gap} {end}" for start, end in zip(starts, ends, strict=True)]

    return PairTexts(
        pairs.length,
        pairs.step,
        is_swept,
        pairs.ids.tolist(),
        recipients=written(pairs.recipient[:, : pairs.read]),
        donors=written(pairs.donor[:, : pairs.read]),
        endings=written(pairs.recipient[:, pairs.read :]),
        recipient_answers=answers[expected["recipient"]].tolist(),
        donor_answers=answers[expected["donor"]].tolist(),
    )


def pairs_at(stored: Sequence[Row], length: int, step: int, is_swept: bool = False) -> dict[int | str, PairText]:
    """By pair. A run of an earlier release stored none."""
    return {
        pair: PairText(
            f"{row['recipients'][index]} {SWAP_MARK} {row['endings'][index]}",
            row["recipient_answers"][index],
            f"{row['donors'][index]} {SWAP_MARK} {row['endings'][index]}",
            row["donor_answers"][index],
        )
        for row in stored
        if (row["length"], row["step"], row["is_swept"]) == (length, step, is_swept)
        for index, pair in enumerate(row["pairs"])
    }
