"""What every experiment shares: one model in one run, resumable batches, the controls, and ranks."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from rlt.causal.checks import check_same
from rlt.engine.arms import Site, Write
from rlt.engine.cases import Case, batches
from rlt.engine.looped import Looped
from rlt.engine.rollouts import Rollout
from rlt.runs.files import Row
from rlt.runs.results import select
from rlt.runs.run import Run
from rlt.runs.trials import Trial

OUTCOMES = ("recipient", "donor", "other")  # no hybrid: a pair defines two answers only
CLAIMS = {"identity": ("recipient", "changes nothing"), "all_channels": ("donor", "reproduces the donor")}
COMPARED_AT_ONCE = 2**19  # logits, for ranks; more would leave the processor's cache
MOST_TOKENS_READ = 64  # a loop over tokens is read after each of its last tokens, up to so many

Trials = Iterable[Trial | Row]


@dataclass(frozen=True)
class Bench:
    model: Looped
    name: str
    run: Run
    batch_size: int
    labels: Sequence[str] = ()  # of the states that are read; see `state_labels`
    role: str = "model"  # or "control"

    def staged(
        self,
        name: str,
        cases: Sequence[Case],
        measure: Callable[[list[Case]], Trials],
        alike: Callable[[Case], Hashable] | None = None,
    ) -> list[Row]:
        """The trials of every batch. A finished batch is kept, so a rerun goes on from the next."""
        trials = []
        with tqdm(total=len(cases), desc=f"{self.name}: {name}", unit="pair", mininterval=1) as bar:
            for index, batch in enumerate(batches(cases, self.batch_size, alike)):
                trials += self.stage(f"{name}-{index}", partial(measure, batch))
                bar.update(len(batch))
        return trials

    def stage(self, name: str, measure: Callable[[], Trials]) -> list[Row]:
        rows = self.run.stage(f"{self.role}-{name}", measure)
        for row in rows:
            if row["kind"] != "check":
                row["model"] = self.name
        return rows

    def readings(self, run: Rollout) -> range:
        """For each label, the number of steps that lead to its state."""
        readings = self.model.readings(run.inputs)
        if self.model.over != "tokens" and len(readings) != len(self.labels):
            raise ValueError(
                f"{self.name} takes another number of steps on {run.inputs.shape[1]} tokens than on the shortest "
                "prompt. Experiments compare each step across prompts, so give pairs of one length, or fix its steps"
            )
        return readings[-len(self.labels) :]

    @property
    def inner(self) -> int:
        """How many of the labelled states have more to pass than the unembedding: only there is a change a test."""
        return len(self.labels) - (self.model.over != "slots" and not self.model.offers("coda"))


def state_labels(model: Looped, prompts: Iterable[Sequence[int]]) -> list[str]:
    """The states that all these prompts have. A loop over tokens counts them from the end, where prompts align."""
    readings = model.readings(torch.tensor([min(prompts, key=len)], device=model.device))
    if model.over != "tokens":
        return [model.state_label(steps) for steps in readings]
    return [f"last-{back}" if back else "last" for back in reversed(range(min(len(readings), MOST_TOKENS_READ)))]


def swap_steps(run: Rollout, case: Case) -> range:
    """Those at which the donor's channels should give its answer: in a loop over tokens, after the last difference."""
    return range(run.steps - case.shared_end if run.model.over == "tokens" else 0, run.steps)


def same_swap_steps(model: Looped) -> Callable[[Case], Hashable]:
    """For `Bench.staged`."""
    return lambda case: case.shared_end if model.over == "tokens" else None


def control(model: Looped, name: str, step: int) -> list[Write]:
    """`identity` writes each channel from the recipient itself, and `all_channels` from the donor."""
    return [Write(Site(channel, step), CLAIMS[name][0]) for channel in model.channels]


def check_control(where: str, name: str, run: Rollout, expected: Tensor) -> Row:
    """Stop the run unless a control's first rows have the logits of the clean run that it must reproduce."""
    return check_same(f"{where}: {name} {CLAIMS[name][1]}", run.logits()[: len(expected)], expected, run.model.dtype)


def output_site(model: Looped, steps: int, cases: Sequence[Case], position: int | None = None) -> Site:
    """One vector of the output channel, after so many steps: at a position of the prompt, or where the decision is."""
    assert model.output
    if position is not None:
        return in_the_prompt(Site(model.output, steps, positions=(position,)), model, cases[0].written)
    has_positions = model.channels[model.output].has("positions")
    return Site(model.output, steps, positions=(cases[0].position,) if has_positions else None)


def in_the_prompt(site: Site, model: Looped, written: int) -> Site:
    """Negative positions count from the prompt's end, also while an answer is being written after it."""
    if model.over != "depth" or not site.positions:
        return site
    return replace(site, positions=[at - written if at < 0 else at for at in site.positions])


def ranks(logits: Float[Tensor, "batch vocab"], tokens: Int[Tensor, "batch n"]) -> Int[Tensor, "batch n"]:
    """1 is the best. Ties count against a token, so a constant readout reads nothing."""
    parts = logits.gather(1, tokens).split(max(1, COMPARED_AT_ONCE // logits.numel()), 1)
    return torch.cat([(logits[:, None] >= part[..., None]).sum(-1, dtype=torch.int32) for part in parts], 1)


def by_alignment(trials: list[Row]) -> tuple[list[Row], list[Row]]:
    """The trials on pairs of equal length, and the others. If there are only the others, those come first."""
    equal, unequal = [row for row in trials if row.get("aligned", True)], select(trials, aligned=False)
    return (equal, unequal) if equal else (unequal, [])


def shown_subset(trials: list[Row]) -> tuple[str, str]:
    """The subset that figures show, and its name in words."""
    if any(row["jointly_correct"] for row in trials):
        return "jointly_correct", "the jointly correct pairs"
    return "all", "all pairs, since none is jointly correct"
