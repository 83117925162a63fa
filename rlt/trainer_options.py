"""The arguments of Lightning's Trainer that a command takes as `+trainer.NAME=`, and why it refuses the others."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError


class Accepted(BaseModel):
    """Only what the user gives is passed on, so no default here is ever read."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    # The weights stay in float32 under each of these, as the experiments need them.
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true"
    accumulate_grad_batches: int = Field(1, ge=1, le=4096)
    gradient_clip_val: float = Field(1, ge=0)
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    num_nodes: int = Field(1, ge=1, le=4096)
    sync_batchnorm: bool = False
    deterministic: bool | Literal["warn"] = False
    detect_anomaly: bool = False
    profiler: Literal["simple", "advanced"] = "simple"
    log_every_n_steps: int = Field(1, ge=1)
    enable_progress_bar: bool = True
    enable_model_summary: bool = False


REFUSED = {
    "the schedule sets the length of a training; use training.max_steps, steps or stage_steps": (
        *("max_steps", "min_steps", "max_epochs", "min_epochs", "limit_train_batches", "overfit_batches"),
        "fast_dev_run",
    ),
    "a result may not depend on the clock; stop the command when you like, and run it again to resume": ("max_time",),
    "validation drives the curriculum and the gate; use validate_every": (
        *("val_check_interval", "check_val_every_n_epoch", "limit_val_batches", "num_sanity_val_steps"),
    ),
    "the options device and processes choose the hardware": ("accelerator", "devices", "strategy"),
    "the option logger chooses the logger": ("logger",),
    "a run saves into its own folder; use out and keep_every": (
        "default_root_dir",
        "enable_checkpointing",
    ),
    "it lets cuDNN choose its kernels anew in each process, so a resume would not be exact": ("benchmark",),
    "it takes Python objects; use a Trainer of your own": ("callbacks", "plugins"),
}


def checked(options: dict[str, Any]) -> dict[str, Any]:
    for name in options:
        for reason, names in REFUSED.items():
            if name in names:
                raise ValueError(f"{name} is refused, because {reason}")
        if name not in Accepted.model_fields:
            raise ValueError(f"{name} is not among the arguments that we pass on: {', '.join(Accepted.model_fields)}")
    try:
        return Accepted(**options).model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{problem['loc'][0]}={problem['input']!r:.80}: {problem['msg']}") from None
