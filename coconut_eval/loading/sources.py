"""From a name, path or hub id to files on disk. A hub model's small files come before its weights."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rlt.paths import shipped
from rlt.runs import hub
from rlt.runs.tensor_files import Shapes

SHIPPED = ("small", "natural")
GSM = "connordilgren/gpt2-gsm8k-coconut"
GPT2 = "openai-community/gpt2"
LLAMA = "meta-llama/Llama-3.2-1B-Instruct"

INDEX, SHARDS = "model.safetensors.index.json", "model-*.safetensors"
# A folder's weights are the first of these that it holds. Its other files must stand beside the weights.
WEIGHTS = (
    "coconut/model.safetensors",
    "coconut/pytorch_model.bin",
    "model.safetensors",
    INDEX,
    "pytorch_model.bin",
    "checkpoint_*",
)
SIDE_FILES = (
    *("model.json", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json"),
)


class Published(NamedTuple):
    """What a public checkpoint's card says and its files do not."""

    weights: str | None  # None: under one of the usual names
    latents: int
    base: str | None = None  # a Coconut on GPT-2 needs none


PUBLISHED = {
    GSM: Published("checkpoint_33", 6),
    "ModalityDance/latent-tts-coconut": Published("model.safetensors", 6),
    "UdeSA/coconut-0.2B-gsm8k-aug": Published("coconut/pytorch_model.bin", 6),
    "internlm/SIM_COT-GPT2-Coconut": Published("checkpoint_28", 10),
    "connordilgren/llama32-1b-gsm8k-coconut": Published("checkpoint_10", 6, LLAMA),
    "zen-E/CODI-gpt2": Published(None, 6, GPT2),
    "zen-E/CODI-llama3.2-1b-Instruct": Published(None, 6, LLAMA),
    "internlm/SIM_COT-LLaMA3-CODI-1B": Published(None, 6, LLAMA),
}


@dataclass(frozen=True)
class Source:
    """A checkpoint whose weights may still be on the hub."""

    path: Path  # the weights; for a hub model, the folder of the small files that are likely to stand beside them
    repository: str | None = None
    patterns: tuple[str, ...] = ()  # for the weights in the repository, in the order in which they are tried
    latents: int | None = None
    base: str | None = None

    def fetch(self) -> Path:
        """The weights file, or the index of its shards."""
        if not self.repository:
            return self.path
        for pattern in self.patterns:  # one at a time, so that no second copy of the weights is downloaded
            if "*" in pattern:
                _require_one(hub.listed(self.repository, pattern))
            if found := _weights_in(hub.download(self.repository, [pattern, *_beside(pattern)]), (pattern,)):
                if found.name == INDEX:
                    hub.download(self.repository, [Path(pattern).with_name(SHARDS).as_posix()])
                return found
        raise ValueError(f"The hub repository {self.repository} holds none of {', '.join(self.patterns)}.")

    def peek(self) -> Shapes | None:
        """The shapes in a file that `fetch` has yet to download, if the hub serves parts of it."""
        is_downloaded = any(list(self.path.glob(Path(pattern).name)) for pattern in self.patterns)
        if not self.repository or is_downloaded:
            return None
        for pattern in self.patterns:
            is_one_file = "*" not in pattern and pattern != INDEX
            if is_one_file and (shapes := hub.peek(self.repository, pattern)):
                return shapes
        return None


def find(source: str | Path) -> Source:
    """Our own names come first, then a path that exists, then `owner/name` or `owner/name/file`."""
    if source in SHIPPED:
        return Source(shipped("checkpoints") / f"coconut_{source}" / "model.safetensors")
    name = GSM if source == "gsm" else str(source)
    path = Path(name).expanduser()
    if path.is_file():
        return Source(path)
    if path.is_dir():
        if found := _weights_in(path, WEIGHTS):
            return Source(found)
        raise ValueError(f"The folder {name} holds none of {', '.join(WEIGHTS)}. Name the weights file itself.")
    hub_id = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:/(.+))?", name)
    if not hub_id or isinstance(source, Path):
        raise ValueError(f"There is no checkpoint {name!r}: give small, natural, gsm, a file, a folder or a hub id.")
    repository, file = hub_id.groups()
    published = PUBLISHED.get(repository)
    file = file or (published.weights if published else None)
    patterns = [file] if file else sorted(WEIGHTS, key=lambda pattern: "/" in pattern)  # the usual ones first
    folder = hub.download(repository, _beside(patterns[0])) / Path(patterns[0]).parent
    latents = published.latents if published and published.weights in (None, file) else None
    return Source(folder, repository, tuple(patterns), latents, published.base if published else None)


def base_folder(base: str | Path) -> Path:
    """Where a base's config and tokenizer are. Its weights are never downloaded."""
    folder = Path(base).expanduser()
    if not folder.is_dir():
        if isinstance(base, Path) or folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", base):
            raise ValueError(f"base={base} is not a folder or a hub id (owner/name).")
        folder = hub.download(base, SIDE_FILES)
    return folder


def _beside(pattern: str) -> list[str]:
    return [Path(pattern).with_name(side).as_posix() for side in SIDE_FILES]


def _require_one(names: list[str]) -> None:
    if len(names) > 1:
        raise ValueError(f"There are several checkpoints: {', '.join(names)}. Name one.")


def _weights_in(folder: Path, patterns: tuple[str, ...]) -> Path | None:
    for pattern in patterns:
        found = sorted(path for path in folder.glob(pattern) if path.is_file())
        _require_one([path.name for path in found])
        if found:
            return found[0]
    return None
