"""One file for each family. Which one a checkpoint belongs to is read from its config, which never names code."""

import pkgutil
from importlib.util import find_spec
from typing import TYPE_CHECKING

from huginn_eval.depth.architecture import Config

if TYPE_CHECKING:
    from huginn_eval.depth.model import DepthModel

CLASSES = {
    "huginn": "Huginn",
    "hrm_text": "HrmText",
    "ouro": "Ouro",
    "parcae": "Parcae",
    "recurrent_llama": "RecurrentLlama",
}


def family_of(config: Config) -> str | None:
    """The depth family that a config claims; None for any other model, which may be a plain decoder."""
    model_type = config.get("model_type")
    if model_type == "huginn_raven":  # the retrofits keep Huginn's type
        return "huginn" if config.get("qk_bias") else "recurrent_llama"
    if config.get("_class_name") == "ParcaeConfig" or model_type == "parcae":
        return "parcae"
    return model_type if model_type in ("ouro", "hrm_text") else None


def model_class(family: str) -> "type[DepthModel]":
    """Imported only now, since transformers takes seconds."""
    if family == "hrm_text" and not find_spec("transformers.models.hrm_text"):
        raise ValueError(
            "HRM-Text is built of modules that the installed transformers is too old to have; "
            "run pip install --upgrade transformers"
        )
    return pkgutil.resolve_name(f"{__name__}.{family}:{CLASSES[family]}")
