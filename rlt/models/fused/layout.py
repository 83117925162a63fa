"""The records that Python hands to the machine. An address in them counts floats, not bytes."""

import numpy as np

LANES = 16  # floats in a vector, and in a cache line

READ, NEWEST, WRITE, NORM, LINEAR, SWIGLU, GATED_ADD, ROPE, ATTEND, ATTEND_LATEST = range(10)

INSTRUCTION = np.dtype(
    [
        ("code", np.int64),
        ("y", np.int64),  # where the result and up to three inputs start, in a frame of one row
        ("x", np.int64),
        ("second", np.int64),
        ("third", np.int64),
        ("width", np.int64),
        ("x_width", np.int64),
        ("used", np.int64),  # the width without padding, which only a last matmul may have
        ("weight", np.int64),  # the address of a parameter, and where its gradient and its packed copy start
        ("gradient", np.int64),
        ("table", np.int64),  # the address of RoPE's angles
        ("history", np.int64),
        ("heads", np.int64),
        ("window", np.int64),
        ("number", np.float32),
        # The rest are filled in for the backward pass.
        ("learns", np.int64),  # whether the weight needs a gradient
        ("fresh", np.int64),  # a bit for each of y, x, second and third whose gradient nothing has written yet
        ("kept", np.int64),  # where an attention keeps its scores until the span is done, or -1
    ],
    align=True,
)

# A history is [batch, past + length, width]: `past` entries from the state, then one for each token.
HISTORY = np.dtype([(name, np.int64) for name in ("address", "gradient", "past", "width")])

JOB = np.dtype(
    [
        (name, np.int64)
        for name in (
            "packing",  # first in the record, so that it is easy to set; 1 to pack the weights, 0 to use them
            *("batch", "length", "position", "chunk"),
            "angles",  # the first token's place in the tables of RoPE
            "tile",  # rows
            "span",  # tokens
            "groups",  # tiles are dealt to groups, and groups to threads
            "frame",  # floats in the frame of one tile and span
            "frames",  # the address of [tiles, spans, frame], or 0 in inference
            "scratch",  # the address of [groups, room], each a frame, a kernel's own scratch, and kept scores
            "room",
            "kept",  # where those scores start
            "scores",  # floats that one query's scores and their gradients may need
            "gradients",  # the address of [groups, weights], or 0 in the forward pass
            "weights",
            "packed",  # the address of [weights], where each matrix lies packed; or 0, to use them as they are
            *("tape", "instructions", "histories", "history_count"),  # two addresses, each with its count
            "loop",  # the first instruction that has to wait for the chunk before
            "tickets",  # the address of two counts of what threads have taken: groups, and instructions to pack
        )
    ]
)
