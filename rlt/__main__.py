"""`python -m rlt`: the experiments on any looped model."""

from rlt import cli
from rlt.mechanism.settings import ExamineSettings

if __name__ == "__main__":
    cli.main("examine", ExamineSettings, "rlt.examination:command")
