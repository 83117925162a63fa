"""From a name, path or hub id to a weights file on disk."""

import re
from pathlib import Path
from typing import NamedTuple

from rlt.paths import shipped
from rlt.runs.hub import download

GSM = "connordilgren/gpt2-gsm8k-coconut"
GPT2 = "openai-community/gpt2"

# A folder's weights are the first of these that it holds. Its other files must stand beside the weights.
WEIGHTS = (
    "coconut/model.safetensors",
    "coconut/pytorch_model.bin",
    "model.safetensors",
    "pytorch_model.bin",
    "checkpoint_*",
)
SIDE_FILES = ("model.json", "config.json", "tokenizer*.json", "vocab.json", "merges.txt", "added_tokens.json")


class Published(NamedTuple):
    """What a public checkpoint's card says and its files do not."""

    weights: str
    latents: int


PUBLISHED = {
    GSM: Published("checkpoint_33", 6),
    "ModalityDance/latent-tts-coconut": Published("model.safetensors", 6),
    "UdeSA/coconut-0.2B-gsm8k-aug": Published("coconut/pytorch_model.bin", 6),
    "internlm/SIM_COT-GPT2-Coconut": Published("checkpoint_28", 10),
}


def locate(source: str | Path) -> tuple[Path, int | None]:
    """The weights file, and the number of latents if `source` is a published checkpoint.

    The names `small` and `gsm` come first, then a path that exists, then `owner/name` or `owner/name/file`.
    """
    if source == "small":
        return shipped("checkpoints") / "coconut_small" / "model.safetensors", None
    name = GSM if source == "gsm" else str(source)
    path = Path(name).expanduser()
    if path.is_file():
        return path, None
    if path.is_dir():
        if found := _weights_in(path, WEIGHTS):
            return found, None
        raise ValueError(f"The folder {name} holds none of {', '.join(WEIGHTS)}. Name the weights file itself.")
    hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:/(.+))?", name)
    if not hub or isinstance(source, Path):
        raise ValueError(f"There is no checkpoint {name!r}: give small, gsm, a file, a folder or a hub id.")
    repository, file = hub.groups()
    published = PUBLISHED.get(repository)
    file = file or (published.weights if published else None)
    patterns = [file] if file else sorted(WEIGHTS, key=lambda pattern: "/" in pattern)  # the usual ones first
    for pattern in patterns:  # one at a time, so that no second copy of the weights is downloaded
        beside = [str(Path(pattern).with_name(side).as_posix()) for side in SIDE_FILES]
        if found := _weights_in(download(repository, [pattern, *beside]), (pattern,)):
            return found, published.latents if published and file == published.weights else None
    raise ValueError(f"The hub repository {repository} holds none of {', '.join(patterns)}.")


def _weights_in(folder: Path, patterns: tuple[str, ...]) -> Path | None:
    for pattern in patterns:
        found = sorted(path for path in folder.glob(pattern) if path.is_file())
        if len(found) > 1:
            raise ValueError(f"There are several checkpoints: {', '.join(path.name for path in found)}. Name one.")
        if found:
            return found[0]
    return None
