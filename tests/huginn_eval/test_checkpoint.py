import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import huginn_eval
from huginn_eval.families.huginn import Huginn, HuginnArchitecture
from huginn_eval.loading.layout import layout_of, released_shapes

SECOND = "model-00002-of-00004.safetensors"


@pytest.fixture
def sharded(reference, tmp_path):
    """The tiny model, in the released shards."""
    folder = tmp_path / "0123abc"
    folder.mkdir()
    shutil.copyfile(reference / "tiny/config.json", folder / "config.json")
    index = shutil.copyfile(
        reference / "released/model.safetensors.index.json", folder / "model.safetensors.index.json"
    )
    places, weights = (
        json.loads(index.read_text())["weight_map"],
        load_file(reference / "tiny/model.safetensors"),
    )
    for shard in set(places.values()):
        save_file({key: weights[key] for key in places if places[key] == shard}, folder / shard)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({key: value.clone() for key, value in load_file(path).items()}), path)


def test_keys_and_sizes_are_those_of_the_released_index(reference):
    config, index = (
        json.loads((reference / "released" / name).read_text())
        for name in ("config.json", "model.safetensors.index.json")
    )
    with torch.device("meta"):
        shapes = released_shapes(layout_of(Huginn(HuginnArchitecture.from_config(config, "huginn"))))
    assert set(shapes) | {"lm_head.weight", "freqs_cis"} == set(index["weight_map"])
    redundant = 65536 * 5280 + 4096 * 96
    assert 4 * (sum(math.prod(shape) for shape in shapes.values()) + redundant) == index["metadata"]["total_size"]


def test_shards_load_in_both_types(sharded, expected):
    arguments = expected["input_ids"], 8, expected["initial_state"]
    assert_close(huginn_eval.load(sharded)(*arguments), expected["logits"][-1], atol=1e-4, rtol=0)
    half = huginn_eval.load(sharded, "bfloat16")
    assert {parameter.dtype for parameter in half.parameters()} == {torch.bfloat16}
    assert (half(*arguments) - expected["logits"][-1]).norm() < 0.05 * expected["logits"][-1].norm()


def test_a_hub_model_is_checked_before_its_weights_are_fetched(sharded, tmp_path, monkeypatch, tiny):
    snapshot, requests = tmp_path / "snapshots" / "0123abc", []
    snapshot.mkdir(parents=True)

    def download(repo, revision, allow_patterns):
        requests.append((repo, revision))
        for pattern in allow_patterns:
            for path in sharded.glob(pattern):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with monkeypatch.context() as cramped:
        cramped.setattr("rlt.runs.memory.available_bytes", lambda _: 500_000)
        with pytest.raises(ValueError, match=r"cannot fit.*dtype=bfloat16"):
            huginn_eval.load("huginn")
    assert not list(snapshot.glob("*.safetensors"))
    assert_close(huginn_eval.load("huginn").state_dict(), tiny.state_dict())
    assert requests[-1] == ("tomg-group-umd/huginn-0125", "0123abc")


def test_an_unreachable_hub_is_named(monkeypatch):
    def download(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(ValueError, match="hub did not serve it"):
        huginn_eval.load("huginn")


def test_a_missing_or_truncated_shard_is_named(sharded):
    (sharded / SECOND).write_bytes((sharded / SECOND).read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{SECOND} .* is cut short"):
        huginn_eval.load(sharded)
    (sharded / SECOND).unlink()
    with pytest.raises(ValueError, match=f"lacks {SECOND}"):
        huginn_eval.load(sharded)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_embd": 2**20, "intermediate_size": 2**22}, "cannot fit"),
        ({"model_type": "ouro"}, "looks like Ouro"),
        ({"model_type": "parcae"}, "looks like Parcae"),
        ({"qk_bias": False}, "looks like Recurrent-Llama.*tie_embeddings"),
        ({"num_key_value_heads": 2}, "looks like Huginn.*num_key_value_heads"),
        ({"model_type": "llama"}, "is no Huginn"),
        ({"intermediate_size": 8}, "has shape"),
        ({"n_layers_in_recurrent_block": 1}, "does not use"),
    ],
)
def test_other_configs_are_refused(small_copy, changes, message):
    edit_config(small_copy, **changes)
    with pytest.raises(ValueError, match=message):
        huginn_eval.load(small_copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {key: value for key, value in weights.items() if "norm_3" not in key}, "lacks 4 .*norm_3"),
        (lambda weights: weights | {"lm_head.weight": -weights["transformer.wte.weight"]}, "ties the two"),
        (lambda weights: weights | {"transformer.ln_f.weight": torch.ones(64)}, "do not have the hash"),
        (lambda weights: {"something": torch.ones(1)}, "lacks"),
    ],
)
def test_other_weights_are_refused(small_copy, change, message):
    edit_weights(small_copy, change)
    with pytest.raises(ValueError, match=message):
        huginn_eval.load(small_copy)


def test_a_misspelt_name_is_refused_without_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    with pytest.raises(ValueError, match="is not small, ouro_small, huginn"):
        huginn_eval.load("smal")


def test_pickled_weights_are_never_read(small_copy):
    (small_copy / "model.safetensors").rename(small_copy / "pytorch_model.bin")
    with pytest.raises(ValueError, match="safetensors only"):
        huginn_eval.load(small_copy)
