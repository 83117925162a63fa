"""How much memory a training step takes, from the sizes alone. It is an estimate for the unedited models."""

import math

from rlt.models.fused import plan
from rlt.models.fused.layout import LANES
from rlt.options import Architecture

# The numbers that one token keeps for the backward pass, caches and their gradients included, in widths.
# An MLP adds three times its own width.
ENCODER_LAYER, DECODER_LAYER, AROUND_THE_LAYERS, GRU_LAYER = 20, 24, 30, 8


def layer_parameters(config: Architecture) -> int:
    """Those in the layers' matrices, which in a large model are nearly all."""
    square = config.width**2
    if config.kind == "gru":
        return config.encoder_depth * 6 * square
    core = 4 * square + 3 * config.width * config.hidden
    if config.kind == "transformer":
        return config.encoder_depth * core
    decoder_layer = 2 * square + (0 if config.tied else core)
    return config.encoder_depth * core + config.decoder_depth * decoder_layer + 5 * square


def training_footprint(config: Architecture, rows: int, length: int, plain: bool) -> tuple[int, int]:
    """The numbers that a batch keeps for its backward pass, and the copies of the weights that the kernels add."""
    tokens, width = rows * length, config.width
    if config.kind == "gru":
        return tokens * config.encoder_depth * GRU_LAYER * width, 0
    decoder_depth = config.decoder_depth if config.kind == "rlt" else 0
    each_token = config.encoder_depth * (ENCODER_LAYER * width + 3 * config.hidden)
    each_token += decoder_depth * (DECODER_LAYER * width + 3 * config.hidden) + AROUND_THE_LAYERS * width
    if not (plain or width % LANES or config.hidden % LANES):
        # The kernels keep a packed copy of each weight, its gradient for each group of rows, and the sum of those.
        tiles = math.ceil(rows / plan.rows_in_a_tile(rows, length > plan.LONG))
        return tokens * each_token, 2 + min(plan.GROUPS, tiles)
    # Plain torch keeps the encoder's attention weights, and each decoder layer's copy of the memory at each chunk.
    memory = min(length / 2, config.memory_window or length) / (config.feedback_interval or length)
    each_token += config.encoder_depth * config.heads * length + int(decoder_depth * 2 * width * memory)
    return tokens * each_token, 0
