import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from huginn_eval.families import decoder
from huginn_eval.families.decoder import Decoder
from huginn_eval.loading.sources import locate
from huginn_eval.loading.tokens import decoder_prompter
from huginn_eval.settings import DampedLoop
from rlt.engine.arms import Site, Write
from rlt.engine.conformance import faults
from rlt.engine.rollouts import Rollout, run_arm

IDS = torch.tensor([[1, 5, 7, 2, 9, 11], [3, 3, 8, 1, 4, 6]])


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "gemma2", "gpt2", "bloom"])
def test_every_site_leads_to_the_models_own_logits(random_decoder, model_type):
    stack = Decoder(model := random_decoder(model_type))
    own, run = model(IDS, output_hidden_states=True), Rollout(stack, IDS)
    assert stack.labels == [f"layer.{i}" for i in range(6)]
    assert_close([run.state(step).residual for step in range(6)], list(own.hidden_states[:-1]))
    assert_close(run.logits(), own.logits[:, -1])
    assert faults(stack, IDS[[0, 1, 0]]) == []
    assert {site.name for site in run.sites()} == {"residual", "attention", "mlp"}


def test_a_silenced_head_is_one_whose_weights_are_zero(random_decoder):
    stack = Decoder(model := random_decoder("qwen3"))
    silenced = run_arm(Rollout(stack, IDS), [Write(Site("attention", 2, heads=[1]), "zero")]).logits()
    assert not torch.allclose(silenced, model(IDS).logits[:, -1], atol=1e-3)
    model.model.layers[2].self_attn.o_proj.weight[:, 8:16] = 0
    assert_close(silenced, model(IDS).logits[:, -1])


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
@pytest.mark.parametrize("repeats", [1, 3])
def test_the_damped_loop_is_its_formula(random_decoder, model_type, repeats):
    stack = Decoder(model := random_decoder(model_type), DampedLoop(repeats=repeats, layers=(2, 3)))
    found, layers = Rollout(stack, IDS).logits(), model.model.layers

    def through(x):
        """g(x) and the logits, from the model's own forward pass with hooks."""
        outputs = []
        with (
            layers[2].register_forward_pre_hook(lambda _, args: (x, *args[1:])),
            layers[3].register_forward_hook(lambda _layer, _args, output: outputs.append(output)),
        ):
            model(IDS)
        return outputs[0]

    x = model(IDS, output_hidden_states=True).hidden_states[2]
    for _ in range(repeats):
        x = (1 - 1 / repeats) * x + through(x) / repeats
    with layers[4].register_forward_pre_hook(lambda _, args: (x, *args[1:])):
        assert_close(found, model(IDS).logits[:, -1], atol=1e-4, rtol=0)
    assert torch.allclose(found, model(IDS).logits[:, -1], atol=1e-5) == (repeats == 1)
    assert stack.labels[-3:] == [f"repeat.{repeats - 1}.layer.3", "layer.4", "layer.5"]


def test_the_default_loop_is_the_middle_four_layers(random_decoder):
    assert Decoder(random_decoder("qwen3"), DampedLoop(repeats=2)).order == [0, 1, 2, 3, 4, 1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="layers are 0 to 5"):
        Decoder(random_decoder("qwen3"), DampedLoop(layers=(4, 6)))


def test_an_encoder_is_refused_before_its_weights_are_read(tmp_path):
    config = transformers.BertConfig(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8, initializer_range=1.0
    )
    with pytest.raises(ValueError, match="no causal decoder"):
        Decoder(transformers.BertLMHeadModel(config))
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no causal decoder"):
        decoder.inspect(locate(tmp_path), DampedLoop(), torch.float32, torch.device("cpu"))


def test_a_model_that_works_between_its_layers_is_refused(random_decoder):
    model = random_decoder("qwen3")
    plain = model.model.layers

    class Stride(torch.nn.ModuleList):
        def __getitem__(self, index):
            return [*plain][::-1] if isinstance(index, slice) else plain[index]

    model.model.layers = Stride(plain)
    with pytest.raises(ValueError, match="does not give its own logits"):
        Decoder(model)


def test_missing_tensors_are_not_filled_in_at_random(qwen_folder, tmp_path):
    folder = shutil.copytree(qwen_folder, tmp_path / "holed")
    weights = {
        key: value for key, value in load_file(qwen_folder / "model.safetensors").items() if "layers.2.mlp" not in key
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="3 tensors of holed are missing"):
        decoder.load(locate(folder), DampedLoop(), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("model_type", ["qwen2", "gemma2", "bloom"])
def test_the_controls_reference_is_the_same_model(random_decoder, model_type, repeats):
    stack = Decoder(random_decoder(model_type), DampedLoop(repeats=repeats))
    assert_close(stack.own_logits(IDS, []), Rollout(stack, IDS).logits())


def test_a_bfloat16_head_keeps_float32_digits(random_decoder):
    stack = Decoder(model := random_decoder("qwen3").bfloat16())
    residual = Rollout(stack, IDS).state().residual[:, -1]
    exact = model.model.norm(residual).double() @ model.lm_head.weight.double().T
    assert_close(stack.unembed(residual).double(), exact, rtol=0, atol=1e-5)


def test_a_model_with_a_loop_of_its_own_is_refused_before_its_weights_are_read(tmp_path):
    if not hasattr(transformers, "HrmTextConfig"):
        pytest.skip("this transformers has no HRM-Text")
    transformers.HrmTextConfig(hidden_size=32, intermediate_size=32, num_attention_heads=2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is not a plain decoder"):
        decoder.inspect(locate(tmp_path), DampedLoop(), torch.float32, torch.device("cpu"))


def test_a_system_prompt(qwen_folder, tmp_path):
    folder = shutil.copytree(qwen_folder, tmp_path / "chat")
    (folder / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }} {% endfor %}")
    prompter = decoder_prompter(locate(folder), chat=True, system="neg +4")
    assert prompter.decode(prompter.prompt("+1")) == "neg +4 +1"
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(ValueError, match="takes no system prompt"):
        decoder_prompter(locate(folder), chat=True, system="neg +4")


def test_edited_rotations_act_at_a_length_that_has_run_before(random_decoder):
    model, ids = Decoder(random_decoder("qwen3")), torch.tensor([[1, 5, 7, 2]])
    before = Rollout(model, ids).logits()
    model.model.model.rotary_emb.inv_freq *= 0.1
    expected = model.model(ids).logits[:, -1]
    assert_close(Rollout(model, ids).logits(), expected, atol=1e-4, rtol=1e-4)
    assert (expected - before).abs().max() > 1e-2
