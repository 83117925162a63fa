"""`python -m huginn_eval`: the experiments on a depth family or a decoder."""

from huginn_eval.settings import EvalSettings
from rlt import cli

if __name__ == "__main__":
    cli.main("huginn", EvalSettings, "huginn_eval.evaluation:evaluate")
