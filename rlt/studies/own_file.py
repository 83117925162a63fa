"""Reading a user's study file. Nothing here loads torch."""

import re
from pathlib import Path

import yaml

from rlt.options import STUDIES
from rlt.runs.files import Row, read_text

MOST_BYTES = 10**6


def read_study(path: Path) -> Row:
    """The file's keys are those of `Study`, which checks them later. Without a `name`, the study has the file's."""
    if not path.is_file():
        raise ValueError(f"study={path} is not a file")
    try:
        plan = yaml.safe_load(read_text(path, MOST_BYTES))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(plan, dict) or not isinstance(plan.get("conditions"), dict):
        raise ValueError(f"{path} needs `conditions:`, and under it a name and `commands:` for each")
    name = str(plan.get("name", path.stem))
    if name in STUDIES:
        raise ValueError(f"{path} has the name of our {name} study; give it another with `name:`")
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError(f"{name!r} cannot name a folder; give {path} a `name:` of letters, digits, _ and -")
    return plan | {"name": name, "conditions": {str(key): one for key, one in plan["conditions"].items()}}
