"""The options of the three commands, with their defaults and limits. Nothing here loads torch."""

from itertools import chain
from operator import attrgetter
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from rlt.mechanism import settings as engine
from rlt.options import Arm
from rlt.settings import GATE, LARGEST, Count, Optimizer, Recipe, RunSettings, Settings, Share, TrainerSettings

MAX_LATENTS = 32
MAX_PROBLEMS = 20_000  # of a file, in one evaluation
GENERATED_PAIRS = 192  # one for each test triple

Preset = Literal["accuracy", "conflict", "trace", "lens", "edit", "slots"]  # the published study's experiments
StorySteps = Annotated[int, Field(ge=2, le=4)]
Channel = Literal["feedback", "question_kv", "answer_question"]
Latents = Annotated[int, Field(ge=0, le=MAX_LATENTS)]

ARMS: dict[str, tuple[Channel, ...]] = {
    "identity": (),
    "feedback": ("feedback",),
    "question_kv": ("question_kv",),
    "answer_question": ("answer_question",),
    "feedback_and_answer_question": ("feedback", "answer_question"),
}
PAIR_COLUMNS = ("pair", "recipient", "donor", "recipient_answer", "donor_answer", "hybrid_answer", "equal_length")

# What each experiment reads, of the options that only some do.
_FIT = ("data", "lens.first", "lens.most", "lens.tolerance", "lens.data", "lens.fits")
_PAIRS = ("prompts", "data", "limit")
_JACOBIANS = ("lens.jacobian", "lens.prompts")
PRESET_OPTIONS: dict[str, tuple[str, ...]] = {
    "accuracy": ("data", "limit", "pairs"),
    "conflict": (*_PAIRS, "pairs", "gate", "arms"),
    "trace": ("data", "limit", "pairs"),
    "lens": (*_FIT, "pairs", "lens.shards", "lens.shard"),
    "edit": (*_FIT, "pairs", "gate", "edit.validation_pairs", "edit.strengths"),
    "slots": ("pairs", "gate"),
    "steps": ("pairs", "gate", "problem_steps"),
}
_ON_PAIRS = (*_PAIRS, "pairs", "gate", "batch_size")
ENGINE_OPTIONS: dict[str, tuple[str, ...]] = {
    "swap": (*_ON_PAIRS, "extra_arms"),
    "injection": (*_ON_PAIRS, "extra_arms", "attenuation"),
    "state": (*_ON_PAIRS, "extra_arms", "noise"),
    **dict.fromkeys(("depth", "probe"), _ON_PAIRS),
    "patch": (*_ON_PAIRS, "by_head"),
    **dict.fromkeys(("lens", "edit"), (*_ON_PAIRS, *_JACOBIANS, "edit.strengths")),
    "subspace": (*_ON_PAIRS, "subspace"),
    "look": (*_PAIRS, *_JACOBIANS, "batch_size", "prompt", "top"),
}
_DEFAULT = engine.Options()


class LensSettings(Settings):
    """The study's fit doubles from `first` prompts until its halves agree within `tolerance`, or to `most`."""

    first: int = Field(32, ge=2)
    most: int = Field(128, ge=2, le=1024)
    tolerance: float = Field(0.2, ge=0)
    data: str | None = None  # the native prompts; by default those of the run's `data`
    shards: Count = 1
    shard: int = Field(0, ge=0)
    fits: tuple[str, ...] = ()  # folders of earlier runs or shards, to merge and go on from
    jacobian: bool = True  # for the engine's lens; false: leave out the Jacobian one
    prompts: int | None = None  # for the engine's Jacobians; by default fewer, the wider the model

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.first > self.most:
            raise ValueError(f"lens.first={self.first} is more than lens.most={self.most}; set both")
        if self.shard >= self.shards:
            raise ValueError(f"lens.shard counts from 0, and must be below lens.shards={self.shards}")
        if self.shards > 1 and self.fits:
            raise ValueError("a shard starts from nothing; give lens.fits to the run that merges the shards")
        return self


class EditSettings(Settings):
    """The search on validation. A strength is the edit's length, as a share of the slot's."""

    validation_pairs: int = Field(64, ge=1, le=64)
    strengths: tuple[Annotated[float, Field(gt=0)], ...] = Field(
        (0.0625, 0.125, 0.25, 0.5, 1.0, 2.0), min_length=1, max_length=32
    )


class EvaluationSettings(RunSettings):
    """`python -m coconut_eval`."""

    experiment: Literal["all", "reproduce", Preset, "steps", engine.Experiment] = "all"
    checkpoint: str = "small"
    check_code: bool = True  # false: load a model that we trained even if this code computes something else with it
    latents: Latents | None = None
    heads: Count | None = None
    base: str | None = Field(None, min_length=1)  # a folder or hub id, with the config and tokenizer of a raw file
    lora_alpha: float | None = Field(None, gt=0)  # of a CODI; by default the original's 32
    data: str | None = Field(None, min_length=1)  # a file of problems; an experiment on pairs makes them from it
    limit: int | None = Field(None, ge=1, le=MAX_PROBLEMS)  # use only the file's first problems
    prompts: str | None = Field(None, min_length=1)  # a file of pairs
    pairs: int = Field(GENERATED_PAIRS, ge=1, le=10_000)  # at most, in the test split
    max_new_tokens: int = Field(16, ge=1, le=256)
    gate: Share = GATE
    arms: dict[str, tuple[Channel, ...]] = ARMS  # of `conflict`
    problem_steps: tuple[StorySteps, ...] = Field((2, 3), min_length=1)  # of `steps`
    lens: LensSettings = LensSettings()
    edit: EditSettings = EditSettings()
    # These go to the engine, which has their limits.
    extra_arms: dict[str, Arm] = _DEFAULT.extra_arms
    attenuation: list[float] = _DEFAULT.attenuation
    noise: float = _DEFAULT.noise
    subspace: engine.SubspaceSettings = _DEFAULT.subspace
    prompt: str | None = None
    top: int = _DEFAULT.top
    by_head: bool | None = None
    batch_size: int = _DEFAULT.batch_size

    @property
    def presets(self) -> list[str]:
        """The study's experiments that run; none if the engine's does, as for `lens` and `edit` on a file of pairs."""
        if self.prompts and self.experiment in ENGINE_OPTIONS:
            return []
        if self.experiment == "reproduce":  # the published trace is of GSM8K
            return ["conflict", "trace", "lens", "edit"] if self.data else ["conflict", "lens", "edit"]
        if self.experiment == "all":
            return list(get_args(Preset))
        return [self.experiment] if self.experiment in PRESET_OPTIONS else []

    @property
    def takes_pairs(self) -> bool:
        """Whether the run's pairs come from a file, where one is given."""
        return self.presets in ([], ["conflict"])

    def for_engine(self) -> engine.Options:
        shared = {"experiment", "prompts", "pairs", "gate", "batch_size", "prompt", "top", "by_head"}
        options = self.model_dump(include=shared | {"extra_arms", "attenuation", "noise", "subspace"})
        lens = {"jacobian": self.lens.jacobian, "prompts": self.lens.prompts, "strengths": self.edit.strengths}
        return engine.Options.model_validate({**options, "lens": {**lens, "sites": MAX_LATENTS}})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if changed := [name for name, channels in ARMS.items() if self.arms.get(name) != channels]:
            raise ValueError(f"the arm {changed[0]} is the study's; add your own beside it, with +arms.NAME=[...]")
        for name, channels in self.arms.items():
            if {"feedback", "question_kv"} <= set(channels):
                raise ValueError(f"in the arm {name}, question_kv never acts, since feedback replaces every slot")
            if name in PAIR_COLUMNS:
                raise ValueError(f"{name} is a column of the table of pairs; give the arm another name")
        if self.lens.shards > 1 and self.experiment != "lens":
            raise ValueError("a shard only fits its part of the lenses; set experiment=lens")
        if self.data and self.prompts:
            raise ValueError("the pairs come from prompts= or are made from data=; give one of them")
        if self.limit and not self.data:
            raise ValueError("limit= counts the problems of data=; for generated problems use pairs=")
        if self.data and self.pairs != GENERATED_PAIRS and self.experiment in ("accuracy", "trace"):
            raise ValueError("pairs= counts generated problems; for those of data= use limit=")
        if self.pairs > GENERATED_PAIRS and not (self.takes_pairs and (self.data or self.prompts)):
            raise ValueError(f"there are {GENERATED_PAIRS} generated test pairs, so pairs= cannot be {self.pairs}")
        return self

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        if self.presets:
            used = {option for name in self.presets for option in PRESET_OPTIONS[name]}
        else:
            used = set(ENGINE_OPTIONS[self.experiment])
        if not self.takes_pairs:
            used.discard("prompts")
        every = set(chain(*PRESET_OPTIONS.values(), *ENGINE_OPTIONS.values()))
        defaults = EvaluationSettings.model_construct()
        for option in sorted(every - used):
            if attrgetter(option)(self) != attrgetter(option)(defaults):
                given = " with prompts=" if self.prompts and not self.presets else ""
                raise ValueError(
                    f"experiment={self.experiment}{given} does not use {option}, which is for {_users_of(option)}"
                )
        return self


def _users_of(option: str) -> str:
    users = [name for name, options in PRESET_OPTIONS.items() if option in options]
    for name, options in ENGINE_OPTIONS.items():
        if option in options:
            users.append(f"{name} with prompts=" if name in PRESET_OPTIONS else name)
    return ", ".join(users)


class Architecture(Settings):
    """A GPT-2 to train from scratch."""

    width: int = Field(96, ge=4, le=2048)
    layers: int = Field(2, ge=1, le=48)
    heads: Count = 4
    positions: int = Field(64, ge=8, le=4096)

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")
        return self


class TrainSettings(TrainerSettings):
    """`python -m coconut_eval.train`. Stage k replaces the first k text steps; the last drops all."""

    base: str | None = None  # a GPT-2, Llama or Qwen to fine-tune: hub id, folder or file
    data: str | None = None  # a file of problems; by default, generated stories
    validation: str | None = None  # by default, rows held out of `data`
    varied_steps: tuple[StorySteps, ...] = ()  # if any: varied stories of so many steps
    model: Architecture = Architecture()
    stage_steps: tuple[Annotated[int, Field(ge=0, le=LARGEST)], ...] = Field((2500, 1000, 1000, 1500), min_length=2)
    latents_per_step: Count = 2
    blind_share: Share | None = None  # see `Curriculum`; 0.95 from scratch; with `base`, the original's 0
    batch_size: int = Field(64, ge=1, le=65_536)
    optimizer: Optimizer = "adamw"
    learning_rate: float | None = Field(None, gt=0)  # 2e-3 from scratch; with `base`, the original's 1e-4
    weight_decay: float = Field(0.1, ge=0)
    validate_every: Count = 250
    processes: int = Field(1, ge=1, le=64)  # on each node
    keep_every: Count | None = None  # steps between the models that a training keeps; none: only the last
    gate: Share = 0.98  # the validation accuracy that `passed_gate` asks for

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.data and not self.base:
            raise ValueError("data= needs a model that reads free text, such as base=openai-community/gpt2")
        if not self.stage_steps[-1]:
            raise ValueError(
                "the last stage needs at least one step, since the model is tested as it leaves that stage"
            )
        if self.varied_steps and self.data:
            raise ValueError("varied_steps= is for generated stories, so it cannot go with data=")
        if self.validation and not self.data:
            raise ValueError("validation= goes with data=")
        if self.base and self.model != Architecture():
            raise ValueError("model.* sizes a network trained from scratch; base= brings its own")
        if self.latents > MAX_LATENTS:
            raise ValueError(f"the last stage would have {self.latents} latents; the limit is {MAX_LATENTS}")
        return self

    @property
    def latents(self) -> int:
        return self.latents_per_step * (len(self.stage_steps) - 1)

    @property
    def blind(self) -> float:
        if self.blind_share is not None:
            return self.blind_share
        return 0.0 if self.base else 0.95

    @property
    def recipe(self) -> Recipe:
        shared = self.model_dump(include=set(Recipe.model_fields) - {"learning_rate"})
        return Recipe(learning_rate=self.learning_rate or (1e-4 if self.base else 2e-3), **shared)


class MatchedSettings(TrainerSettings):
    """`python -m coconut_eval.matched`. The budget of `steps * batch_size` examples covers all stages."""

    steps: int = Field(2000, ge=10)
    batch_size: int = Field(128, ge=1, le=65_536)
    optimizer: Optimizer = "muon"
    learning_rate: float = Field(4e-3, gt=0)
    pairs: int = Field(256, ge=1, le=4096)

    @property
    def recipe(self) -> Recipe:
        shared = self.model_dump(include=set(Recipe.model_fields))
        return Recipe(weight_decay=0.1, validate_every=100, **shared)
