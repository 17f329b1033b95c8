"""Git LFS pointers, which a clone holds in place of files that it has not fetched."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from diskreplay.errors import UsageError
from diskreplay.formats.job import Job

_START = b"version https://git-lfs"
_POINTER_BYTES, _SEARCHED = 1024, 20_000


@contextmanager
def explained(source: Path, job: Job) -> Iterator[None]:
    """A pointer matters only if the import fails or skips episodes, so it is sought only then."""
    try:
        yield
    except UsageError as error:
        if not (found := _describe(source)):
            raise
        has_advice = source.is_dir() and "--" in str(error)
        raise UsageError(f"{found}. As it is, {error}" if has_advice else found) from error
    if job.skipped and (found := _describe(source)):
        job.note(found)


def _describe(source: Path) -> str:
    files = [source, source.with_suffix(".json")] if source.is_file() else source.rglob("*")
    if not (pointers := sorted(filter(_is_pointer, islice(files, _SEARCHED)))):
        return ""
    more = f", as are {len(pointers) - 1:,} more" * (len(pointers) > 1)
    return (
        f"{pointers[0]} is a Git LFS pointer in place of the file{more}; "
        "run `git lfs pull` in the repository to fetch the data"
    )


def _is_pointer(path: Path) -> bool:
    with suppress(OSError):
        is_small = path.is_file() and path.stat().st_size < _POINTER_BYTES
        return is_small and path.read_bytes().startswith(_START)
    return False
