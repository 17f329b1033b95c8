"""The checks on what a dataset reads, and on how it reads it."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import diskreplay as dr
from diskreplay.reading.source import Result, Source


def readable(source: Any) -> Any:
    """Open an address, or commit a writer's steps: a forked worker sees only what is committed."""
    if isinstance(source, str | os.PathLike):
        return dr.open(source, "r")
    if not isinstance(source, Source):
        raise dr.UsageError(
            "a dataset reads a path, a buffer, a view, or the result of open_many or mix, "
            f"not {type(source).__name__}"
        )
    source.flush()
    return source


def checked_options(
    owner: str, call: Callable[..., Any], options: Mapping[str, Any], without: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Refuse now what would otherwise fail inside a worker."""
    known = [name for name in list(inspect.signature(call).parameters)[1:] if name not in without]
    for name in options:
        if name not in known:
            raise dr.UsageError(f"{owner} does not take {name!r} here, only {', '.join(known)}")
    return dict(options)


def read_unchanged(read: Callable[[], Result]) -> Result:
    """Read steps that a dataset listed when it was made."""
    try:
        return read()
    except KeyError as error:
        raise dr.UsageError(
            f"{error.args[0]}, as the store has changed since this dataset was made; read a "
            "checkpoint, or use IterableReplayDataset, which follows changes"
        ) from None
