"""Coconut on GPT-2. Its sizes can be read from its weights, so a raw file needs no config."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from coconut_eval.families.base import Base, Config, Network

VOCABULARY = 50257
HEADS = {(768, 12): 12, (1024, 24): 16, (1280, 36): 20, (1600, 48): 25}  # by (width, layers), of OpenAI's four
POSITIONS = "transformer.wpe.weight"
_OPTIONS = ("n_head", "n_inner", "layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx")


class Gpt2(Base):
    model_type = "gpt2"
    embedding = "transformer.wte.weight"
    blocks = "transformer.h"
    joining = "attn.c_proj"
    fields = ("n_layer", "n_embd", *_OPTIONS)

    def unsupported(self, config: Config) -> str | None:
        activation = config.get("activation_function", "gelu_new")
        if activation not in ("gelu_new", "gelu_pytorch_tanh"):
            return f"the activation {activation!r} in a GPT-2"
        return None if config.get("tie_word_embeddings", True) else "a GPT-2 whose head is not its embedding"

    def skeleton(self, tensors: Mapping[str, Tensor], config: Config, name: str) -> Network:
        if POSITIONS not in tensors:
            raise ValueError(f"{name} is not built on GPT-2: it lacks {POSITIONS}.")
        embedding = tensors[self.embedding]
        blocks = {match[1] for key in tensors if (match := re.match(r"transformer\.h\.(\d+)\.", key))}
        width, layers = config.get("n_embd", embedding.shape[-1]), config.get("n_layer", len(blocks))
        options = {"n_head": HEADS.get((width, layers))} | {key: config[key] for key in _OPTIONS if key in config}
        if options["n_head"] is None:
            raise ValueError(
                f"{name} does not record its number of attention heads, and {layers} layers of width {width} is "
                "not a published GPT-2 size. Pass heads=N, or base=FOLDER_OR_HUB_ID."
            )
        if options["n_head"] < 1 or width % options["n_head"]:
            raise ValueError(f"{name}: {options['n_head']} heads do not divide the width of {width}.")
        with torch.device("meta"):
            return new_network(len(embedding), len(tensors[POSITIONS]), width, layers, **options)

    def forward(
        self, network: Network, inputs: Tensor, cache: Any, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        placing = {"attention_mask": mask, "position_ids": positions}
        return network.transformer(None, cache, inputs_embeds=inputs, use_cache=True, **placing).last_hidden_state


def new_network(vocabulary: int, positions: int, width: int, layers: int, **options: Any) -> GPT2LMHeadModel:
    """An untrained GPT-2 without dropout, so that a training step depends on its batch alone."""
    config = GPT2Config(
        vocab_size=vocabulary,
        n_positions=positions,
        n_embd=width,
        n_layer=layers,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
        **options,
    )
    return GPT2LMHeadModel(config)
