"""Datasets at fsspec URLs. Readers and writers work on a copy in a temporary folder."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from diskreplay import transaction
from diskreplay.base.scratch import temporary_folder
from diskreplay.base.urls import Secrets, absolute_url, shown_url
from diskreplay.errors import Error, StorageError, UsageError
from diskreplay.formats.job import Job

Options = Mapping[str, Any] | None
# What a file of Minari or RLDS needs from its folder.
_COMPANIONS = ("metadata.json", "features.json", "dataset_info.json")
# A reader knows a dataset by one of these, so they go up last.
_LANDMARKS = ("meta/info.json", "data/metadata.json", "meta/episode_ends/", ".zgroup")
_UNWANTED = {".git", ".cache"}


@contextmanager
def fetched(source: Any, options: Options, job: Job) -> Iterator[Path]:
    """The source as a local path. Messages name the URL, not the copy."""
    if "://" not in (url := absolute_url(source)):
        yield Path(url)
        return
    with temporary_folder() as folder:
        with _requests("read", url, options):
            files, root = _connect(url, options)
            path = Path(folder, PurePosixPath(root.partition("?")[0]).name or "dataset")
            _download(files, _listing(files, root, path, url), url, str(folder))
        job.aliases[str(path)] = shown_url(url)
        try:
            yield path
        except UsageError as error:
            raise type(error)(job.as_given(str(error))) from None


@contextmanager
def new_dataset(dest: Any, options: Options) -> Iterator[Path]:
    """Where to write a file or a folder, which becomes `dest` if all goes well."""
    if "://" not in (url := absolute_url(dest)):
        with transaction.new_path(Path(url)) as path:
            yield path
        return
    with _requests("write", url, options):
        files, root = _connect(url, options)
        _require_free(files, root, url)
    with temporary_folder() as folder:
        yield (path := Path(folder, PurePosixPath(root).name or "dataset"))
        with _requests("write", url, options):
            _require_free(files, root, url)
            _upload(files, path, root)


def _connect(url: str, options: Options) -> tuple[Any, str]:
    import fsspec

    fresh = {"skip_instance_cache": True, "use_listings_cache": False}
    files, root = fsspec.url_to_fs(url, **{**(options or {}), **fresh})
    return files, root.rstrip("/")


def _listing(files: Any, root: str, path: Path, url: str) -> dict[str, tuple[Path, int]]:
    """Each remote file, with the place of its copy and its size."""
    with suppress(FileNotFoundError):
        if (about := files.info(root))["type"] == "file":
            found = {root: (path, about.get("size") or 0)}
            needs_folder = path.name == "main_data.hdf5" or ".tfrecord-" in path.name
            names = [f"{path.stem}.json"] if path.suffix in (".h5", ".hdf5") else []
            for name in _COMPANIONS if needs_folder else names:
                if files.isfile(beside := f"{root.rpartition('/')[0]}/{name}"):
                    found[beside] = path.with_name(name), 0
            return found
    found = {}
    for key, about in files.find(root, detail=True).items():
        parts = key.removeprefix(root).lstrip("/").split("/")
        if ".." in parts or not key.startswith(root):
            raise UsageError(f"{shown_url(url)} lists a file outside itself")
        if parts[-1] and not _UNWANTED.intersection(parts):
            found[key] = path.joinpath(*parts), about.get("size") or 0
    if not found:
        raise UsageError(f"there is no file or folder {shown_url(url)}")
    return found


def _download(files: Any, wanted: Mapping[str, tuple[Path, int]], url: str, folder: str) -> None:
    size, free = sum(size for _, size in wanted.values()), shutil.disk_usage(folder).free
    if size > free:
        raise UsageError(
            f"{shown_url(url)} takes {size / 1e9:,.1f} GB, and the temporary folder has "
            f"{free / 1e9:,.1f} GB free; set TMPDIR to a folder on a larger disk"
        )
    for key, (path, _) in wanted.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.get_file(key, str(path))


def _require_free(files: Any, root: str, url: str) -> None:
    if files.isfile(root) or (files.exists(root) and files.find(root)):
        raise UsageError(f"{shown_url(url)} already exists; remove it, or choose another name")


def _upload(files: Any, path: Path, root: str) -> None:
    own = [path] if path.is_file() else sorted(filter(os.path.isfile, path.rglob("*")))
    names = [file.as_posix().removeprefix(path.as_posix()) for file in own]
    sent = []
    try:
        for name in sorted(names, key=lambda name: name[1:].startswith(_LANDMARKS)):
            sent.append(root + name)
            if not files.async_impl:  # Buckets have no folders, and would make a bucket instead.
                files.makedirs(sent[-1].rpartition("/")[0], exist_ok=True)
            files.put_file(f"{path}{name}", sent[-1])
    except BaseException:
        for key in reversed(sent):
            with suppress(Exception):
                files.rm_file(key)
        raise


@contextmanager
def _requests(verb: str, url: str, options: Options) -> Iterator[None]:
    """Errors are made anew, as a library's own may hold credentials."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = Secrets(url, options or {}).hide(f"{type(error).__name__}: {error}")
        message = f"could not {verb} {shown_url(url)}: {reason}"
        if isinstance(error, ImportError | ValueError | TypeError):
            raise UsageError(message) from None
        raise StorageError(getattr(error, "errno", None) or errno.EIO, message) from None
