"""The options of the experiments that run on every model. Nothing here loads torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlt.options import Arm
from rlt.settings import GATE, LARGEST, Count, Index, Narrowed, RunSettings, Settings, Share

Experiment = Literal["swap", "injection", "state", "depth", "patch", "probe", "lens", "edit", "subspace", "look"]
ArmName = Annotated[str, Field(pattern=r"^\w{1,40}$")]

CONTROLS = ("identity", "all_channels")


class RoleArm(Narrowed):
    """What enters the loop at the onset. The carried state is written once; the reread injection stays from then on."""

    state: Literal["recipient", "donor", "initial"] = "recipient"
    injection: Literal["recipient", "donor"] = "recipient"
    input: Literal["recipient", "donor"] = "recipient"  # every reread channel, where there are more than the injection
    strength: float = Field(1.0, ge=0, le=100)  # multiplies the injection
    noise: float = Field(0.0, ge=0, le=100)  # added to the state, as a share of each vector's norm


ROLE_ARMS = {
    "injection": RoleArm(injection="donor"),
    "input": RoleArm(input="donor"),
    "state": RoleArm(state="donor"),
    "reset": RoleArm(state="initial"),
}


class LensSettings(Settings):
    jacobian: bool = True  # false: no Jacobian lens, and so no edit
    prompts: int | None = Field(None, ge=2, le=4096)  # for the Jacobians; by default fewer, the wider the model
    skip: int = Field(1, ge=0)  # leading positions left out of the Jacobians
    sites: int = Field(8, ge=1, le=1024)  # evenly spaced candidates for an edit
    strengths: list[Annotated[float, Field(gt=0, le=100)]] = Field([0.25, 0.5, 1.0, 2.0], min_length=1, max_length=32)


class SubspaceSettings(Settings):
    step: Index | None = None  # the step that the state enters; none: chosen on validation
    ranks: tuple[Count, ...] = Field((1, 2, 3, 4, 8), min_length=1)
    descent: Count = 100  # steps of the optimizer, for each rank


class Options(Settings):
    experiment: Literal["all", Experiment] = "all"
    prompts: str | None = Field(None, min_length=1)  # a file of pairs, or a set by name; by default the model's own
    pairs: int = Field(256, ge=1, le=10_000)  # at most, in the test split
    prompt: str | None = Field(None, min_length=1)  # for `look`
    top: int = Field(5, ge=1, le=50)  # tokens that `look` shows in each place
    batch_size: int = Field(64, ge=1, le=4096)
    gate: Share = GATE
    draws: int = Field(4, ge=2, le=64)  # initial states for the noise floor
    attenuation: list[Share] = Field([0.0, 0.25, 0.5, 0.75], max_length=32)
    noise: float = Field(1.0, gt=0, le=100)
    arms: dict[ArmName, RoleArm] = Field({}, max_length=32)  # further arms, by role
    extra_arms: dict[ArmName, Arm] = Field({}, max_length=32)  # further arms, by channel or activation
    by_head: bool | None = None  # whether `patch` also maps heads; none: if it is the only experiment
    position: int | None = Field(
        None, ge=-LARGEST, le=LARGEST
    )  # of the prompt, for probes and subspaces; none: the last
    lens: LensSettings = LensSettings()
    subspace: SubspaceSettings = SubspaceSettings()

    @field_validator("pairs", mode="before")
    @classmethod
    def _is_no_file(cls, pairs: object) -> object:
        if isinstance(pairs, str) and not pairs.isdigit():
            raise ValueError("this is a number of pairs; give a file of pairs as prompts=FILE")
        return pairs

    @model_validator(mode="after")
    def _options_are_used(self) -> Self:
        names = [*CONTROLS, *ROLE_ARMS, "noise", "attenuation", *self.arms, *self.extra_arms]
        if taken := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the arm {taken[0]} is built in or given twice; give yours another name")
        if (self.arms or self.extra_arms) and self.experiment not in ("all", "swap", "injection", "state"):
            raise ValueError(f"arms belong to swap, injection and state, not to experiment={self.experiment}")
        if drawn := [name for name, arm in self.extra_arms.items() if arm.source in ("mean", "same_register")]:
            raise ValueError(f"the source of {drawn[0]} needs programs that a task can draw, as in rlt.intervene")
        if (self.experiment == "look") != (self.prompt is not None):
            raise ValueError("experiment=look and prompt=TEXT go together; a file of pairs is prompts=FILE")
        if self.position is not None and self.experiment not in ("all", "probe", "subspace"):
            raise ValueError(f"position belongs to probe and subspace, not to experiment={self.experiment}")
        if self.experiment == "edit" and not self.lens.jacobian:
            raise ValueError("an edit follows the Jacobian lens, so it cannot have lens.jacobian=false")
        return self


class ExamineSettings(Options, RunSettings):
    """`python -m rlt`."""

    plugin: str | None = None
    model: str = Field("register", min_length=1)  # a `Looped` of the plugin, or a checkpoint of `rlt.train`
    options: dict[str, Any] = Field(default_factory=dict)  # for the constructor of a plugin's model
    check_code: bool = True  # false: load a checkpoint even if this code computes something else with it
