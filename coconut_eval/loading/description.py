"""What the small files say about some weights: those beside them, and those of their base."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import GPT2Tokenizer

from coconut_eval import families
from coconut_eval.families import gpt2
from coconut_eval.latent.tokens import END_OF_TEXT, START, Vocabulary
from coconut_eval.loading import sources
from rlt.runs.files import Row, read_json, require_format

TOKEN_FILES = ("tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class Description:
    name: str  # for messages
    record: Row  # our own model.json, if there is one
    config: dict[str, Any]
    folders: tuple[Path, ...]  # the checkpoint's, and then any base's

    @property
    def is_gpt2(self) -> bool:
        return families.base_for(self.config, self.name) is families.GPT2

    def vocabulary(self, kind: type[Vocabulary], rows: int) -> Vocabulary:
        """For a checkpoint that embeds so many tokens."""
        tokenizer = self.tokenizer(rows - len(kind.ADDED))
        known = tokenizer.get_vocab_size()
        if tokenizer.token_to_id(START) is None:
            if rows == known + len(kind.ADDED):
                tokenizer.add_tokens(list(kind.ADDED))
            elif rows in (known, self.config.get("vocab_size")):
                raise ValueError(
                    f"{self.name} has no {START} in its tokenizer, and its {rows} embeddings are not those {known} "
                    f"tokens and {kind.FAMILY}'s three. It may be a plain language model, or of stage 0."
                )
        if tokenizer.get_vocab_size() != rows:
            raise ValueError(
                f"{self.name} embeds {rows} tokens, but its tokenizer has {known}, to which {kind.FAMILY} adds three "
                "unless it has them. Is base= the model that it was trained from?"
            )
        return kind(tokenizer, self.end_of_text())

    def tokenizer(self, base_rows: int) -> Tokenizer:
        """One that names the latent tokens; or else the base's, the checkpoint's own, or GPT-2's if that fits."""
        found = [tokenizer for tokenizer in map(_tokenizer, self.folders) if tokenizer]
        if found:
            return next((one for one in found if one.token_to_id(START) is not None), found[-1])
        if self.is_gpt2 and base_rows == gpt2.VOCABULARY and (usual := _tokenizer(sources.base_folder(sources.GPT2))):
            return usual
        raise ValueError(
            f"{self.name} has no tokenizer, and its base's vocabulary of {base_rows} is not GPT-2's. Pass "
            "base=FOLDER_OR_HUB_ID, with a tokenizer.json in it."
        )

    def end_of_text(self) -> str:
        """The tokenizer's own, on which the original code trains. A model's config may list several."""
        files = (folder / name for folder in self.folders for name in TOKEN_FILES)
        for named in (self.record, *map(_object_in, files)):
            if token := named.get("eos_token"):
                return token.get("content", "") if isinstance(token, dict) else str(token)
        if not self.is_gpt2:
            raise ValueError(f"{self.name} has no {TOKEN_FILES[0]} with an eos_token, so no answer would end.")
        return END_OF_TEXT


def describe(folder: Path, name: str, base: str | Path | None = None, heads: int | None = None) -> Description:
    """Refuses a base that we cannot run, and files that contradict each other."""
    record = _record(folder)
    config = dict(record["architecture"]) if record else _object_in(folder / "config.json")
    folders = [folder]
    if base is not None:
        folders.append(sources.base_folder(base))
        if not (of_base := _object_in(folders[-1] / "config.json")):
            raise ValueError(f"base={base} has no config.json.")
        of_base.setdefault("model_type", "gpt2")
        for key in ("model_type", *families.base_for(of_base, f"base={base}").fields):
            if key in config and config[key] != of_base.get(key, config[key]):
                raise ValueError(f"{name} records {key}={config[key]}, but base={base} has {of_base[key]}.")
        if not record and "model_type" not in config:
            config = of_base | config
    key = "n_head" if families.base_for(config, name) is families.GPT2 else "num_attention_heads"
    if heads is not None and config.setdefault(key, heads) != heads:
        raise ValueError(f"{name} records {config[key]} attention heads, not heads={heads}.")
    return Description(name, record, config, tuple(folders))


def _record(folder: Path) -> Row:
    path = folder / "model.json"
    if not path.exists():
        return {}
    record = read_json(path)
    require_format(record, path)
    if record.get("model") != "coconut" or not record.keys() >= {"latents", "architecture", "weights", "training"}:
        raise ValueError(f"{path} does not describe a Coconut.")
    return record


def _object_in(path: Path) -> dict[str, Any]:
    """Empty if the file is, as some published configs are, or if there is none."""
    content = read_json(path) if path.exists() and path.read_bytes().strip() else {}
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a model's config.")
    return content


def _tokenizer(folder: Path) -> Tokenizer | None:
    try:
        if (folder / "tokenizer.json").exists():
            return Tokenizer.from_file(str(folder / "tokenizer.json"))
        # Qwen has a vocab.json too, but splits text by another rule.
        if (folder / "vocab.json").exists() and _object_in(folder / "config.json").get("model_type", "gpt2") == "gpt2":
            return GPT2Tokenizer.from_pretrained(folder, local_files_only=True).backend_tokenizer
    except Exception as error:  # tokenizers raises the bare class
        raise ValueError(f"The tokenizer in {folder} is damaged: {error}") from error
    return None
