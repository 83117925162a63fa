"""A step of Coconut's fine-tuning at GPT-2's size, beside the original's schedule: `python -m benchmarks finetuning`.

Both are in float32, at the last stage, without dropout, and must have the same loss and gradient.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from benchmarks.coconut import LATENTS, random_coconut, random_questions
from coconut_eval.data.problems import Problem
from coconut_eval.families.base import Network
from coconut_eval.training.curriculum import Curriculum, StagedData
from coconut_eval.training.learner import StagedLearner
from rlt.settings import Recipe

BATCH = 16
IGNORED = -100


def original_loss(network: Network, prompts: Sequence[Sequence[int]], texts: Tensor) -> Tensor:
    """Questions are padded on the left, each latent takes a pass, and every position gets logits."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts])
    real = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    real = F.pad(real, (0, LATENTS + texts.shape[1]), value=1)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    gpt, cache, logits, done = network.transformer, DynamicCache(), [], 0
    inputs = gpt.wte(ids)
    for number in range(LATENTS + 1):
        stop = done + inputs.shape[1]
        placing = {"attention_mask": real[:, :stop], "position_ids": positions[:, done:stop]}
        outputs = gpt(None, cache, inputs_embeds=inputs, use_cache=True, **placing).last_hidden_state
        logits.append(network.lm_head(outputs))
        done, inputs = stop, outputs[:, -1:]
        if number == LATENTS - 1:
            inputs = torch.cat([inputs, gpt.wte(texts)], 1)
    labels = F.pad(texts[:, 1:], (longest + LATENTS, 0), value=IGNORED)
    return F.cross_entropy(torch.cat(logits, 1)[:, :-1].contiguous().flatten(0, 1), labels.flatten())


def gradient_norm(network: Network) -> Tensor:
    return torch.stack([weight.grad.norm() for weight in network.parameters()]).norm()


def measure(batch_size: int = BATCH, clock: Callable[[], float] = time.perf_counter) -> list[dict]:
    """The questions are as long as GSM8K's. Both sides take the same fused AdamW, at a rate of 0."""
    model, curriculum = random_coconut(), Curriculum((0, 0, 0, 1), LATENTS // 3)
    network = model.network.requires_grad_()
    problems = [Problem(question, (), "18", "a question") for question in random_questions(batch_size)]
    learner = StagedLearner(model, Recipe(batch_size=batch_size), curriculum)
    batch = StagedData(model.vocabulary, curriculum, lambda *_: problems, [], batch_size).batch(0)
    prompts = [model.vocabulary.prompt(problem.question) for problem in problems]
    optimizer = torch.optim.AdamW(network.parameters(), lr=0, fused=True)

    def step(loss_of: Callable[[], Tensor]) -> tuple[float, Tensor]:
        optimizer.zero_grad()
        start, loss = clock(), loss_of()
        loss.backward()
        optimizer.step()
        return clock() - start, torch.stack([loss.detach(), gradient_norm(network)])

    ours = partial(learner.loss, batch)
    step(ours)  # the optimizer makes its state
    baseline_seconds, expected = step(partial(original_loss, network, prompts, batch[1]))
    seconds, found = step(ours)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    row = {"case": "coconut fine-tuning step", "size": f"{batch_size} questions", "seconds": seconds}
    return [row | {"baseline": "the original's schedule", "baseline_seconds": baseline_seconds}]
