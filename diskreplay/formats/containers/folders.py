"""Finding a dataset's files in a folder, in order of their numbers."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.formats.names import EPISODE_NAME
from diskreplay.multi.discovery import natural_order


def by_number(name: Any) -> list[Any]:
    """A sort key that puts episode_2 before episode_10."""
    return natural_order(str(name))[0]


def files_in(folder: Path, *patterns: str) -> list[Path]:
    """Matching files in order of number, without hidden ones such as macOS leaves."""
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted((p for p in found if p.is_file() and p.name[0] != "."), key=by_number)


def files_with(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Those in a folder, or else in its folders such as `episode_3`."""
    found = [path for path in files_in(folder, "*.*") if path.suffix.lower() in suffixes]
    return found or [
        path
        for path in files_in(folder, "*[0-9]/*.*")
        if path.suffix.lower() in suffixes and EPISODE_NAME.fullmatch(path.parent.name)
    ]


def parts_of(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files of a dataset that is one file or a folder of them."""
    if not (found := files_with(path, suffixes) if path.is_dir() else [path]):
        raise UsageError(f"{path} has no {' or '.join(suffixes)} file")
    return found


def is_series(files: Collection[Path]) -> bool:
    """Whether they are several, and their names differ only in numbers."""
    return len(files) > 1 and len({re.sub(r"\d+", "0", file.name) for file in files}) == 1
