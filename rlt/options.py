"""The options of the `rlt` commands, with their defaults and limits. Presets are in `configs/`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlt.settings import GATE, LARGEST, Count, Narrowed, Recipe, RunSettings, Settings, Share

LONGEST = 16_384  # tokens in a program; attention makes time grow with its square
MOST_PROGRAMS = 1_000_000
MOST_BATCH_TOKENS = 2**21  # the default model keeps 25 KB for each token's backward pass


def _sorted_lengths(lengths: tuple[int, ...]) -> tuple[int, ...]:
    if not lengths:
        raise ValueError("give at least one length")
    return tuple(sorted(set(lengths)))


Length = Annotated[int, Field(ge=1, le=LONGEST)]
Lengths = Annotated[tuple[Length, ...], AfterValidator(_sorted_lengths)]
Programs = Annotated[int, Field(ge=1, le=MOST_PROGRAMS)]


class Architecture(Settings):
    """The default is the study's RLT. The controls read only the fields that they have a use for."""

    kind: Literal["rlt", "gru", "transformer"] = "rlt"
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

    @property
    def hidden(self) -> int:
        return self.mlp_width or self.width * 5 // 2

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.kind != "gru" and self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads of even width")
        if self.kind == "rlt" and self.tied and self.encoder_depth != self.decoder_depth:
            raise ValueError("tied cores need equal encoder_depth and decoder_depth; or set model.tied=false")
        return self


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


class TrainSettings(RunSettings):
    plugin: str | None = None
    task: TaskChoice = TaskChoice()
    model: Architecture = Architecture()
    curriculum: Curriculum = Curriculum()
    training: TrainingRecipe = TrainingRecipe()
    lengths: Lengths | None = None  # none: 1/2, 1, 2, 4 and 8 times the longest training length
    programs: Programs = 1024

    @model_validator(mode="after")
    def _batch_fits(self) -> Self:
        if (tokens := self.training.batch_size * self.curriculum.longest) > MOST_BATCH_TOKENS:
            raise ValueError(f"batch_size times longest is {tokens:,} tokens; the limit is {MOST_BATCH_TOKENS:,}")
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


STUDIES = ("register", "lookup", "generalization", "matched")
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
    conditions: dict[FolderName, Condition] = Field(default_factory=dict)


class StudySettings(RunSettings):
    study: Study = Study()
    jobs: Count | None = None  # runs side by side; none: one for each core, or one on a GPU


class ReportSettings(Settings):
    run: str | None = None
    logger: Literal["wandb", "none"] = "none"
    analyses: dict[str, str] = Field(default_factory=dict)
