"""`python -m huginn_eval.train`: train a small Huginn, Ouro or Parcae on register programs."""

from huginn_eval.settings import TrainSettings
from rlt import cli

if __name__ == "__main__":
    cli.main("huginn_train", TrainSettings, "huginn_eval.training.run:train")
