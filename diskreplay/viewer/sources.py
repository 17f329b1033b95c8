"""Opening what is to be watched, and reading it in pieces of bounded size."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

import diskreplay as dr
from diskreplay.batch import Array
from diskreplay.multi.discovery import addresses, find_stores
from diskreplay.schema.field import Field, item_bytes
from diskreplay.urls import shown_url

PIECE_BYTES = 16 * 2**20
PIECE_STEPS = 2**17
_CACHE = "128MB"

Options = Mapping[str, Any] | None


def open_stores(stores: Any, storage_options: Options) -> Any:
    """A reader. A glob or a folder is a set even while it holds one store, as more may come."""
    named = addresses(stores)
    if len(named) == 1 and find_stores(named, storage_options) == named:
        return dr.open(named[0], "r", cache=_CACHE, storage_options=storage_options)
    return dr.open_many(named, refresh_every=None, cache=_CACHE, storage_options=storage_options)


def title_of(stores: Any) -> str:
    """The addresses as they were given, less any credentials."""
    given = [stores] if isinstance(stores, str | bytes | os.PathLike) else list(stores)
    first = shown_url(os.fsdecode(given[0]))
    return first if len(given) == 1 else f"{first} and {len(given) - 1} more"


def short_names(urls: Iterable[str]) -> dict[str, str]:
    """Each address without the folders that all of them share."""
    paths = {url: shown_url(url).split("/") for url in urls}
    levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {url: "/".join(parts[shared:]) for url, parts in paths.items()}


def steps_of(source: Any, episode_id: int) -> Array:
    """The ids of an episode's live steps. Reads no step data."""
    return source.episodes.get(episode_id, fields=[]).ids


def read(source: Any, name: str, ids: Array) -> Array:
    return source.get(ids, fields=[name])[name]


def steps_in(size: int, field: Field) -> int:
    """How many steps of a field fit in `size` bytes."""
    return min(max(size // max(item_bytes(field), 1), 1), PIECE_STEPS)


def pieces(ids: Array, field: Field) -> Iterator[Array]:
    size = steps_in(PIECE_BYTES, field)
    return (ids[start : start + size] for start in range(0, len(ids), size))
