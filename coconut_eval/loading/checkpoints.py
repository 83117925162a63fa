"""Loading a Coconut or a CODI from any source, and saving a Coconut that we trained."""

import math
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from coconut_eval import families
from coconut_eval.families import codi, gpt2
from coconut_eval.families.base import Network
from coconut_eval.latent import loop
from coconut_eval.latent.model import Coconut
from coconut_eval.latent.tokens import Vocabulary
from coconut_eval.loading import sources, weights
from coconut_eval.loading.description import Description, describe
from coconut_eval.settings import MAX_LATENTS
from rlt.runs import witness
from rlt.runs.files import FORMAT, Row, write_atomically, write_json
from rlt.runs.provenance import describe_device
from rlt.runs.weights import write_tensors
from rlt.seeding import generator

WITNESS_TOKENS = 128


@torch.inference_mode(False)  # a lens needs weights that a gradient can pass
def load(
    source: str | Path = "small",
    latents: int | None = None,
    heads: int | None = None,
    device: str = "cpu",
    check_code: bool = True,
    base: str | Path | None = None,
    lora_alpha: float | None = None,
) -> Coconut:
    """A Coconut or a CODI from `small`, `gsm`, a file, a folder or a hub id.

    `base` is the folder or hub id of the model that it was trained from, which has the config and the tokenizer that a
    raw file lacks. It, `latents` and `heads` are needed only where the checkpoint does not record them, and none is
    guessed. `lora_alpha` is for a CODI that was not trained with the original's 32.
    Unless `check_code` is false, a model that we trained is refused if this code no longer computes what it did.
    """
    describe_device(device)
    if latents is not None and not 0 <= latents <= MAX_LATENTS:
        raise ValueError(f"latents must be between 0 and {MAX_LATENTS}, not {latents}.")
    if lora_alpha is not None and not 0 < lora_alpha < math.inf:
        raise ValueError(f"lora_alpha must be positive, not {lora_alpha}.")
    name, found = str(source), sources.find(source)
    described = partial(describe, name=name, base=found.base if base is None else base, heads=heads)
    if found.repository:  # all that can be refused before the download
        about = described(found.path)
        if shapes := found.peek():
            _assemble({key: torch.empty(shape, device="meta") for key, shape in shapes.items()}, about, lora_alpha)
        if latents is None:
            _latents(None, about.record.get("latents", found.latents), name)

    path = found.fetch()
    about = described(path.parent)
    network, vocabulary = _assemble(weights.read(path), about, lora_alpha)
    record = about.record
    latents = _latents(latents, record.get("latents", found.latents), name)
    model = Coconut(network, vocabulary, latents, record["training"]["blind_share"] if record else 0.0)
    if record and record["weights"] != model.fingerprint():
        raise ValueError(f"{path} does not hold the weights that the model.json beside it describes.")
    if check_code and "witness" in record:
        outputs = partial(_witness_outputs, network, record["latents"])
        witness.require_same(record["witness"], network, outputs, name)
    network.to(device)
    return model


def _assemble(tensors: dict[str, Tensor], about: Description, lora_alpha: float | None) -> tuple[Network, Vocabulary]:
    weights.unwrap(tensors, about.name)
    kind, adapters = Vocabulary, None
    if codi.is_codi(tensors):
        kind, adapters = codi.CodiVocabulary, codi.take_adapters(tensors, lora_alpha, about.name)
    elif lora_alpha is not None:
        raise ValueError(f"lora_alpha is for a CODI, and {about.name} is none.")
    if len(tensors.get(families.GPT2.embedding, ())) == gpt2.VOCABULARY:
        raise ValueError(
            f"{about.name} is a plain GPT-2 or a stage-0 (chain-of-thought) checkpoint, not a {kind.FAMILY}: its "
            f"vocabulary of {gpt2.VOCABULARY} has no latent tokens."
        )
    network = weights.build(tensors, about.config, about.name, adapters)
    return network, about.vocabulary(kind, network.config.vocab_size)


def save(model: Coconut, folder: Path, task: str, command: str) -> None:
    """Write the three files that `load` needs to run the model with no further argument."""
    training = {"command": command, "blind_share": model.blind_share}
    record: Row = {"format": FORMAT, "model": "coconut", "task": task, "latents": model.latents}
    record |= {"architecture": model.architecture(), "eos_token": model.vocabulary.end_of_text}
    record |= {"weights": model.fingerprint(), "training": training}
    device, network = model.network.device, model.network.cpu()
    record["witness"] = witness.testify(network, partial(_witness_outputs, network, model.latents))
    network.to(device)
    write_json(folder / "model.json", record)
    write_atomically(folder / "tokenizer.json", model.vocabulary.tokenizer.to_str() + "\n")
    write_tensors(folder / "model.safetensors", dict(model.network.named_parameters()))


def _witness_outputs(network: Network, latents: int) -> Tensor:
    """The logits at each slot and at two tokens after them, for questions of two lengths."""
    longest = max(1, min(WITNESS_TOKENS, network.config.max_position_embeddings - latents - 2))
    tokens = generator(0, "witness").integers(network.config.vocab_size, size=longest + 2).tolist()
    answer, question = tokens[:2], tokens[2:]
    shorter = question[: longest // 2 + 1]
    state, slots = loop.think(network, loop.read(network, [question, shorter]), latents)
    _, outputs = loop.advance(network, state, loop.embed(network, answer, batch=2))
    return loop.unembed(network, torch.cat([slots, outputs], 1))


def _latents(asked: int | None, recorded: int | None, name: str) -> int:
    if asked is None:
        if recorded is None:
            raise ValueError(
                f"{name} does not record how many latents it was trained with. Pass latents=N: c_thought "
                "times max_latent_stage of its training config (6 for the original GSM recipe, 10 for "
                "SIM-CoT), or num_latent for a CODI (6 in its recipe)."
            )
        return recorded
    if recorded not in (None, asked):
        warnings.warn(f"{name} was trained with {recorded} latents, and will run with {asked}.", stacklevel=3)
    return asked
