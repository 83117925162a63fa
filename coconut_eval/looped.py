"""Coconut and CODI for the engine. Step k feeds back slot k + 1, so the state after k steps holds slot k + 1.

Inputs are a question, `<|start-latent|>`, and then any start of an answer, which is read after the loop.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import DynamicCache

from coconut_eval.families import base_of
from coconut_eval.latent import loop
from coconut_eval.latent.model import Coconut, Reply
from coconut_eval.latent.tokens import END, START, Vocabulary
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
    output: Vectors  # from which `feedback` was made. No step reads it, so it is no channel


class CoconutPrompter(Prompter):
    """An answer follows its mark and a space, whatever the question was."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.stop = vocabulary, {vocabulary.stop}
        self.whole_words = vocabulary.unknown is not None

    def prompt(self, text: str) -> list[int]:
        return self.vocabulary.prompt(text, f"the prompt {text[:40]!r}")

    def continuation(self, prompt: str, text: str) -> list[int]:
        marked = self.vocabulary.marked(text.strip(), f"the answer {text.strip()!r}")
        return marked[len(self.vocabulary.encode(self.vocabulary.MARK)) :]

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode([token for token in ids if token not in self.stop])

    def spell(self, token: int) -> str:
        return self.vocabulary.decode([token])


class LoopedCoconut(Looped):
    over = "slots"
    channels: Mapping[str, Channel] = {
        "feedback": Channel("carried", axes="batch width"),
        "question": Channel("reread", axes=CACHE),
        "later": Channel("appended", axes=CACHE),
    }

    def __init__(self, model: Coconut, max_new_tokens: int = 16) -> None:
        self.model, self.max_new_tokens = model, max_new_tokens
        self.network = self.module = model.network
        self.prompter = CoconutPrompter(model.vocabulary)
        self.closing = [model.vocabulary[END], *model.vocabulary.encode(model.vocabulary.MARK)]
        self.max_tokens = self.network.config.max_position_embeddings - model.latents - len(self.closing)
        self.base = base_of(self.network)
        blocks = self.base.blocks_of(self.network)
        joining = [block.get_submodule(self.base.joining) for block in blocks]
        heads = self.network.config.num_attention_heads
        self.activations = {
            "attention": Activation(joining, "input", axes="batch positions (heads width)", heads=heads),
            "mlp": Activation([block.get_submodule("mlp") for block in blocks], axes=HIDDEN),
            "residual": Activation(blocks, axes=HIDDEN),
        }

    def start(self, inputs: Inputs, seeds: Sequence[int]) -> Thought:
        lengths = self._lengths(inputs).tolist()
        state = loop.read(self.network, [row[:length] for row, length in zip(inputs.tolist(), lengths, strict=True)])
        return self._thought(state)

    def steps(self, inputs: Inputs) -> int:
        return self.model.latents

    def step(self, state: Thought, inputs: Inputs, k: int) -> Thought:
        after, _ = loop.advance(self.network, self._placed(state, inputs), state.feedback[:, None])
        return self._thought(after)

    def coda(self, state: Thought, inputs: Inputs) -> Vectors:
        """The output after `closing` is forced. A slot that is still in `feedback` is not read."""
        after, _ = loop.advance(self.network, self._placed(state, inputs), self._ending(inputs))
        return after.output

    def readout(self, state: Thought, inputs: Inputs) -> Logits:
        return self.unembed(self.coda(state, inputs))

    def unembed(self, vectors: Vectors) -> Logits:
        return self.model.logits(vectors)

    def head_input(self, state: Thought) -> Vectors:
        return state.output

    def replies(self, state: Thought, inputs: Inputs) -> list[Reply]:
        """Nothing is forced here: the model writes any text steps, the mark and the whole answer."""
        return self.model.reply(self._placed(state, inputs), self.max_new_tokens)

    def write_answers(self, state: Thought, inputs: Inputs) -> list[str]:
        return [reply.answer for reply in self.replies(state, inputs)]

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        """By transformers' own model and cache, as the original code runs them."""
        network, cache = self.network, DynamicCache()
        outputs = self.base.forward(network, loop.inputs_of(network, inputs[:, : self._lengths(inputs)[0]]), cache)
        for _ in range(self.model.latents):
            outputs = self.base.forward(network, loop.slot_from(network, outputs[:, -1])[:, None], cache)
        outputs = self.base.forward(network, self._ending(inputs), cache)
        return network.lm_head(outputs[:, -1])[:, : self.model.vocabulary.writable]

    def layer_label(self, step: int, layer: int) -> str:
        place = {BEFORE: "question", self.model.latents: "answer"}.get(step, f"slot.{step + 1}")
        return f"{place}.{layer}"

    def _thought(self, state: loop.State) -> Thought:
        return Thought(loop.slot_from(self.network, state.output), state.question.layers, state.later, state.output)

    def _lengths(self, inputs: Inputs) -> Int[Tensor, " batch"]:
        """Up to the latents."""
        opens = inputs == self.model.vocabulary[START]
        if not (opens.any() and (opens == opens[0]).all()):
            raise ValueError(f"every prompt of a batch must have {START}, and at the same position")
        return opens.int().argmax(1) + 1

    def _ending(self, inputs: Inputs) -> loop.Slots:
        """The inputs that follow the latents."""
        written = loop.inputs_of(self.network, inputs[:, self._lengths(inputs)[0] :])
        return torch.cat([loop.embed(self.network, self.closing, len(inputs)), written], 1)

    def _placed(self, state: Thought, inputs: Inputs) -> loop.State:
        """The state with its padding and its positions, which follow from the inputs."""
        lengths, keys = self._lengths(inputs), state.question[0].keys
        question = loop.Question(state.question, loop.padding_after(lengths, keys.shape[2], keys.dtype))
        return loop.State(state.output, question, state.later, lengths + state.later[0].keys.shape[2])


class PaddedCoconut(LoopedCoconut):
    """For questions of mixed lengths, padded on the right. Their positions do not align, so only slots are sites."""

    channels: Mapping[str, Channel] = {name: LoopedCoconut.channels[name] for name in ("feedback", "later")}

    def __init__(self, model: Coconut, max_new_tokens: int = 16) -> None:
        super().__init__(model, max_new_tokens)
        self.activations = {}
        # The study's Jacobians aim at the output that writes a number, and Llama and Qwen write a space before it.
        self.closing = [model.vocabulary[END], *model.vocabulary.marked("1")[:-1]]

    def padded(self, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        longest = max(map(len, prompts))
        return [[*prompt, *[PAD] * (longest - len(prompt))] for prompt in prompts]

    def rollout(self, prompts: Sequence[Sequence[int]]) -> Rollout:
        return Rollout(self, torch.tensor(self.padded(prompts), device=self.device))

    def own_logits(self, inputs: Inputs, seeds: Sequence[int]) -> Logits:
        alone = super().own_logits
        return torch.cat([alone(row[row != PAD][None], ()) for row in inputs])

    def _lengths(self, inputs: Inputs) -> Int[Tensor, " batch"]:
        return (inputs != PAD).sum(1)

    def _ending(self, inputs: Inputs) -> loop.Slots:
        return loop.embed(self.network, self.closing, len(inputs))
