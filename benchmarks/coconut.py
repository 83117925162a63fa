"""Coconut at the real size: solving, and the Jacobian lens, each beside the plain way to do it.

The network has GPT-2 small's shape and random weights, which cost the same as trained ones. Question lengths
are spread like those of GSM8K's test set; pass a GSM8K file to use its first questions' own lengths:

    python -m benchmarks.coconut [FILE]
"""

import sys
import time
from functools import partial

import numpy as np
import torch
from scipy import stats

from benchmarks.timing import best_of, matmul_rate
from coconut_eval.data.problems import read_problems
from coconut_eval.families.gpt2 import VOCABULARY, new_network
from coconut_eval.latent.model import Coconut
from coconut_eval.latent.tokens import END, word_vocabulary
from coconut_eval.loading.bases import load_base
from coconut_eval.loading.sources import GPT2
from coconut_eval.looped import PaddedCoconut
from coconut_eval.study import jacobians
from rlt.seeding import seeded_torch

LATENTS = 6
ANSWER_TOKENS = 3  # `###`, the number, end-of-text
GSM8K_LENGTHS = stats.lognorm(0.36, scale=53)  # in tokens
# The plain ways are serial, so they are timed on this many questions or Jacobian rows, and scaled.
SERIAL_QUESTIONS, SERIAL_ROWS = 3, 8


def random_coconut() -> Coconut:
    vocabulary = word_vocabulary([str(number) for number in range(VOCABULARY - 3)])
    with seeded_torch(0):
        network = new_network(vocabulary.tokenizer.get_vocab_size(), 1024, 768, 12, n_head=12)
    return Coconut(network.eval().requires_grad_(False), vocabulary, LATENTS)


def random_questions(count: int) -> list[str]:
    lengths = GSM8K_LENGTHS.ppf((np.arange(count) + 0.5) / count).round().astype(int)
    return [" ".join(map(str, range(length))) for length in np.random.default_rng(0).permutation(lengths)]


@torch.no_grad()
def solve_serially(model: Coconut, questions: list[str]) -> None:
    """The original's schedule: one question at a time, a cache for the latents, and none for the answer."""
    # Not by `output_hidden_states`, which leaves hooks behind, and so would turn our own loop plain.
    gpt, head = model.network.transformer, model.network.lm_head
    for question in questions:
        inputs = [gpt.wte(torch.tensor([model.vocabulary.prompt(question)]))]
        outputs, cache = gpt(inputs_embeds=inputs[0], use_cache=True)[:2]
        logits = head(outputs)
        for slot in range(1, model.latents + 1):
            closing = [gpt.wte(torch.tensor([[model.vocabulary[END]]]))] if slot == model.latents else []
            inputs.append(torch.cat([outputs[:, -1:], *closing], 1))
            outputs = gpt(None, cache, inputs_embeds=inputs[-1], use_cache=True)[0]
            logits = head(outputs)
        for _ in range(ANSWER_TOKENS - 1):
            inputs.append(gpt.wte(logits[:, -1:].argmax(-1)))
            logits = head(gpt(inputs_embeds=torch.cat(inputs, 1), use_cache=False)[0])


def serial_jacobian_rows(model: Coconut, prompt: list[int]) -> None:
    """One backward pass for each row, through the same cached loop."""
    nudges = torch.zeros(1, model.latents, model.network.config.n_embd, requires_grad=True)
    target = jacobians.answer_target(PaddedCoconut(model).rollout([prompt]), nudges)
    for row in range(SERIAL_ROWS):
        torch.autograd.grad(target[0, row], nudges, retain_graph=True)


def measure(model: Coconut | None = None, questions: list[str] | None = None) -> list[dict]:
    model, questions = model or random_coconut(), questions or random_questions(64)
    blocks = model.network.transformer.h
    token_flops = 2 * sum(weight.numel() for weight in blocks.parameters())
    prompts = [model.vocabulary.prompt(question) for question in questions]
    serial = best_of(partial(solve_serially, model, questions[:SERIAL_QUESTIONS]), 1) / SERIAL_QUESTIONS
    rows = []
    for count in (6, 64):
        # Positions run: the prompt, the latents, <|end-latent|>, and each generated token but the last.
        tokens = sum(len(prompt) + model.latents + ANSWER_TOKENS for prompt in prompts[:count])
        rows.append(
            {"case": "coconut solve", "size": f"{count} questions", "flops": float(tokens * token_flops)}
            | {"seconds": best_of(partial(model.solve, questions[:count], ANSWER_TOKENS), 1)}
            | {
                "baseline": f"the original's schedule, scaled from {SERIAL_QUESTIONS}",
                "baseline_seconds": serial * count,
            }
        )
    width = model.network.config.n_embd
    serial = best_of(partial(serial_jacobian_rows, model, prompts[0]), 1) * width / SERIAL_ROWS
    for count in (1, 10):
        start = time.perf_counter()  # no warm-up: a prompt takes seconds
        for prompt in prompts[:count]:
            jacobians.jacobians(PaddedCoconut(model), prompt)
        seconds = time.perf_counter() - start
        rows.append(
            {"case": "coconut lens", "size": f"{count} prompt{'s' * (count > 1)}", "seconds": seconds}
            | {"flops": float(count * width * (model.latents + 2) * token_flops)}
            | {"baseline": f"serial rows, scaled from {SERIAL_ROWS}", "baseline_seconds": serial * count}
        )
    return rows


if __name__ == "__main__":
    inputs = []
    if len(sys.argv) > 1:
        network, vocabulary = load_base(GPT2)
        gpt2 = Coconut(network.requires_grad_(False), vocabulary, LATENTS)
        inputs = [gpt2, [problem.question for problem in read_problems(sys.argv[1])[:64]]]
    limit = matmul_rate()
    print(f"large matmul: {limit / 1e9:.0f} GFLOP/s")
    for row in measure(*inputs):
        share, ratio = row["flops"] / row["seconds"] / limit, row["baseline_seconds"] / row["seconds"]
        print(
            f"{row['case']}, {row['size']}: {row['seconds']:.2f} s, {share:.0%} of it, {ratio:.1f}x {row['baseline']}"
        )
