"""The options of the three commands. Nothing here loads torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlt.mechanism.settings import Options, RoleArm
from rlt.settings import Count, Optimizer, Recipe, RunSettings, Settings, TrainerSettings

Arm = RoleArm  # every arm on a depth family is defined by the roles of its channels

MAX_RECURRENCES = 256
Depth = Annotated[int, Field(ge=1, le=MAX_RECURRENCES)]
Layer = Annotated[int, Field(ge=0)]


class DampedLoop(Settings):
    """Repeat a decoder's layers `[first, last]`, by default the middle four. Once is the plain model."""

    repeats: int = Field(1, ge=1, le=64)
    layers: tuple[Layer, Layer] | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.layers and self.layers[0] > self.layers[1]:
            raise ValueError(f"layers is [first,last], but {self.layers[0]} comes after {self.layers[1]}")
        return self


class EvalSettings(Options, RunSettings):
    """`prompts` may also be `templates` or `register`."""

    model: str = Field("small", min_length=1)
    control: str | None = Field(None, min_length=1)  # a second model, for `lens` and `patch`
    check_code: bool = True  # false: load a model that we trained even if this code computes something else with it
    dtype: Literal["float32", "bfloat16"] = "float32"
    chat: bool = False
    system: str | None = None  # a system prompt, which also makes each prompt a user's turn
    recurrences: Depth | None = None  # by default the checkpoint's own
    loop: DampedLoop = DampedLoop()

    @property
    def as_chat(self) -> bool:
        return self.chat or self.system is not None

    @model_validator(mode="after")
    def _control_is_used(self) -> Self:
        if self.control and self.experiment not in ("all", "lens", "edit", "patch"):
            raise ValueError(f"a control model takes part in lens and patch, not in experiment={self.experiment}")
        return self


class TrainSettings(TrainerSettings, Recipe):
    """A step's depth is `min_recurrences` plus a Poisson draw whose rate is log-normal."""

    family: Literal["huginn", "ouro", "parcae"] = "huginn"
    width: int = Field(64, ge=2, le=2048)
    heads: Count = 4
    mlp_width: int = Field(160, ge=1, le=8192)
    prelude: int = Field(1, ge=1, le=16)
    core: int = Field(2, ge=1, le=16)
    coda: int = Field(1, ge=1, le=16)
    length: int = Field(8, ge=6, le=256)  # operations; shorter programs are too few to hold some out
    steps: int = Field(2000, ge=1, le=10_000_000)
    warmup: int = Field(100, ge=0)
    min_recurrences: Depth = 3
    extra_recurrences: float = Field(2.0, gt=0, le=64)  # their mean
    backprop: Depth = 4  # the last recurrences, through which gradients flow
    recurrences: Depth = 8  # for validation, and the checkpoint's default
    batch_size: int = Field(64, ge=1, le=65_536)
    validate_every: Count = 200

    @property
    def recipe(self) -> Recipe:
        return self

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} does not split into {self.heads} heads of even width")
        return self

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        unused = ("prelude", "coda", "backprop") if self.family == "ouro" else ()
        if given := [name for name in unused if getattr(self, name) != TrainSettings.model_fields[name].default]:
            raise ValueError(f"Ouro has only a core, and gradients through all recurrences, so it takes no {given[0]}")
        return self


class MatchedSettings(TrainSettings):
    """The same trainer at the size of the default RLT. An Ouro has that size with `core=3 mlp_width=136`."""

    family: Literal["huginn", "ouro"] = "huginn"
    optimizer: Optimizer = "muon"
    learning_rate: float = Field(4e-3, gt=0)
    core: int = Field(1, ge=1, le=16)
    mlp_width: int = Field(128, ge=1, le=8192)
    batch_size: int = Field(128, ge=1, le=65_536)
    pairs: int = Field(256, ge=1, le=10_000)
