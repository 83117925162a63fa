import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import huginn_eval
from huginn_eval.families.huginn import Huginn, HuginnArchitecture
from huginn_eval.loading.sources import SMALL
from rlt.seeding import seeded_torch

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 6, "vocab_size": 16}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
DECODERS = {
    "qwen2": SIZES | ATTENTION | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 3},
    "qwen3": SIZES | ATTENTION | {"head_dim": 8},
    "gemma2": SIZES | ATTENTION | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "llama4_text": SIZES | ATTENTION | {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2},
    "gpt2": {"n_embd": 32, "n_layer": 6, "n_head": 4, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0},
    "bloom": {"hidden_size": 32, "n_layer": 6, "n_head": 4, "vocab_size": 16},
}


@pytest.fixture(scope="session")
def reference(shared):
    return shared / "reference" / "huginn"


@pytest.fixture(scope="session")
def expected(reference):
    return load_file(reference / "expected.safetensors")


@pytest.fixture(scope="session")
def tiny(reference):
    return huginn_eval.load(reference / "tiny")


@pytest.fixture(scope="session")
def random_huginn():
    sizes = {"width": 16, "heads": 2, "mlp_width": 24, "prelude": 2, "core": 2, "coda": 2}
    with seeded_torch(0):
        model = Huginn(HuginnArchitecture(**sizes, vocabulary=16, context=32, recurrences=4)).requires_grad_(False)
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="session")
def random_decoder():
    def build(model_type):
        with seeded_torch(0):
            config = transformers.AutoConfig.for_model(model_type, **DECODERS[model_type])
            return transformers.AutoModelForCausalLM.from_config(config).eval()

    return build


@pytest.fixture(scope="session")
def qwen_folder(random_decoder, tmp_path_factory):
    """A random Qwen3 that reads register programs."""
    folder = tmp_path_factory.mktemp("models") / "tiny_qwen"
    random_decoder("qwen3").save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(SMALL / "tokenizer.json")).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def hrm_text():
    """transformers' own model, which is the oracle of ours."""
    if not hasattr(transformers, "HrmTextForCausalLM"):
        pytest.skip("this transformers has no HRM-Text")
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.HrmTextConfig(
        **sizes, head_dim=10, vocab_size=96, H_cycles=3, L_cycles=2, initializer_range=0.1
    )
    with seeded_torch(0):
        model = transformers.HrmTextForCausalLM(config).requires_grad_(False).eval()
        model.model.z_L_init.normal_()
    return model


@pytest.fixture
def family_folder(request, tmp_path):
    """Makes a copy of a family's tiny random model, with any changes to its config, that reads register programs."""

    def make(family, **changes):
        folder = tmp_path / family
        if family == "hrm_text":
            request.getfixturevalue("hrm_text").save_pretrained(folder)
        else:
            folder.mkdir()
            for path in (request.getfixturevalue("shared") / "reference" / family / "tiny").iterdir():
                shutil.copyfile(path, folder / path.name)
        shutil.copyfile(SMALL / "tokenizer.json", folder / "tokenizer.json")
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return folder

    return make


@pytest.fixture
def small_copy(tmp_path):
    return shutil.copytree(SMALL, tmp_path / "copy")
