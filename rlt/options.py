"""The options of the `rlt` commands, with their defaults and limits. Presets are in `configs/`."""

from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlt.settings import GATE, LARGEST, Count, Narrowed, Recipe, RunSettings, Settings, Share, TrainerSettings

LONGEST = 16_384  # tokens in a program; attention makes time grow with its square
MOST_PROGRAMS = 1_000_000
MOST_BATCH_TOKENS = 2**21  # the default model keeps 25 KB for each token's backward pass

FILE_OPTIONS = (
    "data",
    "validation",
    "test",
    "tokenizer",
    "held_out",
    "validation_first",
    "context",
    "calibrate",
    "training.short_first",
)
SAMPLER_OPTIONS = ("task.options", "curriculum", "lengths", "training.supervise", "training.gate_needs_full_length")
FILE_TASKS = {  # with the options that each leaves unread
    "examples": (
        *SAMPLER_OPTIONS,
        "validation_first",
        "context",
        "calibrate",
        "programs",
        "training.validation_programs",
    ),
    "text": (*SAMPLER_OPTIONS, "training.gate", "training.short_first"),
}


def _sorted_lengths(lengths: tuple[int, ...]) -> tuple[int, ...]:
    if not lengths:
        raise ValueError("give at least one length")
    return tuple(sorted(set(lengths)))


Length = Annotated[int, Field(ge=1, le=LONGEST)]
Lengths = Annotated[tuple[Length, ...], AfterValidator(_sorted_lengths)]
Programs = Annotated[int, Field(ge=1, le=MOST_PROGRAMS)]
Attention = Literal["softmax", "latest"]  # latest: stick-breaking, which reads the newest entry that matches
Files = str | Annotated[tuple[str, ...], Field(min_length=1)] | None


def file_names(files: Files) -> tuple[str, ...]:
    return (files,) if isinstance(files, str) else files or ()


class Architecture(Settings):
    """The default is the study's RLT. Other models read only the fields that they have a use for."""

    kind: str = Field("rlt", pattern=r"^[\w-]+$")  # rlt, gru, transformer, or the name of a plugin's model
    width: int = Field(64, ge=2, le=4096)
    heads: Count = 4
    mlp_width: int | None = Field(None, ge=1, le=32_768)  # none: 2.5 times the width
    encoder_depth: int = Field(2, ge=1, le=64)  # also the depth of a control
    decoder_depth: int = Field(2, ge=1, le=64)
    tied: bool = True
    window: Count = 4  # positions that decoder self-attention sees, its own included
    feedback_scale: float = Field(1.0, gt=0)
    feedback_interval: int = Field(
        1, ge=0, le=LARGEST
    )  # 1: every token (RLT-1); more: chunks (RLT-2); 0: never (RLT-0)
    encoder_window: Count | None = None  # none: the whole prefix
    memory_window: Count | None = None  # none: the whole prefix
    memory_attention: Attention = "softmax"
    window_attention: Attention = "softmax"
    separators: tuple[Annotated[int, Field(ge=0)], ...] = ()  # symbols, by number, from which places are counted
    dropout: float = Field(0.0, ge=0, lt=1)
    options: dict[str, Any] = Field(default_factory=dict)  # for the constructor of a plugin's model

    @property
    def hidden(self) -> int:
        return self.mlp_width or self.width * 5 // 2

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        self.require_fit(self.kind)
        return self

    def require_fit(self, kind: str) -> None:
        """The rules of one of our models. They hold for its subclasses too, whose kind has another name."""
        if kind in ("rlt", "transformer") and self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads of even width")
        if kind in ("gru", "transformer") and self.separators:
            raise ValueError(f"separators is an option of the RLT, which a {kind} would ignore")
        if kind == "rlt" and self.separators and self.width < 16:
            raise ValueError(f"separators needs a width of at least 16 to hold the code of a place, not {self.width}")
        if kind == "rlt" and self.tied and self.encoder_depth != self.decoder_depth:
            raise ValueError("tied cores need equal encoder_depth and decoder_depth; or set model.tied=false")


class TaskChoice(Settings):
    name: str = "register"
    options: dict[str, Any] = Field(default_factory=dict)


class Curriculum(Settings):
    """Each batch has one length, uniform from `shortest` to a maximum that grows when validation passes."""

    name: str = "short_to_long"
    shortest: Length = 1
    start: Length | None = 2  # none: the full length from the first step
    longest: Length = 16
    growth: float = Field(1.5, gt=1)
    promote_at: Share = 0.95

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not self.shortest <= (self.start or self.longest) <= self.longest:
            raise ValueError("lengths must be in the order shortest <= start <= longest")
        return self


class TrainingRecipe(Recipe):
    validate_every: Count = 25
    max_steps: Count = 1500
    supervise: Literal["final", "prefixes"] = "final"
    warmup: int = Field(0, ge=0)
    validation_programs: Programs = 512
    gate: Share = 0.99  # the validation accuracy to reach
    gate_needs_full_length: bool = True
    anneal: int = Field(75, ge=0)  # steps after the gate is first met, over which the rate falls to zero
    short_first: int = Field(0, ge=0)  # for a file of examples: steps over which its longer inputs are let in


class HeldOut(Settings):
    """The shares of `data` that a split takes, where it has no file of its own."""

    validation: float = Field(0.1, gt=0, lt=0.5)
    test: float = Field(0.1, gt=0, lt=0.5)


class TrainSettings(TrainerSettings):
    plugin: str | None = None
    task: TaskChoice = TaskChoice()
    model: Architecture = Architecture()
    curriculum: Curriculum = Curriculum()
    training: TrainingRecipe = TrainingRecipe()
    lengths: Lengths | None = None  # none: 1/2, 1, 2, 4 and 8 times the longest training length
    programs: Programs = 1024
    data: Files = None  # this and the rest are for the tasks that read files
    validation: Files = None  # none: held out of `data`
    test: Files = None
    tokenizer: str | None = None
    held_out: HeldOut = HeldOut()
    validation_first: bool = False  # hold the validation out of a text's start, and not from just before the test
    context: Length = 128  # the tokens in a window of text
    calibrate: bool = False  # after a training on text, scale the logits to the least validation loss

    @property
    def recipe(self) -> TrainingRecipe:
        return self.training

    @property
    def files(self) -> dict[str, tuple[str, ...]]:
        """By split, for those that have any."""
        given = {"training": self.data, "validation": self.validation, "test": self.test}
        return {split: file_names(names) for split, names in given.items() if names}

    @model_validator(mode="after")
    def _batch_fits(self) -> Self:
        if (tokens := self.training.batch_size * self.curriculum.longest) > MOST_BATCH_TOKENS:
            raise ValueError(f"batch_size times longest is {tokens:,} tokens; the limit is {MOST_BATCH_TOKENS:,}")
        return self

    @model_validator(mode="after")
    def _sums_are_supervised_whole(self) -> Self:
        if self.task.name == "addition" and self.training.supervise == "final":
            raise ValueError("task=addition needs training.supervise=prefixes, or only its last carry would be taught")
        return self

    @model_validator(mode="after")
    def _options_suit_the_task(self) -> Self:
        """An option that the task never reads would seem to have had an effect."""
        name = self.task.name
        if name in FILE_TASKS and not self.data:
            raise ValueError(f"task={name} needs a file to train on, as data=FILE")
        if self.validation_first and self.validation:
            raise ValueError("validation_first holds the validation out of data=, so it cannot go with validation=")
        if self.calibrate and self.model.kind not in ("rlt", "gru", "transformer"):
            raise ValueError(f"calibrate scales the head of our own models, and cannot find that of {self.model.kind}")
        for option in FILE_TASKS.get(name, FILE_OPTIONS):
            if attrgetter(option)(self) != attrgetter(option)(TrainSettings.model_construct()):
                hint = f"; train on a file with task={' or task='.join(FILE_TASKS)}" if name not in FILE_TASKS else ""
                raise ValueError(f"task={name} has no use for the option {option}{hint}")
        return self


class ExperimentSettings(RunSettings):
    plugin: str | None = None
    checkpoint: str = "register"
    check_code: bool = True  # false: load a checkpoint even if this code computes something else with it


class EvaluateSettings(ExperimentSettings):
    lengths: Lengths | None = None  # none: 8, 16, 32, 64 and 128, or the nearest that the task has
    programs: Programs = 1024
    keep: dict[Literal["encoder_kv", "encoder_memory"], Count] = Field(default_factory=dict)  # newest entries


class Arm(Narrowed):
    """The channels or activations that an arm replaces at the site, and what it puts there."""

    channels: tuple[str, ...]
    source: Literal["donor", "same_register", "mean", "noise", "zero"] = "donor"

    @property
    def narrowing(self) -> dict[str, tuple]:
        return {axis: chosen for axis in Narrowed.model_fields if (chosen := getattr(self, axis))}


class InterveneSettings(ExperimentSettings):
    lengths: Lengths | None = None  # none: 8, 16 and 32, or the nearest that the task has
    pairs: Annotated[int, Field(ge=1, le=100_000)] = 512
    step: Length | None = None  # tokens read before the swap; none: the midpoint
    arms: tuple[str, ...] | None = None  # none: each of the study's arms that the model has channels for
    extra_arms: dict[str, Arm] = Field(default_factory=dict)
    held_out: bool = False  # use the pairs of the matched study, on which its Coconut and Huginn are tested
    controls: bool = True  # same-register donors, the mean and noise, at the middle length
    sweep: bool = True  # every channel at every position, at the middle length
    sweep_pairs: Annotated[int, Field(ge=1, le=10_000)] = 128
    gate: Share = GATE  # below this accuracy at a length, no conclusion is drawn there


class FormingSettings(ExperimentSettings):
    length: Length | None = None  # none: 16, or the nearest that the task has
    pairs: Annotated[int, Field(ge=1, le=100_000)] = 256
    step: Length | None = None  # tokens read before the swap; none: the midpoint
    arms: tuple[str, ...] | None = None  # none: each channel alone
    gate: Share = GATE  # below this accuracy of the last model, no conclusion is drawn


class ProbeSettings(ExperimentSettings):
    length: Annotated[int, Field(ge=2, le=256)] | None = None  # none: 16, or the nearest that the task has
    channels: tuple[str, ...] | None = None  # none: all that the model has
    fit_programs: Annotated[int, Field(ge=16, le=20_000)] = 1024
    programs: Annotated[int, Field(ge=16, le=20_000)] = 512
    lens_programs: Annotated[int, Field(ge=0, le=4096)] = 128  # 0: no lenses
    ranks: tuple[Count, ...] = (1, 2, 3, 4, 8)  # of the subspaces to search; empty: no search
    subspace_steps: Count = 100
    gate: Share = GATE


class TraceSettings(ExperimentSettings):
    program: str | None = None  # none: a test program of length 16
    step: Length | None = None  # the value is written after this many tokens; none: the midpoint
    value: str | None = None  # none: any value but the true one
    channel: str = "output_state"
    gate: Share = GATE


class PatchSettings(ExperimentSettings):
    length: Annotated[int, Field(ge=1, le=64)] | None = None  # none: 16, or the nearest that the task has
    pairs: Annotated[int, Field(ge=1, le=10_000)] = 256  # in the test split
    gate: Share = GATE


class SwapTextSettings(ExperimentSettings):
    checkpoint: str = "shakespeare"
    data: Files = None  # the training's own files, of which only the test split is used; or other text
    length: Annotated[int, Field(ge=3, le=LONGEST)] | None = None  # of a passage; none: the training's context
    step: Length | None = None  # tokens read before the swap; none: the midpoint
    pairs: Annotated[int, Field(ge=4, le=100_000)] = 512  # at most
    arms: tuple[str, ...] | None = None  # none: each channel alone, and the study's joint arms
    extra_arms: dict[str, Arm] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _suits_text(self) -> Self:
        if not self.data:
            raise ValueError("rlt.swap_text needs a text to measure on, as data=FILE")
        if any(arm.source == "same_register" for arm in self.extra_arms.values()):
            raise ValueError("a text has no register, so an arm's source cannot be same_register")
        return self


STUDIES = ("register", "lookup", "generalization", "controls", "matched", "text")
FolderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_-]*$", max_length=100)]


class Condition(Settings):
    """Commands to run for each seed, as `module overrides`. Later ones get the first one's checkpoint."""

    task: str = "register"
    model: str = "rlt"  # with the task, it labels the rows of our own studies
    commands: tuple[Annotated[str, Field(pattern=r"\S")], ...] = Field(min_length=1)
    seeds: Count | None = None  # at most this many of the study's


class Study(Settings):
    name: FolderName = "register"  # any but one of STUDIES is a user's own
    seeds: Annotated[int, Field(ge=1, le=1000)] = 3  # counted from `seed`
    only: tuple[str, ...] = ()  # the conditions to run; empty: all
    extra: dict[str, str] = Field(default_factory=dict)  # more overrides, by module with `_` for `.`
    search: dict[FolderName, str] = Field(default_factory=dict)  # recipes by name: overrides of each first command
    search_seed: int = Field(100, ge=0, lt=2**32)  # on which they are tried
    conditions: dict[FolderName, Condition] = Field(default_factory=dict)


class StudySettings(RunSettings):
    study: Study = Study()
    data: Files = None  # for each of the study's commands that takes this option
    jobs: Count | None = None  # runs side by side; none: one for each core, or one on a GPU


class ReportSettings(Settings):
    run: str | None = None
    logger: Literal["wandb", "none"] = "none"
    pdf: bool = False  # also write each figure as a PDF
    analyses: dict[str, str] = Field(default_factory=dict)
