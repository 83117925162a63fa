"""Every layout, from files written here. The hub is a folder, and GPT-2's tokenizer a stand-in."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.coconut_codi import as_released
from coconut_eval import load
from coconut_eval.families import gpt2
from coconut_eval.latent.tokens import END, END_OF_TEXT, LATENT, START
from coconut_eval.loading import sources
from coconut_eval.loading.bases import load_base
from coconut_eval.loading.checkpoints import save

WTE = "base_causallm.transformer.wte.weight"
BIAS = "base_causallm.transformer.h.1.mlp.c_fc.bias"


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return gpt2.new_network(50260, 32, 8, 2, n_head=2)


@pytest.fixture
def raw(network):
    """As the original code saves it, with the tied copies stored apart."""
    tensors = {f"base_causallm.{key}": value.clone() for key, value in network.state_dict().items()}
    return tensors | {"embedding.weight": tensors[WTE].clone()}


@pytest.fixture(scope="module")
def gpt2_tokenizer():
    words = {f"w{index}": index for index in range(50255)} | {"<<": 50255, END_OF_TEXT: 50256}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer.to_str()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, gpt2_tokenizer):
    def snapshot_download(repository, allow_patterns, revision):
        remote, local = tmp_path / "hub" / repository, tmp_path / "cache" / repository
        if not remote.is_dir():
            raise LocalEntryNotFoundError("offline")
        for path in remote.rglob("*"):
            name = path.relative_to(remote).as_posix()
            if path.is_file() and any(fnmatch(name, pattern) for pattern in allow_patterns):
                (local / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, local / name)
        return str(local)

    def folder(name):
        (tmp_path / "hub" / name).mkdir(parents=True, exist_ok=True)
        return tmp_path / "hub" / name

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    parts = SimpleNamespace(
        open=lambda name, mode, block_size: (tmp_path / "hub" / name.replace("@main", "")).open(mode),
        glob=lambda pattern: list((tmp_path / "hub").glob(pattern)),
    )
    monkeypatch.setattr("huggingface_hub.HfFileSystem", lambda: parts)
    monkeypatch.setitem(gpt2.HEADS, (8, 2), 2)
    (folder(sources.GPT2) / "tokenizer.json").write_text(gpt2_tokenizer)
    return folder


def assert_is(model, network, latents, ids=(50257, 50258, 50259)):
    torch.testing.assert_close(model.network.state_dict(), network.state_dict(), rtol=0, atol=0)
    assert (model.latents, model.network.config.n_head) == (latents, 2)
    assert tuple(model.vocabulary[token] for token in (START, END, LATENT)) == ids


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_a_raw_file(tmp_path, raw, network, prefix):
    torch.save({prefix + key: value for key, value in raw.items()}, tmp_path / "checkpoint_33")
    assert_is(load(tmp_path / "checkpoint_33", latents=4), network, 4)


def test_gsm_names_the_public_checkpoint(hub, raw, network):
    folder = hub("connordilgren/gpt2-gsm8k-coconut")
    torch.save(raw, folder / "checkpoint_33")
    torch.save({}, folder / "checkpoint_9")
    assert_is(load("gsm"), network, 6)
    with pytest.raises(ValueError, match="several checkpoints: checkpoint_33, checkpoint_9"):
        load(folder, latents=6)
    assert_is(load("connordilgren/gpt2-gsm8k-coconut/checkpoint_33"), network, 6)


def test_several_checkpoints_on_the_hub_are_refused_before_any_is_downloaded(hub, tmp_path):
    for epoch in (1, 2):
        torch.save({}, hub("someone/coconut") / f"checkpoint_{epoch}")
    with pytest.raises(ValueError, match="several checkpoints: checkpoint_1, checkpoint_2"):
        load("someone/coconut", latents=6)
    assert not list(tmp_path.glob("cache/**/checkpoint_*"))


def test_a_transformers_folder_with_its_own_token_ids(hub, network, gpt2_tokenizer):
    folder = hub("ModalityDance/latent-tts-coconut")
    network.save_pretrained(folder)
    tokenizer = Tokenizer.from_str(gpt2_tokenizer)
    tokenizer.add_tokens([LATENT, START, END])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(folder / "tokenizer.json"))
    model = load("ModalityDance/latent-tts-coconut")
    assert_is(model, network, 6, ids=(50258, 50259, 50257))
    assert model.vocabulary.prompt("w1 w2 w3") == [1, 2, 3, 50258]
    with pytest.raises(ValueError, match="records 2 attention heads"):
        load(folder, latents=6, heads=4)


def test_a_subfolder_with_raw_keys_and_an_old_style_tokenizer(hub, raw, network, gpt2_tokenizer):
    folder = hub("UdeSA/coconut-0.2B-gsm8k-aug/coconut")
    torch.save(raw, folder / "pytorch_model.bin")
    (folder / "vocab.json").write_text(json.dumps(json.loads(gpt2_tokenizer)["model"]["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "added_tokens.json").write_text(json.dumps({END: 50257, START: 50258, LATENT: 50259}))
    assert_is(load("UdeSA/coconut-0.2B-gsm8k-aug"), network, 6, ids=(50258, 50257, 50259))
    assert_is(load(folder.parent, latents=6), network, 6, ids=(50258, 50257, 50259))


@pytest.mark.parametrize("config", ["", "{}"])
def test_sim_cot_has_ten_latents_and_a_spare_decoder(hub, raw, network, config):
    folder = hub("internlm/SIM_COT-GPT2-Coconut")
    torch.save(raw | {"expainable_llm.transformer.wte.weight": torch.ones(3)}, folder / "checkpoint_28")
    (folder / "config.json").write_text(config)
    assert_is(load("internlm/SIM_COT-GPT2-Coconut"), network, 10)
    with pytest.warns(UserWarning, match="trained with 10 latents, and will run with 6"):
        assert load("internlm/SIM_COT-GPT2-Coconut", latents=6).latents == 6


def test_latents_and_heads_are_never_guessed(hub, raw, network, monkeypatch):
    torch.save(raw, hub("someone/coconut") / "checkpoint_5")
    with pytest.raises(ValueError, match="Pass latents=N"):
        load("someone/coconut")
    monkeypatch.delitem(gpt2.HEADS, (8, 2))
    with pytest.raises(ValueError, match="Pass heads=N"):
        load("someone/coconut", latents=6)
    assert_is(load("someone/coconut", latents=6, heads=2), network, 6)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda raw: {key: value for key, value in raw.items() if key != BIAS},
            "lacks transformer.h.1.mlp.c_fc.bias",
        ),
        (lambda raw: raw | {"adapter.weight": torch.ones(2)}, "adapter.weight"),
        (lambda raw: raw | {BIAS: torch.ones(5)}, r"c_fc.bias has shape \[5\]"),
        (lambda raw: raw | {BIAS: raw[BIAS] * torch.nan}, "not finite"),
        (lambda raw: raw | {"embedding.weight": raw[WTE] + 1}, "this model ties them"),
        (lambda raw: raw | {"prj.1.weight": torch.ones(2)}, "CODI"),
        (lambda raw: {f"codi.{key}": value for key, value in raw.items()}, "CODI"),
        (lambda raw: {key: value[:50257] for key, value in raw.items()}, "plain GPT-2 or a stage-0"),
        (lambda raw: {key: value[:50259] for key, value in raw.items()}, "vocabulary of 50256"),
        (lambda raw: {"model.embed_tokens.weight": raw[WTE]}, "weights of a Llama or a Qwen"),
        (lambda raw: {"model": raw, "epoch": 3}, "not a state dict"),
    ],
)
def test_look_alikes_are_refused_by_name(tmp_path, raw, spoil, message):
    torch.save(spoil(raw), tmp_path / "weights")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "weights", latents=6)


def test_a_published_codi_knows_its_base_and_takes_only_the_small_files_of_that(hub, network, tmp_path):
    torch.save(as_released(network), hub("zen-E/CODI-gpt2") / "pytorch_model.bin")
    network.save_pretrained(hub(sources.GPT2))
    model = load("zen-E/CODI-gpt2")
    assert (model.latents, model.vocabulary[START], model.vocabulary[END]) == (6, 50258, 50259)
    assert {path.suffix for path in (tmp_path / "cache" / sources.GPT2).iterdir()} == {".json"}
    with pytest.raises(ValueError, match="is a CODI"):
        load_base("zen-E/CODI-gpt2")


@pytest.mark.parametrize(
    ("extra", "config", "latents", "message"),
    [
        ({"adapter.weight": torch.ones(2)}, {}, 6, "adapter.weight"),
        ({}, {"model_type": "mamba"}, 6, "mamba"),
        ({}, {}, None, "Pass latents=N"),
    ],
)
def test_a_hub_model_is_refused_before_its_download(hub, raw, tmp_path, extra, config, latents, message):
    torch.save(raw | extra, hub("someone/coconut") / "pytorch_model.bin")
    (hub("someone/coconut") / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        load("someone/coconut", latents=latents)
    assert [path.name for path in (tmp_path / "cache/someone/coconut").iterdir()] == ["config.json"]


def test_a_pickle_never_runs(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({WTE: Touch()}, tmp_path / "weights")
    with pytest.raises(ValueError, match="can run code"):
        load(tmp_path / "weights", latents=6)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("write", "name"), [(torch.save, "weights"), (save_file, "model.safetensors")])
def test_a_truncated_file_is_refused(tmp_path, raw, write, name):
    write(raw, tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load(tmp_path / name, latents=6)


@pytest.mark.parametrize(("source", "message"), [("smal", "no checkpoint 'smal'"), ("no/such", "did not serve it")])
def test_an_unknown_source_is_named(source, message):
    with pytest.raises(ValueError, match=message):
        load(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2"),
        ({"model": "rlt"}, "not describe a Coconut"),
        ({"weights": "0"}, "does not hold the weights"),
    ],
)
def test_our_own_folder_round_trips_and_is_versioned(tmp_path, tiny, change, message):
    save(tiny, tmp_path / "run", "stories", "a command")
    again = load(tmp_path / "run")
    assert torch.equal(again.solve(["Ann has 3 pens."])[0].feedback, tiny.solve(["Ann has 3 pens."])[0].feedback)
    record = tmp_path / "run" / "model.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "run")


def test_a_base_gets_three_tokens_copied_from_the_step_mark(hub, network):
    bare = {key: value[:50257].clone() for key, value in network.transformer.state_dict().items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, hub(sources.GPT2) / "model.safetensors")
    grown, vocabulary = load_base(sources.GPT2)
    assert torch.equal(grown.lm_head.weight, bare["wte.weight"][[*range(50257), 50255, 50255, 50255]])
    assert grown.lm_head.weight is grown.transformer.wte.weight and vocabulary[START] == 50257
