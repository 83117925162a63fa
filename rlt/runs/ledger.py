"""Which files in a run's folder are ours. No other file there is ever overwritten or removed.

The ledger has a line for each file that we write: a checksum and a name. The line comes before the file, so a
kill cannot leave a file of ours unlisted. A file that someone has changed since is theirs.
"""

import os
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

NAME = ".rlt-files"
BLOCK_BYTES = 2**20


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / NAME

    @staticmethod
    def above(path: Path) -> "Ledger | None":
        """The ledger of the nearest run's folder that holds this path."""
        return next((Ledger(folder) for folder in path.parents if (folder / NAME).is_file()), None)

    def is_empty(self) -> bool:
        return not self._lines()

    def foreign(self, paths: Iterable[Path]) -> list[Path]:
        """Those of the paths at which something stands that we did not write."""
        present = [path for path in paths if os.path.lexists(path)]
        lines = set(self._lines()) if present else set()
        return [path for path in present if not _is_file(path) or self._line(path, _blocks(path)) not in lines]

    def require_ours(self, files: dict[Path, bytes]) -> None:
        """Refuse if writing these files would destroy anything of anyone else's."""
        for path in self.foreign(files):
            if not _is_file(path) or path.read_bytes() != files[path]:
                raise ValueError(
                    f"{path} was written or changed by someone else, so it is left as it is. Move it, and run the "
                    "command again; what has been measured is kept"
                )

    def enter(self, path: Path, content: bytes) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"\n{self._line(path, [content])}")

    def ours_in(self, subfolder: Path) -> list[Path]:
        names = {line.partition(" ")[2] for line in self._lines()}
        listed = [self.folder / name for name in sorted(names) if ".." not in Path(name).parts]
        present = [path for path in listed if subfolder in path.parents and os.path.lexists(path)]
        foreign = self.foreign(present)
        return [path for path in present if path not in foreign]

    def clear(self, subfolder: Path) -> None:
        """Remove our files from a subfolder, and the folders that this leaves empty."""
        ours = self.ours_in(subfolder)
        if not ours:
            return
        for path in ours:
            path.unlink()
        folders = {subfolder, *(path.parent for path in ours)}
        for folder in sorted(folders, reverse=True):  # the deepest first
            if not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()

    def _lines(self) -> list[str]:
        return self.path.read_text(encoding="utf-8", errors="replace").splitlines() if self.path.is_file() else []

    def _line(self, path: Path, blocks: Iterable[bytes]) -> str:
        checksum, size = 0, 0
        for block in blocks:
            checksum, size = zlib.crc32(block, checksum), size + len(block)
        return f"{checksum:08x}-{size} {path.relative_to(self.folder).as_posix()}"


def _is_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _blocks(path: Path) -> Iterable[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, BLOCK_BYTES), b"")
