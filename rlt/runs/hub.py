"""Files from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path


def download(repository: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The hub's cached folder for these files."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except OSError as error:  # the hub's HTTP and offline errors are all of this kind
        raise ValueError(
            f"{repository} is not a path here, and the Hugging Face hub did not serve it ({type(error).__name__}). "
            "Check the name and the connection, or give a downloaded copy's path."
        ) from error
