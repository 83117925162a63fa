"""Train an RLT with a Lightning Trainer of your own, and ask which channel carries its register.

python examples/plain_trainer.py FOLDER [overrides of rlt.train]
"""

import sys
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import rlt


def main(folder: Path, overrides: list[str]) -> None:
    # The full length from the first step, so that one validation's loss can be compared with the next.
    learner, data = rlt.lightning("curriculum.start=null", "curriculum.longest=8", "training.batch_size=64", *overrides)

    best = ModelCheckpoint(folder / "checkpoints", monitor="validation_loss", save_last=True)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=-1,  # the learner's schedule ends the training
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[best, EarlyStopping("validation_loss", patience=10), LearningRateMonitor("step")],
        logger=CSVLogger(folder, name="logs"),
        log_every_n_steps=5,
    )
    trainer.fit(learner, data, ckpt_path="last")  # which resumes, if an earlier attempt left a checkpoint

    chosen = rlt.TaskLearner.load_from_checkpoint(best.best_model_path)
    trainer.validate(chosen, data)
    chosen.save(folder / "model")

    swaps = ("lengths=[8]", "sweep=false", "controls=false", "logger=none")
    results = rlt.run("intervene", f"checkpoint={folder / 'model'}", *swaps, f"out={folder / 'swaps'}")
    print(results.finding)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
