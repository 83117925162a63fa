"""The baseline: RLT-pytorch 0.1.9 at our size. `python -m benchmarks.peer` is `rlt.train` with it as the model."""

from typing import NamedTuple

import torch
from RLT import RLT

from rlt import checkpoint
from rlt.commands import run
from rlt.models.recurrent import Recurrent

NAME = "RLT-pytorch"


class Read(NamedTuple):
    """`rlt.train` sizes a model by its state. The peer's is only the tokens so far, which each step reads again."""

    tokens: torch.Tensor


class Peer(Recurrent):
    """Only its whole pass is used. Its head is its embedding, so it has a logit for each token."""

    def __init__(self, width: int = 64, vocabulary: int = 6, classes: int = 5) -> None:
        super().__init__()
        self.classes = classes
        self.network = RLT(
            width,
            enc_depth=2,
            dec_depth=2,
            num_tokens=max(vocabulary, classes),
            dim_head=width // 4,
            heads=4,
            ff_expansion_factor=3.75,
            dec_sliding_window_size=4,
            shared_weights=True,
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.network(tokens)[0][..., : self.classes]

    def initial_state(self, batch: int) -> Read:
        return Read(torch.zeros(batch, 0, dtype=torch.long, device=self.device_of_weights()))

    def step(self, state: Read, tokens: torch.Tensor) -> tuple[torch.Tensor, Read]:
        read = torch.cat([state.tokens, tokens], dim=1)
        return self(read)[:, -tokens.shape[1] :], Read(read)


if __name__ == "__main__":
    import sys

    from rlt.training import imports

    imports.COMMANDS += ("benchmarks.peer",)  # so that it imports Lightning as quickly as `rlt.train` does
    checkpoint.KINDS["rlt"] = lambda config, vocabulary, classes: Peer(config.width, vocabulary, classes)
    run("train", *sys.argv[1:]).show()
