"""An LSTM as a model of your own. Its hidden state and its cell are two channels, which swaps can tell apart.

python -m rlt.train plugin=examples/lstm.py model.kind=lstm +model.options.forget_bias=2 out=lstm
python -m rlt.intervene plugin=examples/lstm.py checkpoint=lstm
"""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from rlt import Architecture
from rlt.models.recurrent import Logits, Recurrent, Tokens


class State(NamedTuple):
    output_state: Float[Tensor, "batch width"]  # lenses and the subspace search look for this name
    cell: Float[Tensor, "batch width"]


class LSTM(Recurrent):
    """One layer. It reads `model.width` and `model.dropout`, and `forget_bias` is an option of its own."""

    name = "lstm"

    def __init__(self, config: Architecture, vocabulary: int, classes: int, forget_bias: float = 1.0) -> None:
        super().__init__()
        self.width, self.forget_bias = config.width, forget_bias
        self.embedding = nn.Embedding(vocabulary, self.width)
        self.gates = nn.Linear(2 * self.width, 4 * self.width)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(self.width, classes)

    def initial_state(self, batch: int) -> State:
        zeros = self.head.weight.new_zeros(batch, self.width)
        return State(zeros, zeros)

    def step(self, state: State, tokens: Tokens) -> tuple[Logits, State]:
        hidden, cell = state
        outputs = []
        for embedded in self.dropout(self.embedding(tokens)).unbind(1):
            write, forget, read, value = self.gates(torch.cat([embedded, hidden], dim=1)).chunk(4, dim=1)
            cell = (forget + self.forget_bias).sigmoid() * cell + write.sigmoid() * value.tanh()
            hidden = read.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return self.readout(self.dropout(torch.stack(outputs, dim=1))), State(hidden, cell)

    def readout(self, output: Tensor) -> Tensor:
        return self.head(output)
