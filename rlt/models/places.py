"""A code for each token's place since the last separator, so that the digits of one column can find each other."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from rlt.models.recurrent import Tokens

AMPLITUDE = 2**0.5  # so that a code's features are as large as an embedding's

Place = Float[Tensor, "batch 1"]
Embeddings = Float[Tensor, "batch time width"]


class Places(nn.Module):
    """Puts a code of the token's place in an embedding's first quarter, and that of the token before in its second.

    The start token and separators have place 0, and the codes repeat after `period` places. Training deals the codes
    out anew for each row, so all that a model can learn about two places is whether they are the same. It can still
    find the next column, since that column's tokens carry this one's code as the place before theirs.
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
        numbers = torch.cat([last, places], dim=1).long() % self.period
        if self.training:
            dealt = torch.rand(len(tokens), self.period, device=tokens.device).argsort(1)
            numbers = dealt.gather(1, numbers)
        turns = numbers[..., None] * torch.arange(1, self.frequencies + 1, device=tokens.device) % self.period
        angles = 2 * torch.pi / self.period * turns.to(last.dtype)
        codes = AMPLITUDE * torch.cat([angles.sin(), angles.cos()], dim=-1)
        own, before = codes[:, 1:], codes[:, :-1]
        return torch.cat([own, before, embedded[..., 2 * codes.shape[-1] :]], dim=-1), places[:, -1:]
