"""Coconut's LightningModule: next-token loss on what follows `<|end-latent|>`, with gradients through every latent."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from tokenizers import Tokenizer
from torch import Tensor

from coconut_eval.families.base import Network
from coconut_eval.latent import loop
from coconut_eval.latent.model import Coconut
from coconut_eval.latent.tokens import Vocabulary
from coconut_eval.loading import checkpoints, weights
from coconut_eval.training.curriculum import PAD, Curriculum, StagedData
from rlt.matmul import pooled_gradients
from rlt.runs.files import Row
from rlt.runs.run import Run
from rlt.settings import Recipe, TrainerSettings
from rlt.training.loop import fit
from rlt.training.module import Learner
from rlt.training.steps import Batch

WARMUP_STEPS = 50


class StagedLearner(Learner):
    """Each argument may be plain data, as a checkpoint has it. `task` only names what the model was trained on."""

    model: Network

    def __init__(
        self,
        coconut: Coconut | Mapping[str, Any],
        recipe: Recipe | Mapping[str, Any],
        curriculum: Curriculum | Mapping[str, Any],
        seed: int = 0,
        task: str = "file",
    ) -> None:
        if not isinstance(coconut, Coconut):
            coconut = _blank(**coconut)
        if not isinstance(curriculum, Curriculum):
            curriculum = Curriculum(**{**curriculum, "stage_steps": tuple(curriculum["stage_steps"])})
        recipe = Recipe.model_validate(recipe)
        super().__init__(coconut.network.train(), recipe, sum(curriculum.stage_steps), seed)
        self.vocabulary, self.curriculum, self.task = coconut.vocabulary, curriculum, task
        stages = asdict(curriculum) | {"stage_steps": list(curriculum.stage_steps)}
        self.save_hyperparameters(
            {"recipe": recipe.model_dump(mode="json"), "curriculum": stages, "seed": seed, "task": task}
        )

    def setup(self, stage: str) -> None:
        """The data leaves out the text steps that the learner's latents stand for, so both must agree."""
        super().setup(stage)
        if not isinstance(data := self.data, StagedData):
            return
        if data.curriculum != self.curriculum:
            raise ValueError(f"the data has another curriculum than the model, which has {self.curriculum}")
        if data.vocabulary.tokenizer.get_vocab() != self.vocabulary.tokenizer.get_vocab():
            raise ValueError("the data has another tokenizer than the model; give it the same base=")

    @property
    def last_stage(self) -> int:
        """The stage of the step that was just made."""
        return self.curriculum.place(max(0, self.steps_done - 1))[0]

    @property
    def coconut(self) -> Coconut:
        """The model with the latents of that stage, which in an unfinished training are fewer than the last one's."""
        latents = self.last_stage * self.curriculum.latents_per_step
        return Coconut(self.model, self.vocabulary, latents, self.curriculum.blind_share)

    def scored(self, batch: Batch, stage: int) -> tuple[Float[Tensor, "targets vocab"], Int[Tensor, " targets"]]:
        """The logits for each target token, and those tokens."""
        prompts, texts, blind, places, _ = batch
        state = loop.read(self.model, [[token for token in row if token != PAD] for row in prompts.tolist()])
        state, _ = loop.think(self.model, state, stage * self.curriculum.latents_per_step)
        padding = state.question.padding.masked_fill(blind[:, None, None, None], -torch.inf)
        state = state._replace(question=state.question._replace(padding=padding))
        _, outputs = loop.advance(self.model, state, loop.inputs_of(self.model, texts[:, :-1].clamp(min=0)))
        rows, positions = places.unbind(1)
        return loop.unembed(self.model, outputs[rows, positions]), texts[rows, positions + 1]

    @pooled_gradients()
    def loss(self, batch: Batch) -> Tensor:
        logits, targets = self.scored(batch, self.curriculum.taught(self.steps_done))
        return F.cross_entropy(logits, targets, reduction="sum") / batch[-1]

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        """A row is exact if greedy decoding would write all of it."""
        logits, targets = self.scored(batch, self.last_stage)
        _, _, blind, places, _ = batch
        exact = torch.ones_like(blind)
        exact[places[logits.max(-1).indices != targets, 0]] = False
        return {"validation_exact": exact, "validation_loss": F.cross_entropy(logits, targets, reduction="none")}

    def review(self, means: dict[str, float]) -> Row:
        return {"stage": self.last_stage} | means

    def rate_share(self, step: int) -> float:
        """In each stage: a warm-up, a plateau, and a linear fall over the second half."""
        stage, done = self.curriculum.place(step)
        left = 1 - done / self.curriculum.stage_steps[stage]
        return min((done + 1) / WARMUP_STEPS, 1, 2 * left)

    def restarts_optimizer(self, step: int) -> bool:
        return self.curriculum.place(step)[1] == 0

    def write(self, folder: Path, command: str | None) -> None:
        checkpoints.save(replace(self.coconut, network=self.model_to_write()), folder, self.task, command or "")

    def bulky_arguments(self) -> Row:
        blank = {
            "architecture": self.coconut.architecture(),
            "shapes": {name: list(weight.shape) for name, weight in self.model.named_parameters()},
            "tokenizer": self.vocabulary.tokenizer.to_str(),
            "end_of_text": self.vocabulary.end_of_text,
        }
        return {"coconut": blank}


def _blank(architecture: Row, shapes: Mapping[str, list[int]], tokenizer: str, end_of_text: str) -> Coconut:
    """A model for a checkpoint's weights to be loaded into, without the base that it was trained from."""
    network = weights.build(
        {name: torch.zeros(shape) for name, shape in shapes.items()}, architecture, "the checkpoint"
    )
    return Coconut(network.requires_grad_(), Vocabulary(Tokenizer.from_str(tokenizer), end_of_text), latents=0)


def teach(learner: StagedLearner, data: StagedData, run: Run, settings: TrainerSettings) -> Coconut:
    """Train through every stage, or resume, and save. Gives the frozen model on the run's device."""
    fit(learner, data, run, settings)
    learner.model.eval().requires_grad_(False)
    learner.write(run.folder, run.command)
    run.hashes["weights"] = learner.coconut.fingerprint()
    learner.model.to(settings.device)
    return learner.coconut
