from itertools import count

import pytest

import rlt
from tests.rlt.engine.toys import write_pairs


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """`rlt.examine` on rows of pairs, without the report's files, whose figures take most of a small run's time."""
    monkeypatch.setattr("rlt.runs.run.export", lambda results: None)
    numbers = count()

    def run(model, experiment, rows=None, columns="recipient recipient_answer donor donor_answer", **options):
        prompts = rows and write_pairs(tmp_path / "pairs.csv", rows, columns)
        out = str(tmp_path / f"run{next(numbers)}")
        return rlt.examine(model, experiment, prompts=prompts, logger="none", out=out, **options)

    return run
