"""A model's tokenizer and chat template, from its files."""

from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from huginn_eval.loading.sources import Source
from rlt.engine.prompters import Prompter, Tokenized


def depth_prompter(source: Source, chat: bool, system: str | None = None) -> Prompter:
    if not (source.folder / "tokenizer.json").is_file():
        raise ValueError(f"{source.name} has no tokenizer.json, which the experiments need to read prompts")
    if chat:
        from transformers import PreTrainedTokenizerFast

        return _from_transformers(PreTrainedTokenizerFast.from_pretrained(source.folder), source, chat, system)
    try:
        return Tokenized(Tokenizer.from_file(str(source.folder / "tokenizer.json")))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"tokenizer.json of {source.name} cannot be read: {error}") from error


def decoder_prompter(source: Source, chat: bool, system: str | None = None) -> Prompter:
    from transformers import AutoTokenizer

    # Without one of these, transformers builds an empty tokenizer and says nothing.
    if not any((source.folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise ValueError(f"{source.name} has no tokenizer.json, which the experiments need to read prompts")
    return _from_transformers(
        AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False), source, chat, system
    )


def _from_transformers(tokenizer: Any, source: Source, chat: bool, system: str | None) -> Prompter:
    if chat and not tokenizer.chat_template:
        raise ValueError(f"chat=true needs a chat template, and {source.name} has none")

    def as_turn(text: str) -> str:
        turns = [{"role": "user", "content": text}]
        if system is not None:
            turns.insert(0, {"role": "system", "content": system})
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, enable_thinking=False)

    if system is not None:
        try:
            is_shown = system.strip() in as_turn("")
        except TemplateError:
            is_shown = False
        if not is_shown:
            raise ValueError(f"the chat template of {source.name} takes no system prompt; put it in each prompt")

    return Tokenized(tokenizer.backend_tokenizer, as_turn if chat else None)
