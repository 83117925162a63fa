"""A Huginn's sizes, read from and written to the released `config.json`, and the look-alikes we refuse."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

MODEL_TYPE = "huginn_raven"

# Choices that the released config spells out. Any other value is other maths.
FIXED: dict[str, Any] = {
    "bias": False,
    "block_class_name": "SandwichBlock",
    "injection_type": "linear",
    "mlp_class_name": "GatedMLP",
    "nonlin_name": "SiLU",
    "norm_class_name": "RMSNorm_llama",
    "qk_bias": True,
    "state_init": "like-init",
    "tie_embeddings": True,
}

LOOK_ALIKES = {
    "smcleish/recurrent-": "a retrofitted Recurrent-* model: it reuses Huginn's class names, "
    "but its blocks have no norm_3 and no qk_bias",
    "ouro": "an Ouro model: its loop has no injection",
    "parcae": "a Parcae model: its loop has a second input path",
}


class Architecture(BaseModel):
    """The sizes of a Huginn. Aliases are the keys of the released config."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, extra="forbid")

    width: PositiveInt = Field(alias="n_embd")
    heads: PositiveInt = Field(alias="n_heads")
    mlp_width: PositiveInt = Field(alias="intermediate_size")
    prelude: PositiveInt = Field(alias="n_layers_in_prelude", le=256)
    core: PositiveInt = Field(alias="n_layers_in_recurrent_block", le=256)
    coda: PositiveInt = Field(alias="n_layers_in_coda", le=256)
    vocabulary: PositiveInt = Field(alias="padded_vocab_size")
    context: PositiveInt = Field(alias="block_size")
    recurrences: PositiveInt = Field(alias="mean_recurrence")
    rope_base: PositiveFloat = 50_000
    norm_eps: PositiveFloat = 1e-6

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} does not split into {self.heads} heads of even width")
        return self

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @classmethod
    def from_config(cls, config: dict[str, Any], source: str) -> Self:
        """Read a released `config.json`, refusing one that describes other maths."""
        if config.get("model_type") != MODEL_TYPE:
            raise ValueError(f"{source} has model_type {config.get('model_type')!r}, not {MODEL_TYPE!r}")
        expected = FIXED | {"num_key_value_heads": config.get("n_heads")}
        differences = [
            f"{key} is {config[key]!r}, not {value!r}"
            for key, value in expected.items()
            if config.get(key, value) != value
        ]
        if differences:
            raise ValueError(
                f"{source} looks like Huginn but has other maths, as the Recurrent-* models do: "
                f"{'; '.join(differences)}. It is not implemented."
            )
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        return cls.model_validate({key: config[key] for key in keys if key in config})

    def to_config(self) -> dict[str, Any]:
        """The released layout's `config.json`, without the entry that points to remote code."""
        return {
            "model_type": MODEL_TYPE,
            "architectures": ["RavenForCausalLM"],
            **FIXED,
            **self.model_dump(by_alias=True),
            "vocab_size": self.vocabulary,
            "num_key_value_heads": self.heads,
            "head_dim": self.head_width,
            "n_layers": self.prelude + self.core + self.coda,
        }


def refuse_look_alike(name: str) -> None:
    """Refuse a looped model that we do not implement, given its hub id or its `model_type`."""
    lowered = name.lower()
    for prefix, reason in LOOK_ALIKES.items():
        if lowered.startswith(prefix) or lowered.rpartition("/")[2].split("-")[0] == prefix:
            raise ValueError(f"{name} is {reason}. It is not implemented, so no result would be valid.")
