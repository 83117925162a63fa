"""The options of the `rlt` commands, with their defaults and limits. Presets are in `configs/`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlt.settings import Count, Recipe, RunSettings, Settings, Share

LONGEST = 16_384  # tokens in a program; attention makes time grow with its square
MOST_PROGRAMS = 1_000_000

Length = Annotated[int, Field(ge=1, le=LONGEST)]
Lengths = Annotated[tuple[Length, ...], Field(min_length=1), AfterValidator(lambda v: tuple(sorted(set(v))))]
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
    feedback_interval: int = Field(1, ge=0)  # 1: every token (RLT-1); more: chunks (RLT-2); 0: never (RLT-0)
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
    max_steps: Count = 3000
    supervise: Literal["final", "prefixes"] = "final"
    warmup: int = Field(0, ge=0)
    validation_programs: Programs = 512
    gate: Share = 0.99  # the validation accuracy to reach
    gate_needs_full_length: bool = True
    anneal: int = Field(0, ge=0)  # steps after the gate is first met, over which the rate falls to zero


class TrainSettings(RunSettings):
    plugin: str | None = None
    task: TaskChoice = TaskChoice()
    model: Architecture = Architecture()
    curriculum: Curriculum = Curriculum()
    training: TrainingRecipe = TrainingRecipe()
    lengths: Lengths | None = None  # none: 1/2, 1, 2, 4 and 8 times the longest training length
    programs: Programs = 1024
