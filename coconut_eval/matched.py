"""`python -m coconut_eval.matched`: Coconut's part of the matched comparison on register programs."""

from coconut_eval.settings import MatchedSettings
from rlt import cli

if __name__ == "__main__":
    cli.main("coconut_matched", MatchedSettings, "coconut_eval.training.registers:compare")
