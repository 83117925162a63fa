"""Settings as the words of a command line, in Hydra's grammar. Nothing here loads torch."""

import json
import re
from typing import Any

# Text that Hydra reads as text without any quotes.
BARE_WORD = re.compile(r"(?i)(?!(null|true|false|inf|nan)$)[a-z_][a-z0-9_./-]*")

# The keys in these groups are the user's, so Hydra needs `++` to set them.
OPEN_GROUPS = ("task.options.", "model.options.", "keep.", "extra_arms.", "arms.", "study.", "trainer.")


def overrides(config: dict[str, Any], prefix: str = "") -> list[str]:
    """A config as the overrides that give it, whatever the presets are."""
    found = []
    for key, value in config.items():
        if isinstance(value, dict):
            found += overrides(value, f"{prefix}{key}.")
        else:
            force = "++" if prefix.startswith(OPEN_GROUPS) else ""
            found.append(f"{force}{prefix}{key}={literal(value)}")
    return found


def literal(value: Any) -> str:
    """A value in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{literal(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    return value if BARE_WORD.fullmatch(value) else _quoted(value)


def _quoted(text: str) -> str:
    """A backslash stands for itself, as in a Windows path. So it is doubled only before what it could escape."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # an interpolation
    text = re.sub(r'(\\*)"', r'\1\1\\"', text)  # a quotation mark
    text = re.sub(r"(\\+)\Z", r"\1\1", text)  # the closing one
    return f'"{text}"'
