"""What made a run: command, versions, device and hashes, with nothing that points into a user's home."""

import hashlib
import json
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rlt
from rlt.runs.files import Row

# The keys in these groups are the user's, so Hydra needs `++` to set them.
OPEN_GROUPS = ("task.options.", "keep.", "extra_arms.", "arms.", "study.")
LIBRARIES = ("torch", "lightning", "transformers", "numpy", "numba", "scikit-learn", "scipy")


def digest(value: Any) -> str:
    """SHA-256 of a JSON value or an array."""
    if isinstance(value, np.ndarray):
        return hashlib.sha256(f"{value.shape}{value.dtype}".encode() + value.tobytes()).hexdigest()
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def without_home(value: Any) -> Any:
    """A JSON value with `~` wherever a path starts with the home folder."""
    home = json.dumps(str(Path.home()))[1:-1]
    if len(home) < 2:  # some containers set it to "/"
        return value
    return json.loads(re.sub(rf"(?<![\w/.~-]){re.escape(home)}(?![\w.-])", "~", json.dumps(value)))


def overrides(config: Row, prefix: str = "") -> list[str]:
    """A config as the overrides that give it, whatever the presets are."""
    found = []
    for key, value in config.items():
        if isinstance(value, dict):
            found += overrides(value, f"{prefix}{key}.")
        else:
            force = "++" * prefix.startswith(OPEN_GROUPS)
            found.append(f"{force}{prefix}{key}={_literal(value)}")
    return found


def _literal(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and re.fullmatch(r"(?i)(?!(null|true|false|inf|nan)$)[a-z_][a-z0-9_./-]*", value):
        return value
    return json.dumps(value, ensure_ascii=False).replace("${", r"\${")


def describe_device(name: str) -> str:
    """The device in words. One that is not there is refused."""
    device = torch.device(name)
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.get_num_threads()} threads)"
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={name}, but torch finds {torch.cuda.device_count()} CUDA devices here")
    return f"{name} ({torch.cuda.get_device_name(device)})"


def versions() -> dict[str, str]:
    ours = {"rlt-lab": rlt.__version__, "python": platform.python_version()}
    return ours | {name: metadata.version(name) for name in LIBRARIES}
