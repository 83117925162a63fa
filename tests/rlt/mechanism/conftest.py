import pytest

from rlt.mechanism.bench import Bench
from rlt.mechanism.programs.readouts import fit_jacobians
from rlt.runs.run import Run


@pytest.fixture
def mean_jacobians(tmp_path):
    """Those of `rlt.probe`, for a checkpoint on some programs."""

    def fit(subject, programs):
        model, labels = subject.looped(), [str(step) for step in range(programs.shape[1])]
        return fit_jacobians(model, Bench(model, "", Run(tmp_path, subject.hashes), 64, labels), programs)[0].mean

    return fit
