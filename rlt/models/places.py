"""A code for each token's place since the last separator, so that the digits of one column can find each other."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from rlt.models.recurrent import Tokens

AMPLITUDE = 2  # so that the code, in a quarter of the features, weighs about as much as the embedding in the rest

Place = Float[Tensor, "batch 1"]
Embeddings = Float[Tensor, "batch time width"]


class Places(nn.Module):
    """Puts sines and cosines of the place in an embedding's first quarter. The start token and separators have place 0.

    The codes repeat after `period` places. Training shifts all the places of a row by one random number, so that only
    their differences can matter.
    """

    def __init__(self, separators: Sequence[int], width: int) -> None:
        super().__init__()
        self.separators, self.frequencies = tuple(separators), width // 8
        self.period = 2 * (self.frequencies + 1)

    def forward(self, tokens: Tokens, embedded: Embeddings, last: Place) -> tuple[Embeddings, Place]:
        """The embeddings with their codes, and the newest token's place, given that of the token before these."""
        counted = last + 1 + torch.arange(tokens.shape[1], device=tokens.device)
        restarts = torch.isin(tokens, tokens.new_tensor(self.separators))
        places = counted - torch.where(restarts, counted, 0).cummax(1).values
        shifted = places + torch.randint_like(last, self.period) if self.training else places
        turns = shifted[..., None] * torch.arange(1, self.frequencies + 1, device=tokens.device) % self.period
        angles = 2 * torch.pi / self.period * turns
        codes = AMPLITUDE * torch.cat([angles.sin(), angles.cos()], dim=-1)
        return torch.cat([codes, embedded[..., codes.shape[-1] :]], dim=-1), places[:, -1:]
