"""The formats by name, and telling which one a path holds."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from diskreplay.errors import Error, UsageError
from diskreplay.formats.containers.folders import by_number
from diskreplay.formats.datasets import (
    csvs,
    d4rl,
    diffusion_policy,
    dreamer,
    minari,
    minari_export,
    npz,
    parquet,
    rlds,
    rllib,
    robomimic,
    robomimic_export,
)
from diskreplay.formats.datasets.lerobot import reader as lerobot
from diskreplay.formats.datasets.lerobot import versions, writer
from diskreplay.store.overview import is_store_folder

# A reader has `matches(path)` and `read(path, job)`. The more particular ones come first.
READERS: dict[str, Any] = {
    "minari": minari,
    "lerobot": lerobot,
    "rlds": rlds,
    "zarr": diffusion_policy,
    "dreamer": dreamer,
    "robomimic": robomimic,
    "hdf5": d4rl,
    "npz": npz,
    "rllib": rllib,
    "parquet": parquet,
    "csv": csvs,
}
# A writer takes `(episodes, fields, path, job)`, and returns the fields that it wrote.
WRITERS: dict[str, Any] = {
    "minari": minari_export.write,
    "hdf5": d4rl.write,
    "zarr": diffusion_policy.write,
    "lerobot": partial(writer.write, versions.V3),
    "lerobot-v2.1": partial(writer.write, versions.V21),
    "parquet": parquet.write,
    "npz": npz.write,
    "robomimic": robomimic_export.write,
}
_OTHER_NAMES = {
    "d4rl": "hdf5",
    "diffusion_policy": "zarr",
    "umi": "zarr",
    "dreamerv3": "dreamer",
    "tsv": "csv",
    "lerobot_v2.1": "lerobot",  # Only when reading, where the version is detected.
}
# Given one of these, a folder's files are one dataset whatever their names.
_OF_FOLDERS = ("hdf5", "robomimic", "npz", "csv")
_SEARCH_DEPTH, _SEARCH_ENTRIES, _LISTED = 5, 2000, 8


def format_name(given: Any, known: dict[str, Any]) -> str:
    name = str(given).lower().replace("-", "_")
    name = next((each for each in known if each.replace("-", "_") == name), name)
    if (name := _OTHER_NAMES.get(name, name)) not in known:
        raise UsageError(f"the format must be one of {', '.join(known)}, not {given!r}")
    return name


def locate(path: Path, format: str | None) -> tuple[Path, str]:
    """The dataset at a path, or the only one in the folders under it, and its format."""
    if not (path.is_file() or path.is_dir()):
        raise UsageError(f"there is no file or folder {path}")
    if is_store_folder(path):
        raise UsageError(f"{path} is a diskreplay store already; see `diskreplay copy` and `merge`")
    found = _found(path, format)
    if len(found) > 1:
        kinds = {name if place.parent == path and place.is_file() else "" for place, name in found}
        kind = kinds.pop() if len(kinds) == 1 else ""
        if kind in _OF_FOLDERS and format:
            return path, format
        listing = ", ".join(
            f"{place.relative_to(path)} ({name})" for place, name in found[:_LISTED]
        )
        more = " and more" * (len(found) > _LISTED)
        way = f"; if they are parts of one, pass --format {kind}" * (kind in _OF_FOLDERS)
        raise UsageError(f"{path} holds several datasets; name one of: {listing}{more}{way}")
    if not found and not format:
        raise UsageError(f"{path} is not a dataset in any of these formats: {', '.join(READERS)}")
    return found[0] if found else (path, str(format))


@contextmanager
def blamed_on(path: Path, format: str) -> Iterator[None]:
    """Whatever a malformed file makes a library raise becomes a refusal that names the file."""
    try:
        yield
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        is_key = isinstance(error, KeyError)
        cause = f"{error} is missing" if is_key else str(error) or type(error).__name__
        raise UsageError(f"{path} cannot be read as {format}: {cause[:400]}") from error


def _found(path: Path, format: str | None) -> list[tuple[Path, str]]:
    """CSV files lie beside all kinds of data, so they count only where there is nothing else."""
    for formats in [[format]] if format else ([name for name in READERS if name != "csv"], ["csv"]):
        if found := list(islice(_search(path, formats), _LISTED + 1)):
            break
    return found


def _search(root: Path, formats: list[str]) -> Iterator[tuple[Path, str]]:
    pending = deque([(root, 0)])
    for _ in range(_SEARCH_ENTRIES):
        if not pending:
            return
        path, depth = pending.popleft()
        if name := next((name for name in formats if _matches(path, name)), None):
            yield path, name
        elif path.is_dir() and depth < _SEARCH_DEPTH and not is_store_folder(path):
            pending.extend(
                (inner, depth + 1) for inner in sorted(path.glob("[!.]*"), key=by_number)
            )
    if pending:
        raise UsageError(f"{root} has too many files to search; name the dataset itself")


def _matches(path: Path, format: str) -> bool:
    with blamed_on(path, format):
        return (path.is_file() or path.is_dir()) and READERS[format].matches(path)
