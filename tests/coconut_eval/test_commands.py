import json
import subprocess
import sys

import pytest

from coconut_eval.settings import EvaluationSettings, MatchedSettings, TrainSettings
from rlt import cli


@pytest.mark.parametrize(
    ("name", "schema"),
    [("coconut", EvaluationSettings), ("coconut_train", TrainSettings), ("coconut_matched", MatchedSettings)],
)
def test_a_config_gives_the_python_defaults(name, schema):
    assert cli.compose(name, schema) == schema()


def test_an_arm_is_one_override():
    settings = cli.compose("coconut", EvaluationSettings, "+arms.questions=[question_kv,answer_question]")
    assert settings.arms["questions"] == ("question_kv", "answer_question") and len(settings.arms) == 6


def test_the_entry_points_import_no_torch():
    code = (
        "import sys, coconut_eval.__main__, coconut_eval.train, coconut_eval.matched; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_the_default_command_runs_every_experiment_offline(command, tmp_path):
    done = command("coconut_eval", "out=run", env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["summary"]["feedback_donor_rate"] >= 0.85
    assert {"conflict", "trace", "lens", "edit", "slots"} <= {path.stem for path in tmp_path.glob("run/figures/*.png")}


@pytest.mark.slow
def test_a_mistake_gets_one_line_and_a_failing_exit(command):
    done = command("coconut_eval", "data=absent.txt", "logger=none")
    assert (done.returncode, done.stderr.strip()) == (1, "error: There is no file of problems at absent.txt.")
