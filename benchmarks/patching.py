"""Patching beside TransformerLens and nnsight: `python -m benchmarks patching`.

Each side starts with its model loaded, runs both prompts, patches the same sites, and must find the same effects. The
peers patch as their tutorials do, with one pass for each site. That costs the same at every site, so they are timed on
an even sample of the sites, and their time is scaled to all.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from benchmarks.patching_peers import Cell, NNsight, TransformerLens, save_tokenizer
from huginn_eval.families import decoder
from huginn_eval.loading.sources import locate
from huginn_eval.settings import DampedLoop
from rlt.engine.arms import Site
from rlt.engine.cases import Case
from rlt.engine.pairs import Pair
from rlt.mechanism import patch
from rlt.seeding import seeded_torch

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SHAPES = {
    "GPT-2": GPT2Config(),
    "SmolLM2": LlamaConfig(**SMOLLM2, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True),
}
PEERS = (TransformerLens, NNsight)
AGREEMENT = 1e-3  # in logits
BATCH = 64


@dataclass(frozen=True)
class Work:
    model: str
    tokens: int
    sites: str  # "positions": each alone; "roles": those of `experiment=patch`; "heads"
    pairs: int = 1
    changed: int = 0  # the token in which a pair's prompts differ; at the first, every site can act
    every: int = 1  # of the positions
    sampled: int = 8  # sites, for the peers


ON_A_CPU = (
    Work("GPT-2", 25, "positions"),
    Work("GPT-2", 25, "roles"),
    Work("GPT-2", 25, "roles", pairs=8, sampled=4),
    Work("GPT-2", 25, "heads"),
    Work("GPT-2", 25, "heads", changed=12),
    Work("GPT-2", 200, "positions", every=25, sampled=4),
    Work("SmolLM2", 25, "positions"),
)
ON_A_GPU = (
    *(Work("GPT-2", 25, sites, pairs, sampled=24) for sites in ("positions", "heads") for pairs in (1, 8, BATCH)),
    Work("GPT-2", 25, "roles", sampled=24),
    Work("GPT-2", 200, "positions", sampled=24),
    Work("SmolLM2", 25, "positions", sampled=24),
)


class Timed(NamedTuple):
    seconds: float
    result: object


def timed(function: Callable[[], object], device: str, clock: Callable[[], float]) -> Timed:
    start, result = clock(), function()
    if device != "cpu":
        torch.cuda.synchronize()
    return Timed(clock() - start, result)


def draw_cases(work: Work) -> list[Case]:
    cases = []
    for number in range(work.pairs):
        *recipient, other, first, second = torch.randperm(40_000)[: work.tokens + 3].tolist()
        donor = [*recipient[: work.changed], other, *recipient[work.changed + 1 :]]
        pair = Pair(f"recipient {number}", f"donor {number}", "a", "b")
        cases.append(Case(pair, tuple(recipient), tuple(donor), seed=0, tokens=(first, second)))
    return cases


def cells_of(work: Work, model: decoder.Decoder, case: Case) -> list[Cell]:
    layers = range(len(model.layers))
    if work.sites == "heads":
        heads = range(model.model.config.num_attention_heads)
        return [Cell(layer, head=head) for layer in layers for head in heads]
    places = [[position] for position in range(work.every // 2, work.tokens, work.every)]
    if work.sites == "roles":
        places = list(patch.positions(case, model).values())
    return [Cell(layer, positions=positions) for layer in layers for positions in places]


def ours(model: decoder.Decoder, cases: list[Case], cells: Sequence[Cell]) -> Tensor:
    """As `experiment=patch` runs a batch. Our residual is a channel, so a layer's output enters the next step."""
    sites = [
        Site("residual", cell.layer + 1, positions=cell.positions)
        if cell.head is None
        else Site("attention", cell.layer, layers=[cell.layer], heads=[cell.head])
        for cell in cells
    ]
    effects = patch.Patcher(model, cases, BATCH).effects([[site] for site in sites])
    return torch.tensor([[effect.shift for effect in row] for row in effects])


def row_for(work: Work, model: decoder.Decoder, peers: list, device: str, clock: Callable[[], float]) -> dict:
    cases = draw_cases(work)
    cells = cells_of(work, model, cases[0])
    sample = torch.linspace(0, len(cells) - 1, work.sampled).long().tolist()
    batch = [torch.tensor([getattr(case, part) for case in cases], device=device) for part in ("recipient", "donor")]
    batch.append(torch.tensor([case.tokens for case in cases], device=device))
    ours(model, cases, cells if device != "cpu" else cells[-2:])  # to warm up
    seconds, shifts = timed(partial(ours, model, cases, cells), device, clock)
    baselines = {}
    for peer in peers:
        peer.prepare(*batch, work.sites == "heads")(cells[0])  # to warm up
        clean, shift = timed(partial(peer.prepare, *batch, work.sites == "heads"), device, clock)
        patched, expected = timed(lambda shift=shift: torch.stack([shift(cells[at]) for at in sample]), device, clock)
        torch.testing.assert_close(shifts[sample], expected.cpu(), atol=AGREEMENT, rtol=0)
        baselines[peer.NAME] = clean + patched * len(cells) / len(sample)
    fastest = min(baselines, key=baselines.__getitem__)
    others = "".join(f" ({name}: {taken:.3g} s)" for name, taken in baselines.items() if name != fastest)
    return {
        "case": f"patching {work.model} by {work.sites}",
        "size": f"{work.pairs} x {work.tokens}, differing at token {work.changed}; {len(cells)} sites",
        "seconds": seconds,
        "baseline": fastest + others,
        "baseline_seconds": baselines[fastest],
    }


@torch.no_grad()
def measure(device: str = "cpu", peers: Sequence[type] = PEERS, clock: Callable[[], float] = time.perf_counter) -> list:
    """The models have the published shapes and random weights."""
    rows = []
    for name, config in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder, seeded_torch(0):
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            save_tokenizer(Path(folder), config)
            model = decoder.load(locate(folder), DampedLoop(), torch.float32, torch.device(device))
            loaded = [peer(folder, device) for peer in peers]
            works = [work for work in (ON_A_CPU if device == "cpu" else ON_A_GPU) if work.model == name]
            rows += [row_for(work, model, loaded, device, clock) for work in works]
    return rows
