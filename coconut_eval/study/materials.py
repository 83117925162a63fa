"""What the experiments of one run share: the model, the problems and pairs, the lenses, and resumable batches."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from coconut_eval import stories
from coconut_eval.data import minimal_pairs
from coconut_eval.data.pairs import ProblemPair, sum_pairs
from coconut_eval.data.problems import Problem, distinct, read_problems
from coconut_eval.latent import loop
from coconut_eval.latent.model import Coconut
from coconut_eval.looped import PaddedCoconut
from coconut_eval.settings import MAX_PROBLEMS, EvaluationSettings
from coconut_eval.study import lens_fits
from coconut_eval.study.interchange import PairRuns, slots_of
from coconut_eval.study.jacobians import check_jacobians
from rlt.causal.checks import check_disjoint
from rlt.causal.lenses import LensFit
from rlt.data.pair_files import read_pairs
from rlt.engine.answers import plainest
from rlt.engine.pairs import Pair, check_splits, thin_out
from rlt.engine.rollouts import Rollout
from rlt.mechanism.bench import Trials
from rlt.mechanism.jacobians import Jacobians
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.run import Run


@dataclass(frozen=True)
class Materials:
    """The inputs of a run. Each is read once, and only if an experiment asks for it."""

    model: Coconut
    settings: EvaluationSettings

    @cached_property
    def weights(self) -> str:
        return self.model.fingerprint()

    @cached_property
    def looped(self) -> PaddedCoconut:
        return PaddedCoconut(self.model, self.settings.max_new_tokens)

    @cached_property
    def rows(self) -> list[Problem]:
        """Those of the user's file, up to `limit`."""
        return read_problems(self.settings.data)[: self.settings.limit] if self.settings.data else []

    @cached_property
    def problems(self) -> list[Problem]:
        """For `accuracy` and `trace`: the user's, or each test triple in two steps and in three."""
        settings = self.settings
        if not settings.data:
            told = (stories.stories("test", settings.pairs, settings.seed, steps) for steps in (2, 3))
            return [story.problem for part in told for story in part]
        problems = distinct(self.rows)
        if len(problems) > MAX_PROBLEMS:
            raise ValueError(f"{settings.data} has {len(problems)} problems; set limit= to {MAX_PROBLEMS} or fewer.")
        return problems

    @property
    def repeats(self) -> int:
        """The rows of the user's file that repeat an earlier question, and so are left out."""
        return len(self.rows) - len(self.problems) if self.settings.data else 0

    @cached_property
    def variations(self) -> list[minimal_pairs.Variation]:
        """What changing one number makes of each of the user's problems, if the run takes its pairs from those."""
        settings = self.settings
        if not (settings.data and settings.takes_pairs):
            return []
        return [minimal_pairs.vary(problem, settings.seed) for problem in self.problems]

    @cached_property
    def pairs(self) -> list[Pair]:
        """Of every split: those of `prompts`, those made from `data`, or generated ones."""
        settings = self.settings
        if settings.prompts:
            return read_pairs(settings.prompts)
        if not settings.data:
            return sum_pairs(settings.pairs, settings.seed, same_labels=settings.experiment == "subspace")
        if pairs := minimal_pairs.pairs_of(self.variations):
            return pairs
        results = minimal_pairs.in_words([variation.result for variation in self.variations])
        raise ValueError(f"{settings.data} gives no pair. {results} Pairs of your own go in prompts=FILE.")

    @cached_property
    def own_test_pairs(self) -> list[ProblemPair]:
        """Those of a file on which the engine's experiments report too."""
        check_splits(self.pairs)
        if tests := [pair for pair in thin_out(self.pairs, self.settings.pairs) if pair.split == "test"]:
            return list(map(ProblemPair.of, tests))
        raise ValueError("No pair is in the test split, and results are reported on those.")

    @cached_property
    def lens_problems(self) -> dict[str, list[Problem]]:
        """In a seeded order that `lens.most` only truncates, so that a fit can be extended later."""
        lens, seed = self.settings.lens, self.settings.seed
        rng = random.Random(f"{seed} native")
        if path := lens.data or self.settings.data:
            native = distinct(read_problems(path))
            if len(native) < 2:
                raise ValueError(f"A lens needs two halves, and {path} has one problem. Give lens.data=FILE.")
            rng.shuffle(native)
        else:
            native = [stories.training_story(rng).problem for _ in range(lens.most)]
        task = [story.problem for story in stories.stories("calibration", lens.most, seed)]
        return {"native": native[: lens.most], "task": task}

    @cached_property
    def lens_starts(self) -> dict[str, list[LensFit]]:
        """For each lens, the halves that `lens.fits` bring."""
        lens, starts = self.settings.lens, {}
        for name in lens_fits.LENSES:
            path = (lens.data or self.settings.data) if name == "native" else None
            source = digest([one.question for one in read_problems(path)]) if path else "generated"
            recipe = f"{name} lens, {self.model.latents} latents, seed {self.settings.seed}, prompts {source:.12}"
            starts[name] = lens_fits.merged_halves(self.model, name, self.weights, recipe, lens.fits)
        return starts

    def told(self, split: stories.Split) -> list[stories.Story]:
        """A generated story for each triple of a split that the run uses."""
        count = self.settings.pairs if split == "test" else len(stories.triples(split))
        return stories.stories(split, count, self.settings.seed)

    def check_splits(self) -> Row:
        """No triple, in either order of its addends, no question and no wording of this run belongs to two splits."""
        by_split = {split: self.told(split) for split in stories.WORDINGS}
        contents = {
            split: [
                *((min(story.a, story.b), max(story.a, story.b), story.c) for story in part),
                *(story.problem.question for story in part),
                *stories.WORDINGS[split],
            ]
            for split, part in by_split.items()
        }
        return check_disjoint(**contents)

    def lenses(self, run: Run) -> tuple[dict[str, Jacobians], list[Row]]:
        """Each lens's mean Jacobians, and the trials of their fit. A second call finds the fit done."""
        first = self.prompts(self.lens_problems["task"])[0]
        trials = run.stage("jacobian-checks", partial(check_jacobians, self.looped, first, self.settings.seed))
        means = {}
        for name, problems in self.lens_problems.items():
            start = self.lens_starts[name]
            mean, record = lens_fits.grow(self.looped, name, self.prompts(problems), start, self.settings.lens, run)
            means[name] = mean.to(self.model.network.device)
            trials += record
        return means, trials

    def prompts(self, problems: Sequence[Problem]) -> list[list[int]]:
        return self.model.prompts(problems, self.settings.max_new_tokens)

    def require_room(self, pairs: Iterable[ProblemPair]) -> None:
        """Refuse a pair that the model cannot read, or whose answers it could not write whole."""
        for problem in (problem for pair in pairs for problem in (pair.recipient, pair.donor)):
            self.prompts([problem])
            needed = len(self.model.vocabulary.marked(plainest(problem.answer), problem.origin))
            if needed > self.settings.max_new_tokens:
                raise ValueError(f"{problem.origin}: its answer needs max_new_tokens={needed} or more.")

    def rollout(self, problems: Sequence[Problem]) -> Rollout:
        return self.looped.rollout(self.prompts(problems))

    def pair_runs(self, pairs: Sequence[ProblemPair]) -> PairRuns:
        recipients, donors = [pair.recipient for pair in pairs], [pair.donor for pair in pairs]
        return PairRuns(pairs, self.rollout(recipients), self.rollout(donors))

    def slots(self, problems: Sequence[Problem], before_projector: bool = False) -> loop.Slots:
        """The clean feedback vectors, with no answer decoded."""
        network, prompts = self.model.network, self.prompts(problems)
        slots = torch.empty(len(prompts), self.model.latents, network.config.hidden_size, device=network.device)
        for rows in self.model.batches(prompts):
            slots[rows] = slots_of(self.looped.rollout([prompts[row] for row in rows]), before_projector)
        return slots

    def in_batches(
        self, run: Run, name: str, problems: Sequence[Problem], measure: Callable[[list[int]], Trials], copies: int
    ) -> list[Row]:
        """`measure(indices)` for each batch, as a stage of its own. It may hold `copies` question caches."""
        batches = tqdm(list(self.model.batches(self.prompts(problems), copies)), name, delay=5, mininterval=5)
        return [row for at, rows in enumerate(batches) for row in run.stage(f"{name}-{at}", partial(measure, rows))]

    def first_split(self, values: Iterable[int]) -> int | None:
        """The first of these numbers that is not a single token, and so cannot be unembedded."""
        return next((value for value in values if not self.model.vocabulary.spellings(str(value))), None)

    def spellings(self, values: Sequence[int]) -> Int[Tensor, "values 2"]:
        """The bare and the spaced token of each number."""
        found = [self.model.vocabulary.spellings(str(value)) for value in values]
        assert None not in found
        return torch.tensor(found, device=self.model.network.device)

    def candidate_scores(
        self, values: Sequence[int], vectors: Float[Tensor, "*rows width"]
    ) -> Float[Tensor, "*rows values"]:
        """Direct unembedding over some numbers alone. Each scores as its likelier spelling."""
        rows = self.model.network.lm_head.weight[self.spellings(values)]
        return torch.einsum("...w,vsw->...vs", vectors, rows).amax(-1)
