"""Coconut on Llama, Qwen2 and Qwen3, which share a layout. A slot is the output of the final RMSNorm.

The weights say nothing of heads, rotation or tying, so these need their base's config.
"""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor

from coconut_eval.families.base import Base, Config, Network

# Transformers would take those of a 7B model for any that are missing.
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The others change with the longest input so far, so that a row would depend on its batch.
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")


class Llama(Base):
    CLASSES: ClassVar = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}

    embedding = "model.embed_tokens.weight"
    blocks = "model.layers"
    joining = "self_attn.o_proj"
    fields = (
        *_SIZES,
        *("num_key_value_heads", "head_dim", "max_position_embeddings", "rope_theta", "rope_scaling"),
        *("rope_parameters", "hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias", "tie_word_embeddings"),
    )

    def __init__(self, model_type: str) -> None:
        self.model_type = model_type

    def unsupported(self, config: Config) -> str | None:
        rotation = config.get("rope_scaling") or config.get("rope_parameters") or {}
        kind = rotation.get("rope_type", rotation.get("type", "default")) if isinstance(rotation, dict) else rotation
        if kind not in _FIXED_ROTATIONS:
            return f"rotary positions of the type {kind!r}"
        if {**config, **rotation}.get("partial_rotary_factor", 1) != 1:
            return "a rotation of only part of each head (partial_rotary_factor)"
        if config.get("use_sliding_window") or "sliding_attention" in (config.get("layer_types") or ()):
            return "attention over a sliding window"
        if config.get("quantization_config"):
            return "quantized weights (quantization_config)"
        return "model code of its own (auto_map)" if config.get("auto_map") else None

    def skeleton(self, tensors: Mapping[str, Tensor], config: Config, name: str) -> Network:
        if missing := [key for key in _SIZES if key not in config]:
            raise ValueError(f"The config of {name} lacks {missing[0]}.")
        kind = getattr(transformers, self.CLASSES[self.model_type])
        stated = copy.deepcopy({key: config[key] for key in self.fields if key in config})  # transformers edits it
        try:
            own = kind.config_class(
                vocab_size=len(tensors[self.embedding]), bos_token_id=None, eos_token_id=None, **stated
            )
            with torch.device("meta"):
                network = kind(own)
            network.model.rotary_emb = type(network.model.rotary_emb)(own)  # its table is in no file
        except Exception as error:  # each release of transformers validates with other classes
            raise ValueError(f"The config of {name} does not describe a {self.model_type}: {error}") from error
        return network

    def forward(
        self, network: Network, inputs: Tensor, cache: Any, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        return network.model(None, mask, positions, cache, inputs_embeds=inputs, use_cache=True).last_hidden_state
