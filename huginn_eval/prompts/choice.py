"""Which pairs a run uses: the templates, register programs or a user's file."""

from huginn_eval.loading.sources import Source
from huginn_eval.prompts.programs import register_pairs
from huginn_eval.prompts.templates import template_pairs
from huginn_eval.settings import EvalSettings, TrainSettings
from rlt.data.pair_files import read_pairs
from rlt.engine.pairs import HELD_OUT, Pair
from rlt.runs.files import require_format


def choose_pairs(settings: EvalSettings, source: Source) -> list[Pair]:
    """By default, register programs for a model that we trained and the templates for any other."""
    length = _trained_length(source)
    name = settings.prompts or ("register" if length else "templates")
    if name == "templates":
        return template_pairs()
    if name != "register":
        return read_pairs(name)
    counts = {"calibration": HELD_OUT, "validation": HELD_OUT, "test": settings.pairs}
    length = length or TrainSettings().length
    return [pair for split, count in counts.items() for pair in register_pairs(split, count, length, settings.seed)]


def _trained_length(source: Source) -> int | None:
    if not (source.folder / "model.json").is_file():
        return None
    about = source.read_json("model.json")
    require_format(about, source.folder / "model.json")
    if about.get("task") != "register" or not isinstance(about.get("length"), int):
        raise ValueError(f"model.json of {source.name} was not written by python -m huginn_eval.train")
    return about["length"]
