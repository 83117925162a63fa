"""Where a model's files are: a shipped name, a folder or a hub id. Small files come before large ones."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlt.paths import shipped
from rlt.runs.hub import download, peek
from rlt.runs.tensor_files import PICKLE, Shapes

HUB_NAMES = {
    "huginn": "tomg-group-umd/huginn-0125",
    "ouro": "ByteDance/Ouro-1.4B",
    "recurrent_llama": "smcleish/Recurrent-Llama-3.2-train-recurrence-32",
    "parcae": "SandyResearch/parcae-140m",
    "hrm_text": "sapientinc/HRM-Text-1B",
    "qwen": "Qwen/Qwen3-0.6B",
}
SMALL = shipped("checkpoints") / "huginn_small"
SHIPPED = {"small": SMALL, "ouro_small": shipped("checkpoints") / "ouro_small"}
SAFETENSORS = ("model.safetensors",)


@dataclass(frozen=True)
class Source:
    """A model's folder. For a hub model it holds the small files; `fetch` adds the weights."""

    name: str  # for reports, so never a path
    folder: Path
    hub_id: str | None = None

    def read_json(self, filename: str) -> dict[str, Any]:
        path = self.folder / filename
        if not path.is_file():
            raise ValueError(f"{self.name} has no {filename}")
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{filename} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{filename} of {self.name} does not hold a JSON object")
        return content

    def index(self) -> dict[str, str] | None:
        """The shard that holds each tensor, or None where one file holds them all."""
        if not (self.folder / "model.safetensors.index.json").is_file():
            return None
        index = self.read_json("model.safetensors.index.json").get("weight_map")
        if not isinstance(index, dict) or not all(
            isinstance(shard, str) and Path(shard).name == shard and not shard.endswith(PICKLE)
            for shard in index.values()
        ):
            raise ValueError(f"the index of {self.name} has no weight_map of tensor names to safetensors files")
        return index

    def is_fetched(self, single: Sequence[str]) -> bool:
        return any(self._has(names) for names in self._choices(single))

    def fetch(self, single: Sequence[str] = SAFETENSORS) -> list[Path]:
        """The weight files, downloaded if need be: the index's shards, or else the first of `single` that exists."""
        choices = self._choices(single)
        for names in choices:
            if self.hub_id and not self.is_fetched(single):
                download(self.hub_id, names, revision=self.folder.name)  # a snapshot is named by its commit
            if self._has(names):
                return [self.folder / name for name in names]
        missing = ", ".join(name for name in choices[0] if not self._has([name]))
        hint = "" if missing.endswith(PICKLE) else "; its weights are read from safetensors only"
        raise ValueError(f"{self.name} lacks {missing}{hint}")

    def peek(self, single: Sequence[str]) -> Shapes | None:
        """What a hub model's one weight file holds, without downloading it; None if the hub serves no part of it."""
        assert self.hub_id
        return next(filter(None, (peek(self.hub_id, name, self.folder.name) for name in single)), None)

    def _choices(self, single: Sequence[str]) -> list[list[str]]:
        index = self.index()
        return [sorted(set(index.values()))] if index else [[name] for name in single]

    def _has(self, names: Sequence[str]) -> bool:
        return all((self.folder / name).is_file() for name in names)


def locate(source: str | Path) -> Source:
    """Find a name, a folder or a hub id, without downloading weights."""
    if isinstance(source, str) and source in SHIPPED:
        return Source(source, SHIPPED[source])
    name = HUB_NAMES.get(source, source) if isinstance(source, str) else str(source)
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Source(folder.resolve().name, folder)
    if isinstance(source, Path) or folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ValueError(f"model {name!r} is not {', '.join(SHIPPED | HUB_NAMES)}, a folder or a hub id (owner/name)")
    return Source(name, download(name, ["*.json", "*.txt", "*.model", "*.jinja"]), name)
