"""What must stay on disk: all that the newest commit or a checkpoint lists."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay.backends.backend import Backend
from diskreplay.errors import UsageError
from diskreplay.native.sparse import runs_in
from diskreplay.storage.array import row_types
from diskreplay.storage.labels import LABELS
from diskreplay.storage.pages import PAGES, file_key
from diskreplay.store import zarr_metadata
from diskreplay.store.state import State

_LONGEST_SKIP = 2**12  # A stray file with a huge number must not use up the numbers.


def checkpoint_entry(state: State, number: int, base: int, metadata: Any) -> dict[str, Any]:
    """A checkpoint of `state`, which commit `number` holds."""
    return {
        "commit": number,
        "base": base,
        "segments": runs_in(np.flatnonzero(state.index.segments.all())),
        "steps": len(state.index),
        "time": time.time(),
        "metadata": metadata,
    }


def known_checkpoint(checkpoints: Mapping[str, Any], name: Any) -> str:
    if not isinstance(name, str) or name not in checkpoints:
        names = ", ".join(map(repr, checkpoints)) or "none"
        raise UsageError(f"there is no checkpoint {name!r} (the store has {names})")
    return name


def pinned_segments(state: State) -> set[int]:
    listed = state.catalog.segments.numbers()
    return set(listed[state.pins.segments(listed)].tolist())


def chain_of(entry: dict[str, Any]) -> range:
    return range(entry["base"], entry["commit"] + 1)


def unneeded_commits(state: State, numbers: Iterable[int], base: int) -> list[int]:
    """Those that are older than the newest snapshot, and in no checkpoint's chain."""
    return sorted(n for n in numbers if n < base and not state.pins.holds_commit(n))


def unneeded_segments(state: State) -> list[int]:
    listed = state.catalog.segments.numbers()
    counts = np.append(state.index.segments.all(), np.int32(0))
    dead = listed[counts.take(listed, mode="clip") == 0]
    return dead[~state.pins.segments(dead)].tolist() if len(dead) else []


def unneeded_files(state: State, numbers: Iterable[str]) -> list[str]:
    """Those of some retired page files that no checkpoint's commit listed."""
    return [n for n in numbers if not state.pins.names_commit_in(range(*state.retired[n][:2]))]


def retire_files(state: State, review: bool) -> list[str]:
    """Retire the page files that the next commit drops. Returns the keys of those that can go with
    it, which with `review` includes any that were retired earlier."""
    released, state.shelf.released = state.shelf.released, []
    for file in released:
        state.retire(file, died=state.number + 1)
    unneeded = unneeded_files(state, state.retired if review else [str(f.number) for f in released])
    for number in unneeded:
        del state.retired[number]
    return [file_key(int(number)) for number in unneeded]


def sweep_orphans(backend: Backend, state: State) -> None:
    """Delete the objects that no commit lists, which a killed writer leaves."""
    orphans = pass_over_orphans(backend, state)
    if orphans and not zarr_metadata.is_current(backend, state):
        zarr_metadata.mark_stale(backend)
    backend.delete(orphans)


def pass_over_orphans(backend: Backend, state: State) -> list[str]:
    """The keys of unlisted shards, labels and page files. Their numbers will not be used again."""
    catalog, orphans = state.catalog, []
    len(catalog.ledger)  # Reads its pages together.
    list(catalog.segments.values())

    def pass_over(key: str, counter: str, number: int) -> None:
        orphans.append(key)
        unused = catalog.next_shard.get(counter, 0)
        catalog.next_shard[counter] = max(unused, min(number + 1, unused + _LONGEST_SKIP))

    for home, field in catalog.stored_fields(state.schema).items():
        paths = list(row_types(home, field))
        for path in paths:
            for key in backend.list(path):
                match = re.fullmatch(r"/c\.([0-9]{1,15})(\.0)*", key.removeprefix(path))
                if match and not catalog.has_shard(path, int(match[1])):
                    pass_over(key, path if path in paths[1:] else "", int(match[1]))
    for key, number in numbered(backend, LABELS).items():
        if number not in catalog.segments:
            pass_over(key, "", number)
    needed = {file.number for file in (*state.page_files(), *state.shelf.released)}
    for key, number in numbered(backend, PAGES).items():
        if number not in needed:
            orphans.append(key)
            state.next_file = max(state.next_file, min(number + 1, state.next_file + _LONGEST_SKIP))
    return orphans


def numbered(backend: Backend, folder: str) -> dict[str, int]:
    names = {key: key.removeprefix(folder + "/") for key in backend.list(folder)}
    return {key: int(name) for key, name in names.items() if re.fullmatch("[0-9]{12}", name)}
