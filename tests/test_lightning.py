"""Every LightningModule and LightningDataModule, in a plain Trainer with stock parts."""

import copy
import csv
import math
import runpy
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import coconut_eval
import huginn_eval
import rlt
from rlt.mechanism.text.passages import read_passages

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

# Each trains for 8 steps, and validates after every 2.
RLT = "model.width=8 model.heads=2 training.max_steps=8 training.validate_every=2 training.warmup=2 training.anneal=4"
KINDS = {
    "task": (rlt, f"{RLT} model=gru training.validation_programs=8 curriculum.promote_at=0"),
    "examples": (rlt, f"{RLT} model=gru task=examples data=examples.csv training.short_first=0"),
    "text": (rlt, f"{RLT} model=transformer model.dropout=0.1 task=text data=text.txt context=6"),
    "coconut": (coconut_eval, "model.width=8 model.heads=2 model.layers=1 stage_steps=[3,3,2] validate_every=2"),
    "depth": (huginn_eval, "width=8 heads=2 mlp_width=8 core=1 steps=8 validate_every=2 warmup=2 recurrences=2"),
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("coconut_eval.training.run.VALIDATION_PROBLEMS", 4)
    monkeypatch.setattr("huginn_eval.training.learner.VALIDATION_PROGRAMS", 8)
    rows = (f"{' '.join(f'{number:b}')},{number % 2}\n" for number in range(60))
    (tmp_path / "examples.csv").write_text("input,answer\n" + "".join(rows))
    (tmp_path / "text.txt").write_text("to be or not to be\n" * 6)


def modules(kind, *more, batch_size=4):
    package, options = KINDS[kind]
    size = f"{'training.' * (package is rlt)}batch_size={batch_size}"
    return package.lightning(*options.split(), size, *more)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": -1}
    has_checkpoints = any(isinstance(one, ModelCheckpoint) for one in options.get("callbacks", ()))
    return L.Trainer(accelerator="cpu", enable_checkpointing=has_checkpoints, **quiet | options)


def fitted(learner, data, ckpt_path=None, **options):
    trainer(**options).fit(learner, data, ckpt_path=ckpt_path)
    return learner


def assert_same_training(one, other):
    assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    assert one.history == other.history


@pytest.mark.parametrize("kind", KINDS)
def test_stock_checkpoints_resume_exactly_load_alone_and_reach_the_experiments(kind, tmp_path):
    by_step = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    by_epoch = ModelCheckpoint("epochs", "{step}", monitor="validation_loss", save_top_k=-1)
    whole = fitted(*modules(kind), callbacks=[by_step, by_epoch], accumulate_grad_batches=2)
    assert [row["step"] for row in whole.history] == [2, 4, 6, 8]
    # Within an epoch, just before its validation, just after it, and at the end.
    for path in ("steps/step=3.ckpt", "steps/step=4.ckpt", "epochs/step=4.ckpt", "epochs/step=8.ckpt"):
        for max_steps in (-1, 8) if kind == "task" else (-1,):  # Lightning restarts its loops in two ways
            assert_same_training(fitted(*modules(kind), path, accumulate_grad_batches=2, max_steps=max_steps), whole)

    torch.load("epochs/step=8.ckpt", weights_only=True)
    loaded = type(whole).load_from_checkpoint("epochs/step=8.ckpt")
    assert_same_training(loaded, whole)
    _, data = modules(kind, *["curriculum.longest=6"] * (kind == "task"))  # where the training had got to
    (numbers,) = trainer().validate(loaded, data, verbose=False)
    assert numbers["validation_loss"] == pytest.approx(whole.history[-1]["validation_loss"])
    assert loaded.history == whole.history

    loaded.save(tmp_path / "saved")
    opened = KINDS[kind][0].load(tmp_path / "saved")
    network = getattr(opened, "network", None) or getattr(opened, "model", opened)
    assert_close(network.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_is_the_joined_batch_on_the_same_schedule(kind):
    steady = ["model.dropout=0"] * (kind == "text")
    joined = fitted(*modules(kind, *steady, batch_size=8))
    accumulated = fitted(*modules(kind, *steady, batch_size=4), accumulate_grad_batches=2)
    for ours, theirs in zip(accumulated.history, joined.history, strict=True):
        assert ours | {"kind": 0} == pytest.approx(theirs | {"kind": 0}, rel=1e-3)
    assert accumulated.examples == joined.examples == 64
    halved = fitted(*modules(kind, *steady, batch_size=4), max_steps=2)
    assert halved.history[0]["gradient_norm"] != pytest.approx(joined.history[0]["gradient_norm"], rel=1e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_trains_float32_weights(kind):
    mixed, full = (fitted(*modules(kind), precision=name, max_steps=2) for name in ("bf16-mixed", "32-true"))
    assert {weight.dtype for weight in mixed.parameters()} == {torch.float32}
    assert mixed.history[0]["loss"] != full.history[0]["loss"]
    assert mixed.history[0]["loss"] == pytest.approx(full.history[0]["loss"], rel=0.03)


def test_a_plain_trainer_gives_the_weights_of_the_command():
    options = (*KINDS["task"][1].split(), "training.batch_size=4")
    results = rlt.run(
        "train", *options, "lengths=[2]", "programs=2", "out=run", "logger=csv", "+trainer.log_every_n_steps=1"
    )
    learner = fitted(*modules("task"), log_every_n_steps=1)
    assert_close(learner.model.state_dict(), rlt.load("run").model.state_dict(), rtol=0, atol=0)
    logged = read_log(results.folder / "logs/version_0/metrics.csv")
    assert logged("validation_loss") == pytest.approx([row["validation_loss"] for row in learner.history])
    assert len(logged("step_loss")) == 8
    with pytest.raises(ValueError, match="holds a run"):
        learner.save("run")


def read_log(path):
    with Path(path).open() as file:
        rows = list(csv.DictReader(file))
    return lambda name: [float(row[name]) for row in rows if row[name]]


def test_loggers_get_the_schedule_by_optimizer_step():
    options = {"logger": CSVLogger("."), "log_every_n_steps": 1, "accumulate_grad_batches": 3}
    learner = fitted(*modules("task"), callbacks=[LearningRateMonitor("step")], **options)
    logged = read_log("lightning_logs/version_0/metrics.csv")
    expected = [2e-3 * share for share in (1 / 3, 2 / 3, 1, 1, 1, 3 / 4, 2 / 4, 1 / 4)]
    assert logged("learning_rate") == pytest.approx(expected)
    assert sorted(set(logged("lr-AdamW"))) == pytest.approx(sorted(set(expected)))
    assert logged("gradient_norm")[1::2] == pytest.approx([row["gradient_norm"] for row in learner.history])
    assert sum(logged("step_loss")) == pytest.approx(2 * sum(logged("loss")))
    assert logged("length") == [2, 3, 4, 6]


def test_max_steps_and_early_stopping_cut_a_training_that_can_go_on():
    whole = fitted(*modules("task"))
    first = trainer(max_steps=3)
    first.fit(*modules("task"))
    first.save_checkpoint("three.ckpt")
    assert_same_training(fitted(*modules("task"), "three.ckpt"), whole)
    second = trainer(max_steps=4)
    second.fit(*modules("task"), ckpt_path="three.ckpt")
    second.save_checkpoint("four.ckpt")
    assert_same_training(fitted(*modules("task"), "four.ckpt", max_steps=8), whole)
    stopped = fitted(*modules("task"), callbacks=[EarlyStopping("validation_loss", min_delta=9, patience=1)])
    assert stopped.history == whole.history[:2]
    with pytest.warns(UserWarning, match=r"other settings \(settings.training.max_steps=8\)"):
        assert fitted(*modules("task", "training.max_steps=10"), "three.ckpt").steps_done == 10
    with pytest.warns(UserWarning, match="ends the training by step 8"):
        assert fitted(*modules("task"), max_steps=9).steps_done == 8


def test_a_new_trainer_starts_the_schedule_and_the_curriculum_anew():
    learner, data = modules("task")
    first = [(row["length"], row["learning_rate"]) for row in fitted(learner, data).history]
    assert [(row["length"], row["learning_rate"]) for row in fitted(learner, data).history] == first


class Gradients(L.Callback):
    """The last step's, which are still there after the optimizer has used them."""

    def on_train_batch_end(self, trainer, learner, *_):
        self.flat = torch.cat([weight.grad.flatten() for weight in learner.parameters()])


@pytest.mark.parametrize(
    ("options", "norm"),
    [
        ({}, 0.01),
        ({"gradient_clip_val": 0.05}, 0.05),
        ({"gradient_clip_val": 0}, math.inf),
        ({"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))]}, 0.01),
    ],
    ids=["the recipe's", "the Trainer's instead", "none", "after unscaling"],
)
def test_gradients_are_clipped_once(options, norm):
    learner, data = modules("text", "training.clip=0.01", "model.dropout=0")
    gradients = torch.autograd.grad(learner.loss(data.batch(0)), list(learner.parameters()))
    raw = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    assert raw > 0.1
    seen = Gradients()
    fitted(learner, data, callbacks=[seen], max_steps=1, **options)
    assert seen.flat.norm().item() == pytest.approx(min(norm, raw), rel=1e-3)
    assert learner.last_update["gradient_norm"].item() == pytest.approx(raw, rel=1e-2)


def test_a_checkpoint_cannot_name_code_to_run(tmp_path):
    (tmp_path / "marker.py").write_text("open('imported', 'w').close()")
    first = trainer(max_steps=1)
    first.fit(*modules("task"))
    first.save_checkpoint("one.ckpt")
    checkpoint = torch.load("one.ckpt", weights_only=True)
    assert "plugin" not in checkpoint["hyper_parameters"]["settings"]
    checkpoint["hyper_parameters"]["settings"]["plugin"] = "marker.py"
    torch.save(checkpoint, "one.ckpt")
    rlt.TaskLearner.load_from_checkpoint("one.ckpt")
    assert not (tmp_path / "imported").exists()


def test_what_would_be_wrong_in_silence_is_refused():
    with pytest.raises(ValueError, match="another task than the model"):
        fitted(modules("task")[0], modules("task", "task=parity")[1])
    with pytest.raises(ValueError, match="never get longer"):
        fitted(*modules("task"), limit_val_batches=0)
    with pytest.raises(ValueError, match="overfit_batches"):
        fitted(*modules("task"), overfit_batches=1)
    with pytest.raises(ValueError, match="set it on your own Trainer"):
        modules("depth", "+trainer.precision=bf16-mixed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("+trainer.max_steps=5", "use training.max_steps"),
        ("+trainer.precison=bf16-mixed", "precison is not among"),
        ("+trainer.precision=bf16-true", "Input should be '32-true', 'bf16-mixed' or '16-mixed'"),
        ("+trainer.precision=16-mixed", "needs a GPU"),
        ("+trainer.gradient_clip_val=2 training.clip=3", "give only one"),
        ("+trainer.num_nodes=3", "does not divide among 3"),
        ("+trainer.num_nodes=2", "needs a launcher"),
    ],
)
def test_a_trainer_option_that_breaks_a_promise_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rlt.run("train", *options.split(), "out=run")
    assert not (tmp_path / "run").exists()


def test_trainer_options_reach_the_trainer_and_name_the_run():
    options = (*KINDS["task"][1].split(), "training.batch_size=4", "lengths=[2]", "programs=2", "logger=none")
    extra = ("+trainer.precision=bf16-mixed", "+trainer.accumulate_grad_batches=2", "+trainer.deterministic=true")
    results = rlt.run("train", *options, *extra, "out=run")
    learner = fitted(*modules("task"), precision="bf16-mixed", accumulate_grad_batches=2)
    assert_close(learner.model.state_dict(), rlt.load("run").model.state_dict(), rtol=0, atol=0)
    assert results.summary["examples"] == 64
    assert "++trainer.precision=bf16-mixed" in results.provenance["command"]
    assert not torch.are_deterministic_algorithms_enabled()
    with pytest.raises(ValueError, match="another config"):
        rlt.run("train", *options, "out=run")


def test_the_example_runs_and_runs_again(capsys):
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "plain_trainer.py"))
    for _ in range(2):
        example["main"](Path("own"), [*KINDS["task"][1].split(), "training.batch_size=4"])
        assert "no conclusion is drawn" in capsys.readouterr().out
    assert rlt.load("own/model").about["training"]["steps"] in (2, 4, 6, 8)


def test_a_wandb_logger_gets_the_metrics(tmp_path):
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    try:
        learner = fitted(*modules("task"), logger=logger, log_every_n_steps=1)
        summary, config = dict(logger.experiment.summary), dict(logger.experiment.config)
    finally:
        logger.experiment.finish()
    assert summary["validation_loss"] == pytest.approx(learner.history[-1]["validation_loss"])
    assert summary["gradient_norm"] == pytest.approx(learner.history[-1]["gradient_norm"])
    assert config["settings"]["training"]["max_steps"] == 8


def test_a_checkpoint_between_the_passes_of_a_step_resumes_exactly():
    class EveryPass(L.Callback):
        """As `ModelCheckpoint(train_time_interval=...)` saves whenever its time is up."""

        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(f"{trainer.fit_loop.epoch_loop.total_batch_idx + 1}.ckpt")

    whole = fitted(*modules("task"), callbacks=[EveryPass()], accumulate_grad_batches=3)
    for passes in (1, 5, 7):  # in the first step, in the last of an epoch, and in the first of the next
        assert_same_training(fitted(*modules("task"), f"{passes}.ckpt", accumulate_grad_batches=3), whole)


def test_a_loader_of_the_users_is_what_is_trained_on_and_counted():
    learner, data = modules("task")
    rows = TensorDataset(*data.batch(0))
    data.train_dataloader = lambda: DataLoader(rows, batch_size=3)
    alone = modules("task")[0]
    trainer(max_steps=2).fit(alone, DataLoader(rows, batch_size=3))
    fitted(learner, data, max_steps=2)
    assert_close(learner.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)
    assert learner.examples == alone.examples == 4


def test_a_validation_loader_of_the_users_counts_whole_under_ddp():
    learner, data = modules("task")
    loader = DataLoader(TensorDataset(*data.validation()[0]), batch_size=2)
    alone, shared = (
        trainer(**options).validate(learner, loader, verbose=False)[0]
        for options in ({}, {"devices": 2, "strategy": "ddp_fork"})
    )
    assert shared == pytest.approx(alone)


def test_a_network_that_is_put_in_place_of_the_learners_is_trained():
    learner, data = modules("task")
    other = modules("task", "seed=1")[0].model
    twin = rlt.TaskLearner(learner.settings, model=copy.deepcopy(other))
    learner.model = other
    assert_same_training(fitted(learner, data, max_steps=2), fitted(twin, data, max_steps=2))


def test_averaged_weights_keep_the_stage_that_the_training_reached():
    if not hasattr(L.pytorch.callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    checkpoints = ModelCheckpoint("averaged")
    learner = fitted(*modules("coconut"), callbacks=[L.pytorch.callbacks.WeightAveraging(), checkpoints], max_steps=4)
    loaded = type(learner).load_from_checkpoint(checkpoints.best_model_path)
    assert loaded.coconut.latents == learner.coconut.latents > 0
    with pytest.raises(ValueError, match="another curriculum"):
        fitted(loaded, modules("coconut", "stage_steps=[1,1,6]")[1])


def test_a_saved_model_of_text_is_swapped_on_its_test_split(tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be\n" * 20)
    checkpoints = ModelCheckpoint("text")
    fitted(*modules("text"), callbacks=[checkpoints], max_steps=2)
    rlt.FileLearner.load_from_checkpoint(checkpoints.best_model_path).save("saved")
    subject = rlt.load("saved")
    passages = read_passages(subject, subject.task, ["text.txt"], 6, 512)
    assert passages.held_out
    assert min(passages.starts) >= 0.9 * 380


def test_a_loader_of_the_users_is_judged_at_its_own_length_after_a_fit_on_ours():
    learner, data = modules("task", "task=addition", "model=gru", "model.separators=[]")
    used = trainer(max_steps=2)
    used.fit(learner, data)
    tokens, answers = data.batch(0)
    digits = (answers.shape[1] - 2) // 3 + 1
    with torch.no_grad():
        logits = learner.model(tokens)[:, -digits:]
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers[:, -digits:].flatten())
    (numbers,) = used.validate(learner, DataLoader(TensorDataset(tokens, answers), batch_size=4), verbose=False)
    assert numbers["validation_loss"] == pytest.approx(expected.item())
    assert "length" not in numbers
