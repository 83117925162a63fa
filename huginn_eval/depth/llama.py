"""transformers' Llama, as the families that are built of its parts set it up."""

from typing import Any

import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


def llama_config(sizes: Any, rope: dict[str, Any]) -> LlamaConfig:
    """`sizes` is an architecture with the fields that are read here."""
    settings: dict[str, Any] = {
        "hidden_size": sizes.heads * sizes.head_width,
        "head_dim": sizes.head_width,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.key_value_heads or sizes.heads,
        "intermediate_size": sizes.mlp_width,
        "rms_norm_eps": sizes.norm_eps,
        "max_position_embeddings": sizes.context,
        "rope_parameters": {"rope_type": "default", "rope_theta": sizes.rope_theta} | rope,
        "attn_implementation": "sdpa",
    }
    config = LlamaConfig(**settings)
    config.hidden_size = sizes.width  # which the constructor refuses unless the heads divide it
    return config


def rotary_embedding(config: Any) -> LlamaRotaryEmbedding:
    """No checkpoint holds its frequencies, so they are computed even for a model that is built without weights."""
    with torch.device("cpu"):
        return LlamaRotaryEmbedding(config)
