"""`python -m coconut_eval.train`: train a small Coconut, or fine-tune a GPT-2, a Llama or a Qwen into one."""

from coconut_eval.settings import TrainSettings
from rlt import cli

if __name__ == "__main__":
    cli.main("coconut_train", TrainSettings, "coconut_eval.training.run:train")
