"""What every command's settings have in common. Nothing here loads torch, so `--help` stays quick."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from rlt import trainer_options

LARGEST = 10**18  # of any count, so that it fits in 64 bits

Count = Annotated[int, Field(ge=1, le=LARGEST)]
Share = Annotated[float, Field(ge=0, le=1)]
Index = Annotated[int, Field(ge=0, le=LARGEST)]
Optimizer = Literal["adamw", "muon"]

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
    logger: Literal["wandb", "csv", "none"] = "wandb"
    backend: Literal["auto", "plain"] = "auto"  # plain: never use our CPU kernels


class Recipe(Settings):
    """The optimizer and the size of a step. With several processes, they share each batch."""

    optimizer: Optimizer = "adamw"
    batch_size: int = Field(128, ge=1, le=65_536)
    learning_rate: float = Field(2e-3, gt=0)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.98)
    weight_decay: float = Field(0.01, ge=0)
    clip: float = Field(1.0, gt=0)
    validate_every: Count = 50
    processes: int = Field(1, ge=1, le=64)  # on each node
    keep_every: Count | None = None  # steps between the models that a training keeps; none: only the last


class TrainerSettings(RunSettings):
    """The options of every command that trains. `+trainer.NAME=VALUE` is an argument of Lightning's Trainer."""

    trainer: dict[str, Any] = Field(default_factory=dict)

    @property
    def recipe(self) -> Recipe:
        raise NotImplementedError

    @property
    def nodes(self) -> int:
        return self.trainer.get("num_nodes", 1)

    @property
    def rows_per_step(self) -> int:
        return self.recipe.batch_size * self.trainer.get("accumulate_grad_batches", 1)

    def hyperparameters(self) -> dict[str, Any]:
        """For a Lightning checkpoint: plain data, without the run's place or a file of code."""
        return self.model_dump(mode="json", exclude={"out", "logger", "device", "plugin"})

    def require_no_trainer(self) -> None:
        """Where the Trainer is the user's own, these options would have no effect."""
        unused = {
            "trainer": self.trainer,
            "device": self.device != "cpu",
            "processes": self.recipe.processes > 1,
            "keep_every": self.recipe.keep_every,
            "out": self.out,
            "logger": self.logger == "csv",
        }
        if given := [name for name, is_given in unused.items() if is_given]:
            raise ValueError(f"the option {given[0]} is for our command's Trainer; set it on your own Trainer instead")
        if self.backend == "plain":
            raise ValueError("the option backend is for our commands; call your Trainer inside `with rlt.plain():`")

    @field_validator("trainer")
    @classmethod
    def _keeps_our_promises(cls, options: dict[str, Any]) -> dict[str, Any]:
        return trainer_options.checked(options)

    @model_validator(mode="after")
    def _suits_the_recipe(self) -> Self:
        recipe = self.recipe
        if recipe.batch_size % (processes := recipe.processes * self.nodes):
            raise ValueError(f"a batch of {recipe.batch_size} does not divide among {processes} processes")
        if "gradient_clip_val" in self.trainer and recipe.clip != Recipe().clip:
            raise ValueError("trainer.gradient_clip_val takes the place of clip, so give only one of them")
        if self.trainer.get("precision") == "16-mixed" and self.device == "cpu":
            raise ValueError("trainer.precision=16-mixed needs a GPU; a CPU takes bf16-mixed")
        if "log_every_n_steps" in self.trainer and self.logger != "csv":
            raise ValueError("trainer.log_every_n_steps goes with logger=csv; W&B gets a point at each validation")
        return self
