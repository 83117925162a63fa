"""What every command's settings have in common. Nothing here loads torch, so `--help` stays quick."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

LARGEST = 10**18  # of any count, so that it fits in 64 bits

Count = Annotated[int, Field(ge=1, le=LARGEST)]
Share = Annotated[float, Field(ge=0, le=1)]
Index = Annotated[int, Field(ge=0, le=LARGEST)]

GATE = 0.95  # the share of its clean prompts that any model must solve, for a conclusion to be drawn


class Settings(BaseModel):
    """A frozen group of options that refuses unknown keys and impossible values."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )


class Narrowed(Settings):
    """The part of its sites that an arm changes, counted from 0; by default, all. Position -1 is the last."""

    layers: tuple[Index, ...] | None = Field(None, min_length=1)
    heads: tuple[Index, ...] | None = Field(None, min_length=1)
    positions: tuple[Annotated[int, Field(ge=-LARGEST, le=LARGEST)], ...] | None = Field(None, min_length=1)
    parts: tuple[Literal["keys", "values"], ...] | None = Field(None, min_length=1)


class RunSettings(Settings):
    """The options of every command."""

    seed: int = Field(0, ge=0, lt=2**32)
    out: str | None = Field(None, min_length=1)
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    logger: Literal["wandb", "none"] = "wandb"
    backend: Literal["auto", "plain"] = "auto"  # plain: never use our CPU kernels


class Recipe(Settings):
    """AdamW and the size of a step. With several processes, they share each batch."""

    batch_size: int = Field(128, ge=1, le=65_536)
    learning_rate: float = Field(2e-3, gt=0)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.98)
    weight_decay: float = Field(0.01, ge=0)
    clip: float = Field(1.0, gt=0)
    validate_every: Count = 50
    processes: int = Field(1, ge=1, le=64)
