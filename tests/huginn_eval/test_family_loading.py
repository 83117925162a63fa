"""What is refused, and that it is refused before the weights are downloaded."""

import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import huginn_eval
from huginn_eval.loading import checkpoint
from huginn_eval.loading.sources import HUB_NAMES, locate
from huginn_eval.loading.subject import candidates
from huginn_eval.settings import EvalSettings

IDS = torch.tensor([[1, 5, 7, 2, 9]])
OLMO = "transformer.prelude.0.attn.q_norm.weight"


class Hub:
    """Serves folders by their ids, and lists the files that were downloaded whole."""

    def __init__(self, cache):
        self.cache, self.folders, self.downloaded = cache, {}, []

    def download(self, repository, revision, allow_patterns):
        snapshot = self.cache / repository / "0123abc"
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in [path for pattern in allow_patterns for path in self.folders[repository].glob(pattern)]:
            self.downloaded.append(Path(shutil.copy(path, snapshot)).suffix)
        return snapshot

    def open(self, address, mode, block_size):
        repository, name = address.split("@0123abc/")
        return io.BytesIO((self.folders[repository] / name).read_bytes())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub.download)
    monkeypatch.setattr("huggingface_hub.HfFileSystem", lambda: hub)
    return hub


def edit_weights(folder, removed=None, added=None):
    is_pickle = (folder / "pytorch_model.bin").exists()
    path = folder / ("pytorch_model.bin" if is_pickle else "model.safetensors")
    weights = torch.load(path, weights_only=True) if is_pickle else load_file(path)
    weights = {key: value.clone() for key, value in weights.items() if key != removed} | (added or {})
    (torch.save if is_pickle else save_file)(weights, path)


@pytest.mark.parametrize(
    ("name", "family"), [("ouro",) * 2, ("recurrent_llama", "retrofit"), ("parcae",) * 2, ("hrm_text",) * 2]
)
def test_a_familys_name_loads_from_the_hub(hub, family_folder, name, family):
    hub.folders[HUB_NAMES[name]] = folder = family_folder(family)
    assert_close(huginn_eval.load(name)(IDS, 2), huginn_eval.load(folder)(IDS, 2))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("ouro", {"early_exit_step": 0}, "early_exit_step"),
        ("ouro", {"rope_parameters": {"rope_type": "yarn"}}, "scale RoPE"),
        ("ouro", {"value_residual_mix": 0.0}, "MacroStories"),
        ("ouro", {"use_loop_embeddings": True}, "use_loop_embeddings is True"),
        ("ouro", {"input_embedding_injection_coefficient": 0.1}, "injection_coefficient is 0.1"),
        ("ouro", {"use_sliding_window": True}, "use_sliding_window"),
        ("ouro", {"layer_types": ["sliding_attention"] * 3}, "sliding window"),
        ("ouro", {"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ("ouro", {"head_dim": 12}, "has shape"),
        ("ouro", {"tie_word_embeddings": False, "total_ut_steps": 0}, "describe Ouro: total_ut_steps"),
        ("retrofit", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_scaling.rope_type"),
        ("retrofit", {"init_values": None}, "init_values"),
        ("retrofit", {"test_time_noise": 0.1}, "test_time_noise"),
        ("parcae", {"n_layers_in_recurrent_block": 3, "n_layers_in_coda": 1}, "even number"),
        ("parcae", {"n_layers_in_coda": 1}, "even number"),
        ("parcae", {"num_key_value_heads": 2}, "num_key_value_heads is 2"),
        ("parcae", {"recurrent_embedding_dimension": 80}, "recurrent_embedding_dimension"),
        ("parcae", {"logit_softcap": 15}, "logit_softcap"),
        ("parcae", {"qk_norm": None}, "qk_norm"),
        ("parcae", {"rope_settings": {"rope_base": 10, "rope_condense_ratio": 2}}, "rope_condense_ratio"),
        ("hrm_text", {"intermediate_size": "wide"}, "does not describe HRM-Text"),
    ],
)
def test_another_config_is_refused_before_the_download(hub, family_folder, family, changes, message):
    hub.folders["some/model"] = family_folder(family, **changes)
    with pytest.raises(ValueError, match=message):
        huginn_eval.load("some/model")
    assert set(hub.downloaded) == {".json"}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("ouro", {"removed": "model.early_exit_gate.bias"}, "lacks 1 of Ouro's tensors, first model.early_exit"),
        ("ouro", {"added": {"model.loop_embeddings": torch.ones(4)}}, "does not use, first model.loop_embeddings"),
        ("retrofit", {"added": {OLMO: torch.ones(4)}}, "Recurrent-OLMo-2"),
        ("retrofit", {"removed": "lm_head.weight"}, "first lm_head.weight"),
        ("parcae", {"removed": "value_embeds.3.weight"}, "first value_embeds.3.weight"),
        ("parcae", {"added": {"value_embeds.2.weight": torch.ones(96, 40)}}, "first value_embeds.2.weight"),
        ("hrm_text", {"removed": "model.z_L_init"}, "first model.z_L_init"),
    ],
)
def test_other_weights_are_refused_before_the_download(hub, family_folder, family, changes, message):
    hub.folders["some/model"] = folder = family_folder(family)
    edit_weights(folder, **changes)
    for source in ("some/model", folder):
        with pytest.raises(ValueError, match=message):
            huginn_eval.load(source)
    assert set(hub.downloaded) == {".json"}


def test_a_hub_that_serves_no_part_of_a_file_is_checked_after_the_download(hub, family_folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no ranges")

    monkeypatch.setattr(hub, "open", refuse)
    hub.folders["some/model"] = folder = family_folder("ouro")
    edit_weights(folder, removed="model.norm.weight")
    with pytest.raises(ValueError, match=r"first model\.norm"):
        huginn_eval.load("some/model")


def test_parcaes_pickle_must_be_whole_tied_and_only_tensors(family_folder):
    folder = family_folder("parcae")
    path = folder / "pytorch_model.bin"
    edit_weights(folder, added={"lm_head.weight": torch.ones(96, 40)})
    with pytest.raises(ValueError, match="ties the two"):
        huginn_eval.load(folder)
    whole = path.read_bytes()
    edit_weights(folder, added={"settings": SimpleNamespace()})
    for content in (path.read_bytes(), whole[:-100], b""):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short, or holds more than tensors"):
            huginn_eval.load(folder)


def test_only_a_released_parcae_borrows_the_released_tokenizer(hub, family_folder, tmp_path):
    folder, words = family_folder("parcae"), tmp_path / "words"
    words.mkdir()
    shutil.move(folder / "tokenizer.json", words)
    hub.folders = {HUB_NAMES["parcae"]: folder, "SandyResearch/parcae-tokenizer": words, "other/parcae": folder}
    assert candidates(EvalSettings(model="parcae"))[0].prompter.prompt("+3 neg") == [5, 2, 4]
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        candidates(EvalSettings(model="other/parcae"))


@pytest.mark.parametrize(("family", "parameters"), [("ouro", 1.43e9), ("parcae", 144e6)])
def test_the_released_configs_are_accepted(shared, family, parameters):
    model = checkpoint.skeleton(locate(shared / "reference" / family / "released"))
    assert sum(one.numel() for one in model.parameters()) == pytest.approx(parameters, rel=0.01)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ouro", {"hidden_size": 22, "head_dim": 6, "num_hidden_layers": 1, "tie_word_embeddings": True}),
        ("retrofit", {"n_heads": 3, "num_key_value_heads": 1, "head_dim": 16, "rope_scaling": None}),
        ("parcae", {"n_layers_in_prelude": 3, "n_layers_in_coda": 1, "intermediate_size": 24}),
    ],
)
def test_other_shapes_are_saved_and_loaded_with_every_weight_in_use(family_folder, tmp_path, family, changes):
    kind = checkpoint.skeleton(locate(family_folder(family, **changes)))
    model = type(kind)(kind.architecture)
    checkpoint.save(model, tmp_path)
    assert_close(huginn_eval.load(tmp_path)(IDS, 2), model(IDS, 2))
    model(IDS, 2).square().sum().backward()
    assert [name for name, one in model.named_parameters() if one.grad is None and "exit" not in name] == []


def test_hrm_text_is_refused_in_words_where_transformers_lacks_it(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "hrm_text"}))
    monkeypatch.setattr("huginn_eval.families.find_spec", lambda name: None)
    with pytest.raises(ValueError, match="upgrade transformers"):
        huginn_eval.load(tmp_path)
