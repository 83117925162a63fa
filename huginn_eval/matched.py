"""`python -m huginn_eval.matched`: Huginn's part of the matched comparison on register programs."""

from huginn_eval.settings import MatchedSettings
from rlt import cli

if __name__ == "__main__":
    cli.main("huginn_matched", MatchedSettings, "huginn_eval.training.comparison:compare")
