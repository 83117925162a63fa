"""Coconut on Llama and Qwen, and CODI: against the original code's outputs, and whole passes at other shapes."""

import json
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.testing import assert_close

import coconut_eval
from benchmarks.coconut_codi import as_released, real_size
from coconut_eval import stories
from coconut_eval.families.codi import CodiVocabulary
from coconut_eval.latent import loop
from coconut_eval.latent.tokens import END, LATENT, START
from coconut_eval.loading.bases import load_base
from coconut_eval.looped import LoopedCoconut, PaddedCoconut
from coconut_eval.settings import TrainSettings
from coconut_eval.study.interchange import replayed, slots_of
from coconut_eval.training.run import train
from rlt.engine.conformance import check_model
from rlt.engine.rollouts import Rollout
from rlt.mechanism import lens
from rlt.runs.results import select

close = partial(assert_close, atol=1e-4, rtol=0)
QUESTIONS = ["Ann has 3 pens.", "Ann has 4 pens.", "Ben buys 7 boxes of 12 red pens."]
SIZES = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "llama": SIZES | {"num_key_value_heads": 1, "attention_bias": True, "tie_word_embeddings": False},
    "qwen2": SIZES | {"num_key_value_heads": 2, "rope_theta": 50.0, "tie_word_embeddings": True},
    "qwen3": SIZES | {"num_key_value_heads": 2, "head_dim": 6, "rms_norm_eps": 0.01, "tie_word_embeddings": True},
}


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("family", "file"), [("codi", "pytorch_model.bin"), ("coconut_llama", "checkpoint_10")])
def test_a_family_matches_the_original_code(shared, family, file, together):
    folder = shared / "reference" / family
    cases = [json.loads(line) for line in (folder / "cases.jsonl").read_text().splitlines()]
    expected = load_file(folder / "expected.safetensors")
    model = coconut_eval.load(folder / "tiny" / file, latents=6, base=folder / "tiny/base")
    vocabulary, looped = model.vocabulary, PaddedCoconut(model)
    prompts = [vocabulary.prompt(case["question"]) for case in cases]
    ending = [] if family == "codi" else [*[vocabulary[LATENT]] * 6, vocabulary[END]]
    assert [prompt + ending for prompt in prompts] == [case["prompt_ids"] for case in cases]

    looped.closing = [vocabulary[END]]  # where the stored logits are
    for rows in [range(5)] if together else [[row] for row in range(5)]:
        run = looped.rollout([prompts[row] for row in rows])
        others = torch.stack([expected[f"{4 - row}.feedback"] for row in rows])
        logits, swapped = (loop.unembed(model.network, one.finish(looped.coda)) for one in (run, replayed(run, others)))
        solutions = model.solve([cases[row]["question"] for row in rows])
        for at, (row, solution) in enumerate(zip(rows, solutions, strict=True)):
            assert solution.token_ids == cases[row]["generated_ids"]
            close(solution.feedback, expected[f"{row}.feedback"])
            close(slots_of(run)[at], expected[f"{row}.feedback"])
            close(logits[at], expected[f"{row}.logits"])
            if row in (0, 4):
                close(swapped[at], expected[f"{row}.logits_with_feedback_of_{4 - row}"])
    check_model(LoopedCoconut(model), [cases[0]["question"], cases[4]["question"]])


def test_the_benchmark_writes_the_released_layout(shared):
    with torch.device("meta"):
        shapes = {key: list(value.shape) for key, value in as_released(real_size()).items()}
    assert shapes == json.loads((shared / "reference/codi/state_dict_shapes.json").read_text())


def write_tokenizer(folder, digits):
    """As Llama's and Qwen's: a start token, and numbers that are cut into groups of digits and take no space."""
    tokenizer = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(rf" ?\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+\n*|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    texts = [story.problem.question for split in stories.WORDINGS for story in stories.stories(split, 16, 0, 3)]
    texts += ["### << The answer is:", " ".join(map(str, range(200)))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    return tokenizer.get_vocab_size()


def random_network(model_type, rows):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=rows, **CONFIGS[model_type])
    network = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.copy_((weight + 0.2 * torch.randn_like(weight)).bfloat16())
    return network


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """For each family: the arguments of `load`, the base network, and what its file holds."""
    found = {}
    for family in (*CONFIGS, "codi"):
        model_type, folder = "llama" if family == "codi" else family, tmp_path_factory.mktemp(family)
        (base := folder / "base").mkdir()
        known = write_tokenizer(base, digits=3 if model_type == "llama" else 1)
        spare = 0 if model_type == "llama" else 7
        config = CONFIGS[model_type] | {"model_type": model_type, "vocab_size": known + spare}
        (base / "config.json").write_text(json.dumps(config))
        network = random_network(model_type, known + 3)
        tensors = network.state_dict(prefix="base_causallm.")
        tensors["embedding.weight"] = network.model.embed_tokens.weight.data
        tensors = as_released(network) | {"pj_in.weight": torch.ones(2)} if family == "codi" else tensors
        torch.save(tensors, folder / "weights")
        found[family] = {"source": str(folder / "weights"), "latents": 2, "base": str(base)}, network, tensors
    return found


def whole_passes(network, prompt, feed=lambda output: output):
    """With no cache and no padding: the outputs that make two slots, and the slots."""
    inputs, outputs = network.model.embed_tokens(torch.tensor([prompt])), []
    for _ in range(2):
        outputs.append(network.model(inputs_embeds=inputs).last_hidden_state[0, -1])
        inputs = torch.cat([inputs, feed(outputs[-1])[None, None]], 1)
    return torch.stack(outputs), inputs[0, -2:]


@pytest.mark.parametrize("family", CONFIGS)
def test_other_shapes_equal_whole_passes(made, family):
    arguments, network, _ = made[family]
    model = coconut_eval.load(**arguments)
    for question, solution in zip(QUESTIONS, model.solve(QUESTIONS), strict=True):
        close(solution.feedback, whole_passes(network, model.vocabulary.prompt(question))[1])
    close(model.network.lm_head.weight, network.lm_head.weight)
    assert model.vocabulary.stop == 1
    check_model(LoopedCoconut(model), QUESTIONS)


@pytest.mark.parametrize("alpha", [None, 64])
def test_codi_on_llama_equals_unmerged_adapters_and_its_lenses_read_before_the_projector(made, alpha):
    arguments, base, tensors = made["codi"]
    network = random_network("llama", base.config.vocab_size)

    def adapt(name, _module, inputs, output):
        down, up = (tensors[f"codi.base_model.model.{name}.lora_{half}.default.weight"] for half in "AB")
        return output + (alpha or 32) / 128 * inputs[0] @ down.T @ up.T

    def project(output):
        inner = F.gelu(F.linear(output, tensors["prj.1.weight"], tensors["prj.1.bias"]))
        return F.layer_norm(F.linear(inner, tensors["prj.3.weight"], tensors["prj.3.bias"]), [16])

    for name, module in network.named_modules():
        if name.endswith("_proj"):
            module.register_forward_hook(partial(adapt, name))
    model = coconut_eval.load(**arguments, lora_alpha=alpha)
    for question, solution in zip(QUESTIONS, model.solve(QUESTIONS), strict=True):
        outputs, slots = whole_passes(network, prompt := model.vocabulary.prompt(question), project)
        close(solution.feedback, slots)
    run = Rollout(LoopedCoconut(model), torch.tensor([prompt]))
    close(slots_of(run)[0], slots)
    close(slots_of(run, before_projector=True)[0], outputs)
    close(lens.read(run, [1], -1, None)["logit"][0, 0], network.lm_head(outputs[1])[:-1])
    check_model(run.model, QUESTIONS)


def test_codi_has_its_own_prompt_and_answer_and_never_writes_its_end_token(made):
    model = coconut_eval.load(**made["codi"][0])
    vocabulary = model.vocabulary
    assert isinstance(vocabulary, CodiVocabulary)
    assert vocabulary.decode(vocabulary.prompt(" Ann  has 3.\n")) == f"<s>Ann has 3.{START}"
    texts = ("The answer is: 1,250.", "3 and then -0.5", "The answer is: red", "red")
    assert list(map(vocabulary.answer_in, texts)) == ["1250", "-0.5", "red", ""]
    before = model.solve(QUESTIONS)[0].token_ids
    favour = 1e3 * F.one_hot(torch.tensor(vocabulary[END]))
    model.network.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits + favour)
    assert model.solve(QUESTIONS)[0].token_ids == before


@pytest.mark.parametrize(("family", "mark"), [("llama", "###"), ("codi", "The answer is:")])
def test_the_studys_jacobians_aim_past_a_space_that_is_a_token_of_its_own(made, family, mark):
    model = coconut_eval.load(**made[family][0])
    assert model.vocabulary.decode(PaddedCoconut(model).closing) == f"{END}{mark} "
    engine = LoopedCoconut(model)
    assert model.vocabulary.decode(engine.closing + engine.prompter.continuation("", "18")) == f"{END}{mark} 18"
    with pytest.raises(ValueError, match="<s> is a control token"):
        model.solve(["<s>Ann has 3 pens."])


def evaluate(arguments, experiment, out, **options):
    named = {"checkpoint": arguments["source"], "latents": 2, "base": arguments["base"], "max_new_tokens": 9}
    return coconut_eval.run(experiment, **named, out=str(out), logger="none", **options)


STUDY = {"lens": {"first": 2, "most": 2}, "edit": {"validation_pairs": 1, "strengths": [1]}}


def test_the_study_runs_on_codi_and_says_what_each_lens_reads(made, tmp_path, undrawn):
    results = evaluate(made["codi"][0], "all", tmp_path, pairs=2, **STUDY)
    assert {"accuracy", "interventions", "trace", "lens", "edits", "slot_swaps"} <= results.tables.keys()
    assert "CODI" in results.title and "before the projector" in results.finding

    model = coconut_eval.load(**made["codi"][0])

    def first_logits(split, count, steps):
        prompts = [model.vocabulary.prompt(one.problem.question) for one in stories.stories(split, count, 0, steps)]
        return model.logits(loop.read(model.network, prompts).output)

    def chosen(logits, values):
        tokens = [model.vocabulary.spellings(str(value))[0] for value in values]
        return [values[at] for at in logits[:, tokens].argmax(1)]

    direct = select(results.trials, kind="validation_candidate", readout="direct", slot=1)
    assert [row["choice"] for row in direct] == chosen(first_logits("validation", 64, 2), stories.SUMS)
    traced = select(results.trials, kind="readout", step=1)[0]
    logits = torch.cat([first_logits("test", 2, steps) for steps in (2, 3)])[traced["problem"]]
    assert traced["ranks"][0] == 1 + (logits > logits[model.vocabulary.spellings(traced["value"])[0]]).sum()


def test_a_tokenizer_that_splits_numbers_is_refused_only_by_experiments_that_read_them(made, tmp_path, undrawn):
    with pytest.raises(ValueError, match=r"experiment=lens .* no single token for 10"):
        evaluate(made["qwen2"][0], "lens", tmp_path / "lens")
    assert not (tmp_path / "lens").exists()
    results = evaluate(made["qwen2"][0], "all", tmp_path / "all", pairs=2)
    assert "interventions" in results.tables and "lens" not in results.tables
    assert "lens, edit, slots" in results.finding


@pytest.mark.slow
def test_every_experiment_of_the_engine_runs_on_codi_over_llama(made, tmp_path, undrawn):
    rows = [
        {"recipient": f"Ann has {n} pens.", "donor": f"Ben has {n} pens.", "split": split}
        | {"recipient_answer": "2", "donor_answer": "3"}
        for n, split in enumerate(["calibration", "validation", "test"] * 2)
    ]
    (pairs := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = partial(evaluate, made["codi"][0], prompts=str(pairs))
    for name in ("swap", "state", "injection", "depth", "patch", "probe", "lens"):
        assert run(name, tmp_path / name).tables["checks"]
    assert run("subspace", tmp_path / "subspace", subspace={"ranks": [1], "descent": 2}).tables["checks"]
    assert "before the projector" in run("look", tmp_path / "look", prompt=QUESTIONS[0]).finding


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_base_trains_into_a_checkpoint_that_needs_no_base(made, tmp_path, undrawn, family):
    base = shutil.copytree(made[family][0]["base"], tmp_path / "base")
    network = random_network(family, json.loads((base / "config.json").read_text())["vocab_size"])
    network.save_pretrained(base, max_shard_size="40KB")
    grown, vocabulary = load_base(str(base))
    rows = [*range(vocabulary[START]), *vocabulary.encode("<<")[:1] * 3]
    assert torch.equal(grown.lm_head.weight, network.lm_head.weight[rows])
    assert torch.equal(grown.model.embed_tokens.weight, network.model.embed_tokens.weight[rows])

    (data := tmp_path / "data.txt").write_text("\n".join(f"What is {n}+1?||<<{n}+1={n + 1}>> #### 5" for n in range(9)))
    recipe = {"stage_steps": (1, 39), "latents_per_step": 1, "batch_size": 2, "learning_rate": 0.1, "blind_share": 0.2}
    settings = TrainSettings(base=str(base), data=str(data), out=str(tmp_path / "run"), logger="none", **recipe)
    assert train(settings).summary["validation_accuracy"] == 1
    shutil.rmtree(base)
    (solution,) = coconut_eval.load(tmp_path / "run").solve(["What is 2+1?"])
    assert (solution.answer, solution.finished) == ("5", True)


def without(ending):
    return lambda tensors: {key: value for key, value in tensors.items() if not key.endswith(ending)}


LAYER = "codi.base_model.model.model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("family", "spoil", "message"),
    [
        ("llama", without("lm_head.weight"), "lacks lm_head.weight"),
        ("llama", lambda raw: raw | {"latent_policy.weight": torch.ones(2)}, "would not use: latent_policy.weight"),
        ("qwen2", lambda raw: raw | {"base_causallm.lm_head.weight": -raw["embedding.weight"]}, "ties them"),
        ("qwen3", without("1.self_attn.k_norm.weight"), "lacks model.layers.1.self_attn.k_norm.weight"),
        ("codi", without("0.mlp.up_proj.lora_B.default.weight"), f"lacks {LAYER}.lora_B"),
        ("codi", lambda raw: raw | {f"{LAYER}.lora_magnitude_vector": torch.ones(20)}, "lora_magnitude_vector"),
        ("codi", lambda raw: raw | {f"{LAYER}.lora_A.default.weight": torch.ones(3, 16)}, "do not fit"),
        ("codi", without(("prj.ln.weight", "prj.ln.bias")), "lacks prj.ln.bias"),
        ("codi", lambda raw: {key: raw[key] for key in raw if "prj" not in key}, "without its projector"),
        ("codi", lambda raw: raw | {"projector.1.weight": torch.ones(2)}, "looks like a CODI, but has projector"),
    ],
)
def test_a_missing_or_extra_weight_is_refused_by_name(made, tmp_path, family, spoil, message):
    arguments, _, tensors = made[family]
    torch.save(spoil(tensors), tmp_path / "weights")
    with pytest.raises(ValueError, match=message):
        coconut_eval.load(**arguments | {"source": tmp_path / "weights"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2'"),
        ({"use_sliding_window": True}, "sliding window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "code of its own"),
        ({"num_key_value_heads": 4}, "k_proj.weight has shape"),
        ({"hidden_size": "wide"}, "does not describe a qwen2"),
    ],
)
def test_a_base_that_does_not_fit_is_refused(made, tmp_path, change, message):
    base = shutil.copytree(made["qwen2"][0]["base"], tmp_path / "base")
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | change))
    with pytest.raises(ValueError, match=message):
        coconut_eval.load(**made["qwen2"][0] | {"base": base})


def test_nothing_about_a_raw_file_is_guessed(made, tmp_path):
    arguments, network, _ = made["llama"]
    for change, message in [
        ({"base": None}, "Pass base="),
        ({"base": tmp_path}, "has no config.json"),
        ({"heads": 2}, "records 4 attention heads"),
        ({"lora_alpha": 16}, "is for a CODI"),
    ]:
        with pytest.raises(ValueError, match=message):
            coconut_eval.load(**arguments | change)
    torch.save(as_released(network, rank=2), tmp_path / "codi")
    with pytest.warns(UserWarning, match="rank 2"):
        coconut_eval.load(**arguments | {"source": tmp_path / "codi"})
    random_network("llama", network.config.vocab_size - 3).save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match="plain language model"):
        coconut_eval.load(**arguments | {"source": tmp_path / "plain"})
