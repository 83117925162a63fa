"""Coconut for the engine. Step k feeds back slot k + 1, so the state after k steps holds slot k + 1.

Inputs are a question, `<|start-latent|>`, and then any start of an answer, which is read after the loop.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from coconut_eval import loop
from coconut_eval.model import Coconut, Reply
from coconut_eval.tokens import ANSWER_MARK, END, END_OF_TEXT, START, Vocabulary
from rlt.engine.looped import BEFORE, Activation, Channel, Inputs, Logits, Looped, Vectors
from rlt.engine.prompters import Prompter
from rlt.engine.rollouts import Rollout

PAD = -1
HIDDEN = "batch positions width"
CACHE = "layers parts batch heads positions width"


class Thought(NamedTuple):
    feedback: Vectors
    question: tuple[loop.KeyValues, ...]  # `<|start-latent|>` included
    later: tuple[loop.KeyValues, ...]  # of the slots that have been fed back


class CoconutPrompter(Prompter):
    """An answer follows `###` and a space, whatever the question was."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.stop = vocabulary, {vocabulary[END_OF_TEXT]}
        self.whole_words = vocabulary.unknown is not None

    def prompt(self, text: str) -> list[int]:
        return self.vocabulary.prompt(text, f"the prompt {text[:40]!r}")

    def continuation(self, prompt: str, text: str) -> list[int]:
        return self.vocabulary.encode(f" {text.strip()}", f"the answer {text.strip()!r}")

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode([token for token in ids if token not in self.stop])

    def spell(self, token: int) -> str:
        return self.vocabulary.decode([token])


class LoopedCoconut(Looped):
    over = "slots"
    step_name = "slot"
    channels: Mapping[str, Channel] = {
        "feedback": Channel("carried", axes="batch width"),
        "question": Channel("reread", axes=CACHE),
        "later": Channel("appended", axes=CACHE),
    }

    def __init__(self, model: Coconut, max_new_tokens: int = 16) -> None:
        self.model, self.max_new_tokens = model, max_new_tokens
        self.network = self.module = model.network
        self.prompter = CoconutPrompter(model.vocabulary)
        self.closing = [model.vocabulary[END], *model.vocabulary.encode(ANSWER_MARK)]
        self.max_tokens = self.network.config.n_positions - model.latents - len(self.closing)
        blocks: list[Any] = list(self.network.transformer.h)
        joining, heads = [block.attn.c_proj for block in blocks], self.network.config.n_head
        self.activations = {
            "attention": Activation(joining, "input", axes="batch positions (heads width)", heads=heads),
            "mlp": Activation([block.mlp for block in blocks], axes=HIDDEN),
            "residual": Activation(blocks, axes=HIDDEN),
        }

    def start(self, inputs: Inputs, seeds: Sequence[int]) -> Thought:
        lengths = self._lengths(inputs).tolist()
        state = loop.read(self.network, [row[:length] for row, length in zip(inputs.tolist(), lengths, strict=True)])
        return Thought(state.output, state.question.layers, state.later)

    def steps(self, inputs: Inputs) -> int:
        return self.model.latents

    def step(self, state: Thought, inputs: Inputs, k: int) -> Thought:
        after, _ = loop.advance(self.network, self._placed(state, inputs), state.feedback[:, None])
        return Thought(after.output, state.question, after.later)

    def coda(self, state: Thought, inputs: Inputs) -> Vectors:
        """The output after a forced `<|end-latent|> ###`. A slot that is still in `feedback` is not read."""
        after, _ = loop.advance(self.network, self._placed(state, inputs), self._ending(inputs))
        return after.output

    def readout(self, state: Thought, inputs: Inputs) -> Logits:
        return self.unembed(self.coda(state, inputs))

    def unembed(self, vectors: Vectors) -> Logits:
        return loop.unembed(self.network, vectors)

    def replies(self, state: Thought, inputs: Inputs) -> list[Reply]:
        """Nothing is forced here: the model writes any text steps, `###` and the whole answer."""
        return self.model.reply(self._placed(state, inputs), self.max_new_tokens)

    def write_answers(self, state: Thought, inputs: Inputs) -> list[str]:
        return [reply.answer for reply in self.replies(state, inputs)]

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        """By transformers' own model and cache, as the original code runs them."""
        gpt = self.network.transformer
        # The cache goes by position, since transformers has renamed it between versions.
        outputs, cache = gpt(inputs[:, : self._lengths(inputs)[0]], use_cache=True)[:2]
        for _ in range(self.model.latents):
            outputs = gpt(None, cache, inputs_embeds=outputs[:, -1:], use_cache=True)[0]
        outputs = gpt(None, cache, inputs_embeds=self._ending(inputs), use_cache=True)[0]
        return self.network.lm_head(outputs[:, -1])

    def readings(self, inputs: Inputs) -> range:
        return range(self.model.latents)  # the last latent position's output is never fed back

    def state_label(self, steps: int) -> str:
        return f"slot.{steps + 1}"

    def layer_label(self, step: int, layer: int) -> str:
        place = {BEFORE: "question", self.model.latents: "answer"}.get(step, f"slot.{step + 1}")
        return f"{place}.{layer}"

    def _lengths(self, inputs: Inputs) -> Int[Tensor, " batch"]:
        """Up to the latents."""
        opens = inputs == self.model.vocabulary[START]
        if not (opens.any() and (opens == opens[0]).all()):
            raise ValueError(f"every prompt of a batch must have {START}, and at the same position")
        return opens.int().argmax(1) + 1

    def _ending(self, inputs: Inputs) -> loop.Slots:
        """The inputs that follow the latents."""
        written = self.network.transformer.wte(inputs[:, self._lengths(inputs)[0] :])
        return torch.cat([loop.embed(self.network, self.closing, len(inputs)), written], 1)

    def _placed(self, state: Thought, inputs: Inputs) -> loop.State:
        """The state with its padding and its positions, which follow from the inputs."""
        lengths, keys = self._lengths(inputs), state.question[0].keys
        question = loop.Question(state.question, loop.padding_after(lengths, keys.shape[2], keys.dtype))
        return loop.State(state.feedback, question, state.later, lengths + state.later[0].keys.shape[2])


class PaddedCoconut(LoopedCoconut):
    """For questions of mixed lengths, padded on the right. Their positions do not align, so only slots are sites."""

    channels: Mapping[str, Channel] = {name: LoopedCoconut.channels[name] for name in ("feedback", "later")}

    def __init__(self, model: Coconut, max_new_tokens: int = 16) -> None:
        super().__init__(model, max_new_tokens)
        self.activations = {}

    def rollout(self, prompts: Sequence[Sequence[int]]) -> Rollout:
        longest = max(map(len, prompts))
        rows = [[*prompt, *[PAD] * (longest - len(prompt))] for prompt in prompts]
        return Rollout(self, torch.tensor(rows, device=self.device))

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        alone = super().own_logits
        return torch.cat([alone(row[row != PAD][None], ()) for row in inputs])

    def _lengths(self, inputs: Inputs) -> Int[Tensor, " batch"]:
        return (inputs != PAD).sum(1)

    def _ending(self, inputs: Inputs) -> loop.Slots:
        return loop.embed(self.network, self.closing, len(inputs))
