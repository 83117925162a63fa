"""One file for each family. Which one a checkpoint belongs to is read from its files, which never name code."""

from collections.abc import Collection

from coconut_eval.families.base import Base, Config, Network
from coconut_eval.families.gpt2 import Gpt2
from coconut_eval.families.llama import Llama

GPT2 = Gpt2()
BASES: dict[str, Base] = {base.model_type: base for base in (GPT2, *map(Llama, Llama.CLASSES))}


def base_of(network: Network) -> Base:
    return BASES[network.config.model_type]


def base_for(config: Config, name: str, keys: Collection[str] = ()) -> Base:
    """The base that a config names, if we can run it. Without a config, only a GPT-2 can be told from its weights."""
    if "model_type" not in config and Llama.embedding in keys:
        raise ValueError(
            f"{name} has the weights of a Llama or a Qwen, and no config. Pass base=FOLDER_OR_HUB_ID: the model that "
            "it was trained from."
        )
    model_type = config.get("model_type", GPT2.model_type)
    if not isinstance(model_type, str) or model_type not in BASES:
        raise ValueError(f"{name} has model_type {model_type!r}; the supported bases are {', '.join(BASES)}.")
    if mechanism := BASES[model_type].unsupported(config):
        raise ValueError(f"{name} has {mechanism}, which is not implemented.")
    return BASES[model_type]
