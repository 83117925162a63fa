"""Any `Recurrent` model with its task, for the engine. Step k reads token k, and token 0 is the start token."""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlt import backend
from rlt.engine.answers import plainest
from rlt.engine.looped import Channel, Inputs, Logits, Looped, State, Vectors
from rlt.engine.prompters import Prompter
from rlt.models.recurrent import Recurrent, channels, rows_at_once
from rlt.runs.weights import evaluation_mode
from rlt.tasks import Task

OUTPUT = "output_state"


class TaskPrompter(Prompter):
    """A prompt is a program. An answer is one class, which is no token of a prompt."""

    whole_words = True

    def __init__(self, task: Task) -> None:
        self.task = task

    def prompt(self, text: str) -> list[int]:
        return [len(self.task.symbols), *self.task.parse(text)]

    def continuation(self, prompt: str, text: str) -> list[int]:
        answers = self.task.answers
        if text.strip() in answers:
            return [answers.index(text.strip())]
        if found := [number for number, answer in enumerate(answers) if plainest(answer) == plainest(text)]:
            return found[:1]
        raise ValueError(f"{text.strip()!r} is not an answer of {self.task.name}, such as {', '.join(answers[:5])}")

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.task.answers[number] for number in ids)

    def spell(self, token: int) -> str:
        return (*self.task.symbols, "<start>")[token]


class TokenLoop(Looped):
    """Its state has the model's fields, and then the logits of the last token read, which no later step uses."""

    over = "tokens"
    step_name = "token"

    def __init__(self, model: Recurrent, task: Task) -> None:
        self.model = self.module = model
        self.task, self.prompter = task, TaskPrompter(task)
        tokens = torch.from_numpy(task.tokens(task.draw(1, 1, 0, "shape"))).to(self.device)
        with torch.no_grad(), backend.plain(), evaluation_mode(model):
            first = model.step(model.initial_state(1), tokens[:, :1])[1]
            second = model.step(first, tokens[:, 1:2])[1]
        self.sample = second  # of the model's own state, for one program
        self._state: Any = namedtuple("State", [*first._fields, "last_logits"])  # type: ignore[misc]
        # For each channel, the numbers that it holds after the start token, and those that the next token adds.
        self.sizes = {name: _size(parts) for name, parts in channels(first).items()}
        self.growth = {name: _size(channels(second)[name]) - size for name, size in self.sizes.items()}
        declared = model.declared_channels()
        if unknown := [name for name in declared if name not in first._fields]:
            raise ValueError(f"{type(model).__name__} declares the channel {unknown[0]!r}, which its state lacks")
        self.channels = {
            name: declared.get(name) or Channel("appended" if growth else "carried")
            for name, growth in self.growth.items()
        }
        self.activations = model.declared_activations()

    def start(self, inputs: Inputs, seeds: Sequence[int]) -> State:
        return self._state(*self.model.initial_state(len(inputs)), None)

    def steps(self, inputs: Inputs) -> int:
        return inputs.shape[1]

    def step(self, state: State, inputs: Inputs, k: int) -> State:
        return self.advance(state, inputs, k, k + 1)

    def advance(self, state: State, inputs: Inputs, first: int, stop: int) -> State:
        logits, following = self.model.step(self.own_state(state), inputs[:, first:stop])
        return self._state(*following, logits[:, -1].clone())  # a view would keep every token's logits

    def readout(self, state: State, inputs: Inputs) -> Logits:
        if state.last_logits is None:
            raise ValueError("a loop over tokens has no answer before it has read one")
        return state.last_logits

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        return self.model(inputs)[:, -1]

    def unembed(self, vectors: Vectors) -> Logits:
        return self.model.readout(vectors)

    def offers(self, method: str) -> bool:
        if method == "unembed":
            return self.output == OUTPUT and type(self.model).readout is not Recurrent.readout
        return super().offers(method)

    def readings(self, inputs: Inputs) -> range:
        return range(self.step_after(1), self.steps(inputs) + 1)

    def state_label(self, steps: int) -> str:
        return f"token.{steps - self.step_after(0)}"

    def step_after(self, counted: int) -> int:
        """The step that follows the start token, any preamble, and so many of the tokens that a length counts."""
        return 1 + self.task.preamble + counted

    def every_readout(self, state: State, inputs: Inputs, first: int) -> Logits:
        """The logits after each token from step `first` on, which `state` enters."""
        return self.model.step(self.own_state(state), inputs[:, first:])[0]

    def lag(self, counted: int) -> int:
        """How many of the tokens read by then are not yet in `output_state`."""
        return self.model.lag(self.step_after(counted))

    def batch_size(self, length: int) -> int:
        """How many programs of this length run at once."""
        return rows_at_once(self.step_after(length))

    def features(self, state: State) -> dict[str, Tensor]:
        return self.model.features(self.own_state(state))

    def own_state(self, state: State) -> Any:
        """The state as the model takes it."""
        return self.sample._make(state[:-1])

    @property
    def output(self) -> str | None:
        return OUTPUT if OUTPUT in self.with_role("carried") else super().output

    @property
    def device(self) -> torch.device:
        return self.model.device_of_weights()


def _size(parts: Sequence[Tensor]) -> int:
    return sum(part.numel() for part in parts)
