"""`python -m coconut_eval`: run experiments on a Coconut or a CODI."""

from coconut_eval.settings import EvaluationSettings
from rlt import cli

if __name__ == "__main__":
    cli.main("coconut", EvaluationSettings, "coconut_eval.evaluation:evaluate")
