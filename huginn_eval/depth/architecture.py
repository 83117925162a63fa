"""A family's sizes, read from and written to its released `config.json`. A config of other maths is refused."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

Config = Mapping[str, Any]

MOST_BLOCKS = 256  # in one stack


class Architecture(BaseModel):
    """A family gives each field the key of its released config as an alias."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, allow_inf_nan=False)

    FAMILY: ClassVar[str]
    # Choices that the released config spells out. Any other value is other maths, and an absent one counts as off.
    FIXED: ClassVar[Config] = {}

    width: PositiveInt
    heads: PositiveInt
    vocabulary: PositiveInt
    context: PositiveInt
    recurrences: PositiveInt  # by default

    @property
    def state_sigma(self) -> float | None:
        """That of the random initial state, in a family that has one."""
        return None

    @classmethod
    def differences(cls, config: Config) -> list[str]:
        """The ways in which a config describes other maths than the family's."""
        return unlike(config, cls.FIXED)

    @classmethod
    def from_config(cls, config: Config, source: str) -> Self:
        if differences := cls.differences(config):
            raise ValueError(
                f"{source} looks like {cls.FAMILY} but has other maths: {'; '.join(differences)}. "
                "It is not implemented, so no result would be valid."
            )
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "its sizes"
            fault = first["msg"].removeprefix("Value error, ")
            raise ValueError(f"config.json of {source} does not describe {cls.FAMILY}: {where}: {fault}") from error

    def to_config(self) -> dict[str, Any]:
        """The released layout's `config.json`, without the entry that points to remote code."""
        return {**self.FIXED, **self.model_dump(by_alias=True)}


def unlike(config: Config, expected: Config) -> list[str]:
    """False, 0 and null all switch a thing off."""
    return [
        f"{key} is {config.get(key)!r}, not {value!r}"
        for key, value in expected.items()
        if (config.get(key) or None) != (value or None)
    ]


def require_whole_heads(width: int, heads: int, key_value_heads: int | None = None) -> None:
    """`width` is that of all the heads together. RoPE turns their features in pairs."""
    if width % (2 * heads):
        raise ValueError(f"width {width} does not split into {heads} heads of even width")
    if heads % (key_value_heads or heads):
        raise ValueError(f"{heads} heads cannot share {key_value_heads} heads of keys and values")
