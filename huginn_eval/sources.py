"""Where a model's files are: a shipped name, a folder or a hub id. Small files come before large ones."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huginn_eval.architecture import refuse_look_alike
from rlt.paths import shipped
from rlt.runs.hub import download

HUB_NAMES = {"huginn": "tomg-group-umd/huginn-0125", "qwen": "Qwen/Qwen3-0.6B"}
SMALL = shipped("checkpoints") / "huginn_small"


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
            isinstance(shard, str) and Path(shard).name == shard for shard in index.values()
        ):
            raise ValueError(f"the index of {self.name} has no weight_map of tensor names to file names")
        return index

    def fetch(self) -> list[Path]:
        """The weight files, downloaded if need be."""
        index = self.index()
        names = sorted(set(index.values())) if index else ["model.safetensors"]
        if self.hub_id and not all((self.folder / name).is_file() for name in names):
            download(self.hub_id, names, revision=self.folder.name)  # a snapshot is named by its commit
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise ValueError(f"{self.name} lacks {', '.join(missing)}; weights are read from safetensors only")
        return [self.folder / name for name in names]


def locate(source: str | Path) -> Source:
    """Find `small`, `huginn`, `qwen`, a folder or a hub id, without downloading weights."""
    if source == "small":
        return Source("small", SMALL)
    name = HUB_NAMES.get(source, source) if isinstance(source, str) else str(source)
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Source(folder.resolve().name, folder)
    if isinstance(source, Path) or folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ValueError(f"model {name!r} is not small, huginn, qwen, a folder or a hub id (owner/name)")
    refuse_look_alike(name)
    return Source(name, download(name, ["*.json", "*.txt", "*.model", "*.jinja"]), name)
