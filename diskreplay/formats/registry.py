"""The formats by name, and telling which one a path holds."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from diskreplay.errors import Error, UsageError
from diskreplay.formats import (
    d4rl,
    diffusion_policy,
    dreamer,
    lerobot,
    lerobot_export,
    minari,
    minari_export,
    npz,
    parquet,
    rlds,
    rllib,
    robomimic,
)
from diskreplay.formats.containers.text import by_number
from diskreplay.store.overview import is_store_folder
from diskreplay.urls import absolute_url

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
}
# A writer has `write(episodes, fields, path, job)`, which returns the fields that it wrote.
WRITERS: dict[str, Any] = {
    "minari": minari_export,
    "hdf5": d4rl,
    "zarr": diffusion_policy,
    "lerobot": lerobot_export,
    "parquet": parquet,
    "npz": npz,
}
_OTHER_NAMES = {"d4rl": "hdf5", "diffusion_policy": "zarr", "umi": "zarr", "dreamerv3": "dreamer"}
_SEARCH_DEPTH, _SEARCH_ENTRIES, _LISTED = 5, 2000, 8


def format_name(given: Any, known: dict[str, Any]) -> str:
    name = str(given).lower().replace("-", "_")
    if (name := _OTHER_NAMES.get(name, name)) not in known:
        raise UsageError(f"the format must be one of {', '.join(known)}, not {given!r}")
    return name


def local_path(given: Any) -> Path:
    if "://" in (url := absolute_url(given)):
        raise UsageError(f"a dataset must be a local path; only the store may be a URL, not {url}")
    return Path(url)


def locate(path: Path, format: str | None) -> tuple[Path, str]:
    """The dataset at a path, or the only one in the folders under it, and its format."""
    if not (path.is_file() or path.is_dir()):
        raise UsageError(f"there is no file or folder {path}")
    if is_store_folder(path):
        raise UsageError(f"{path} is a diskreplay store already; see `diskreplay copy` and `merge`")
    found = list(islice(_search(path, [format] if format else list(READERS)), _LISTED + 1))
    if len(found) > 1:
        listing = ", ".join(
            f"{place.relative_to(path)} ({name})" for place, name in found[:_LISTED]
        )
        more = " and more" * (len(found) > _LISTED)
        raise UsageError(f"{path} holds several datasets; name one of: {listing}{more}")
    if not found and not format:
        raise UsageError(f"{path} is not a dataset in any of these formats: {', '.join(READERS)}")
    return found[0] if found else (path, str(format))


@contextmanager
def blamed_on(path: Path, format: str) -> Iterator[None]:
    """Whatever a malformed file makes a library raise becomes a refusal that names the file."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        is_key = isinstance(error, KeyError)
        cause = f"{error} is missing" if is_key else str(error) or type(error).__name__
        raise UsageError(f"{path} cannot be read as {format}: {cause[:400]}") from error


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
