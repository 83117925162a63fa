"""Files from the Hugging Face hub."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rlt.runs.tensor_files import Shapes, shapes_from

PEEK_BYTES = 2**16  # asked for at a time


def download(repository: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The hub's cached folder for these files."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HTTPError  # of whichever HTTP client this release of the hub uses

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except (OSError, HTTPError) as error:  # the hub wraps most of its client's errors, but not a proxy's
        raise ValueError(
            f"{repository} is not a path here, and the Hugging Face hub did not serve it ({type(error).__name__}). "
            "Check the name and the connection, or give a downloaded copy's path."
        ) from error


def listed(repository: str, pattern: str) -> list[str]:
    """The names of the files that match, without downloading them; none if the hub will not list them."""
    from huggingface_hub import HfFileSystem
    from huggingface_hub.errors import HTTPError

    with suppress(OSError, HTTPError, ValueError):
        return sorted(Path(path).name for path in HfFileSystem().glob(f"{repository}/{pattern}"))
    return []


def peek(repository: str, filename: str, revision: str = "main") -> Shapes | None:
    """What a file of weights holds, without downloading it; None if the hub serves no part of it."""
    from huggingface_hub import HfFileSystem
    from huggingface_hub.errors import HTTPError

    # Whatever goes wrong here is met again, and reported, when the file is fetched and checked.
    with (
        suppress(OSError, HTTPError, ValueError),
        HfFileSystem().open(f"{repository}@{revision}/{filename}", "rb", block_size=PEEK_BYTES) as stream,
    ):
        return shapes_from(stream, filename)
    return None
