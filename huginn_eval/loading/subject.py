"""From `model=` to a `Looped` model, with all that can be refused refused before any weight is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.families import family_of
from huginn_eval.loading import checkpoint
from huginn_eval.loading.sources import Source, locate
from huginn_eval.loading.tokens import decoder_prompter, depth_prompter
from huginn_eval.settings import MAX_RECURRENCES, DampedLoop, EvalSettings
from rlt.engine.looped import Channel, Looped
from rlt.engine.prompters import Prompter


@dataclass(frozen=True)
class Candidate:
    """A model whose weights are not yet read."""

    name: str
    source: Source
    is_decoder: bool
    channels: Mapping[str, Channel]
    prompter: Prompter
    max_tokens: int | None
    read_weights: Callable[[], Looped]

    def load(self) -> Looped:
        model = self.read_weights()
        model.prompter = self.prompter
        return model


def candidates(settings: EvalSettings) -> list[Candidate]:
    """The model, then its control if there is one. `loop` applies to the first decoder of the two."""
    found: list[Candidate] = []
    for source in filter(None, (settings.model, settings.control)):
        loop = DampedLoop() if any(one.is_decoder for one in found) else settings.loop
        found.append(_candidate(locate(source), settings, loop, taken=[one.name for one in found]))
    if settings.loop != DampedLoop() and not any(one.is_decoder for one in found):
        raise ValueError("loop repeats the layers of a decoder; a looped model's depth is set by recurrences=")
    if settings.recurrences and all(one.is_decoder for one in found):
        raise ValueError("recurrences is a looped model's depth; a decoder is looped by loop.repeats=")
    return found


def _candidate(source: Source, settings: EvalSettings, loop: DampedLoop, taken: list[str]) -> Candidate:
    family = family_of(source.read_json("config.json"))
    dtype, device = checkpoint.resolve_dtype(settings.dtype), torch.device(settings.device)
    name = source.name if family or loop.repeats == 1 else f"{source.name} looped {loop.repeats} times"
    name = f"{name} (control)" if name in taken else name
    if family:
        skeleton = checkpoint.inspect(source, dtype, device)
        recurrences = settings.recurrences or min(skeleton.architecture.recurrences, MAX_RECURRENCES)
        empty = LoopedDepth(skeleton, recurrences)
        with_tokenizer = locate(skeleton.TOKENIZERS[source.name]) if source.name in skeleton.TOKENIZERS else source
        prompter = depth_prompter(with_tokenizer, settings.as_chat, settings.system)

        def read_family() -> Looped:
            model = checkpoint.load(source, dtype, device, settings.check_code)
            return LoopedDepth(model, recurrences, bidirectional=model.prefix_lm)

        return Candidate(name, source, False, empty.channels, prompter, empty.max_tokens, read_family)

    from huginn_eval.families import decoder  # transformers takes seconds to import

    context = decoder.inspect(source, loop, dtype, device)
    prompter = decoder_prompter(source, settings.as_chat, settings.system)

    def read_decoder() -> Looped:
        return decoder.load(source, loop, dtype, device)

    return Candidate(name, source, True, decoder.Decoder.channels, prompter, context, read_decoder)
