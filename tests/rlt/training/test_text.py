"""`task=text`: splits that do not overlap, a loss that a plain loop confirms, exact resume, and generation."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rlt
from rlt.checkpoint import build
from rlt.data import text_files
from rlt.data.text_files import encode, read_tokenizer, survey, windows
from rlt.data.vocabularies import Characters
from rlt.options import TrainingRecipe
from rlt.tasks import Text
from rlt.training.files.learner import FileLearner
from rlt.training.files.text_batches import TextData

SHARES = {"validation": 0.1, "test": 0.1}
# Validation and test break the training's rule, so the first validation is the best, and the last is not.
TEXT = "abcé\n" * 160 + "écba\n" * 20 + "bé\nac" * 20
QUICK = ("task=text", "context=8", "model=gru", "model.width=16", "model.dropout=0.1", "logger=none")
STEPS = ("training.max_steps=30", "training.validate_every=10", "training.warmup=0", "training.anneal=0")


def corpus_of(files, folder):
    codec = Characters(survey(files).characters)
    return encode(files, SHARES, codec, folder / "tokens"), codec


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "1.txt").write_bytes(b"\xef\xbb\xbf" + TEXT[:500].replace("\n", "\r\n").encode())
    (folder / "2.txt").write_bytes(TEXT[500:].encode())
    return *QUICK, *STEPS, "training.learning_rate=0.02", f"data=[{folder / '1.txt'},{folder / '2.txt'}]"


@pytest.fixture(scope="module")
def trained(options, tmp_path_factory):
    return rlt.run("train", *options, f"out={tmp_path_factory.mktemp('run')}")


@torch.no_grad()
def test_the_losses_are_those_of_the_saved_model_read_one_character_at_a_time(trained):
    model, letters = rlt.load(trained.folder).model, sorted(set(TEXT))
    for split, text in (("validation", TEXT[800:900]), ("test", TEXT[900:])):
        nats = 0
        for position, letter in enumerate(text):
            if position % 8 == 0:
                state, last = model.initial_state(1), len(letters)
            logits, state = model.step(state, torch.tensor([[last]]))
            last = letters.index(letter)
            nats -= math.log(logits[0, 0].softmax(0)[last])
        assert trained.summary[f"{split}_loss"] == pytest.approx(nats / 100, rel=1e-5)
    first, *later = (row["validation_loss"] for row in trained.tables["history"])
    assert trained.summary["validation_loss"] == pytest.approx(first, rel=1e-5)
    assert first < min(later)


def test_a_resume_keeps_the_best_weights_from_before_it(trained, options, tmp_path, monkeypatch):
    loss = FileLearner.loss

    def interrupted(self, batch):
        if self.steps_done == 23:
            raise KeyboardInterrupt
        return loss(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FileLearner, "loss", interrupted)
        rlt.run("train", *options, f"out={tmp_path}")
    resumed = rlt.run("train", *options, f"out={tmp_path}")
    assert (resumed.trials, resumed.provenance["hashes"]) == (trained.trials, trained.provenance["hashes"])


def test_generation_goes_on_past_the_context_and_follows_its_seed(trained):
    model = rlt.load(trained.folder)
    assert model.generate("abcé\n" * 3 + "ab", tokens=23, temperature=0) == "abcé\n" * 8
    first, again, other = (model.generate(tokens=30, temperature=5, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(ValueError, match="'Z', in 'aZ'"):
        model.generate("aZ")


def test_training_windows_cover_their_split_and_nothing_else(tmp_path):
    (tmp_path / "a.txt").write_text("".join(map(chr, range(1000, 1100))), encoding="utf-8")  # token i is at i
    corpus, codec = corpus_of({"training": [tmp_path / "a.txt"]}, tmp_path)
    assert corpus.splits == {"training": range(80), "validation": range(80, 90), "test": range(90, 100)}
    data = TextData(Text(8, "".join(codec.symbols)), corpus, TrainingRecipe(batch_size=1000), 0, {})
    assert data.batch(0)[1].unique().tolist() == list(range(80))
    moved = encode({"training": [tmp_path / "a.txt"]}, SHARES, codec, tmp_path / "tokens", validation_first=True)
    assert moved.splits == {"validation": range(10), "training": range(10, 90), "test": range(90, 100)}
    data = TextData(Text(8, "".join(codec.symbols)), moved, TrainingRecipe(batch_size=1000), 0, {})
    assert data.batch(0)[1].unique().tolist() == list(range(10, 90))
    assert windows(range(10, 100), 8, 3) == [range(10, 18), range(42, 50), range(74, 82)]


def test_a_corpus_is_never_in_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE", 2**13)
    (tmp_path / "a.txt").write_text("no line ends " * 500_000)
    tracemalloc.start()
    corpus, codec = corpus_of({"training": [tmp_path / "a.txt"]}, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert codec.decode(corpus.read(range(6_499_987, 6_500_000))) == "no line ends "


def test_a_hugging_face_tokenizer_travels_in_the_checkpoint(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "▁to": 1, "▁be": 2}, unk_token="?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("to be or not " * 4 + "to be to be")
    task, config = Text(4, tokenizer=read_tokenizer(str(tmp_path))), rlt.Architecture(kind="gru", width=4)
    corpus = encode({"training": [tmp_path / "a.txt"]}, SHARES, task.codec, tmp_path / "tokens")
    np.testing.assert_array_equal(corpus.read(range(20)), [1, 2, 0, 0] * 4 + [1, 2, 1, 2])
    assert corpus.unknown == 8

    model = build(config, task)
    model.readout = lambda output: output[..., :3] * 0 + torch.tensor([0, 0, 99])
    assert rlt.Checkpoint(model, task).generate("to", tokens=2) == "to be be"
    rlt.checkpoint.save(tmp_path / "run", build(config, task), config, task, {}, 4)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"' or', in 'to be or'"):
        rlt.load(tmp_path / "run").generate("to be or")


@pytest.mark.parametrize(
    ("training", "test", "message"),
    [
        (b"one\ntw\xf6\n", b"x", "a.txt, line 2: this is not UTF-8"),
        (b"one\ntwo\n", b"one\r\ntwo\r\n", "b.txt holds the same text as"),
        (b"", b"x", "a.txt is empty"),
        (b"one", b"x", "leaves none for validation"),
    ],
)
def test_bad_text_is_refused(training, test, message, tmp_path):
    (tmp_path / "a.txt").write_bytes(training)
    (tmp_path / "b.txt").write_bytes(test)
    with pytest.raises(ValueError, match=message):
        corpus_of({"training": [tmp_path / "a.txt"], "test": [tmp_path / "b.txt"]}, tmp_path)


@torch.no_grad()
def test_calibration_scales_the_saved_head_to_the_least_validation_loss(trained, options, tmp_path):
    with torch.enable_grad():
        scaled = rlt.run("train", *options, "calibrate=true", f"out={tmp_path}")
    plain, temperature = rlt.load(trained.folder), scaled.summary["temperature"]
    torch.testing.assert_close(rlt.load(tmp_path).model.head * temperature, plain.model.head)

    letters, nats = sorted(set(TEXT)), np.zeros(15)
    for start in range(800, 900, 8):
        targets = [letters.index(letter) for letter in TEXT[start : min(start + 8, 900)]]
        logits = plain.model(torch.tensor([[len(letters), *targets[:-1]]]))[0].numpy()
        chances = np.exp(logits / np.linspace(0.8, 1.5, 15)[:, None, None])
        nats -= np.log(chances[:, range(len(targets)), targets] / chances.sum(-1)).sum(-1)
    assert temperature == pytest.approx(0.8 + nats.argmin() / 20) and temperature != 1
    assert scaled.summary["validation_loss"] == pytest.approx(nats.min() / 100, rel=1e-5)
    with pytest.raises(ValueError, match="add calibrate=false"):
        rlt.lightning(*options, "calibrate=true")
