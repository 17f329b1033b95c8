"""What must stay on disk: all that the newest commit or a checkpoint lists."""

import re
import time
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from diskreplay.backends.backend import Backend
from diskreplay.errors import UsageError
from diskreplay.storage.array import row_types
from diskreplay.storage.labels import LABELS
from diskreplay.store import zarr_metadata
from diskreplay.store.state import State

BEFORE_REWIND = "before-rewind"

_LONGEST_SKIP = 2**12  # A stray file with a huge number must not use up the numbers.


def checkpoint_entry(state: State, number: int, base: int, metadata: Any) -> dict[str, Any]:
    """A checkpoint of `state`, which commit `number` holds."""
    runs = groupby(enumerate(state.live_segments()), lambda pair: pair[1] - pair[0])
    members = [[number for _, number in run] for _, run in runs]
    return {
        "commit": number,
        "base": base,
        "segments": [[run[0], run[-1] + 1] for run in members],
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
    spans = {tuple(span) for entry in state.checkpoints.values() for span in entry["segments"]}
    pinned: set[int] = set()
    reached, listed = 0, sorted(state.catalog.segments) if spans else []
    for start, stop in sorted(spans):
        pinned.update(listed[bisect_left(listed, max(start, reached)) : bisect_left(listed, stop)])
        reached = max(reached, stop)
    return pinned


def pinned_chains(state: State) -> list[range]:
    return [range(entry["base"], entry["commit"] + 1) for entry in state.checkpoints.values()]


def unneeded_commits(numbers: Iterable[int], base: int, pinned: list[range]) -> list[int]:
    """Those that are older than the newest snapshot, and in no checkpoint's chain."""
    return sorted(n for n in numbers if n < base and not any(n in chain for chain in pinned))


def unneeded_segments(state: State) -> set[int]:
    dead = state.catalog.segments.keys() - state.live_segments().keys()
    return dead - pinned_segments(state) if dead else dead


def sweep_orphans(backend: Backend, state: State) -> None:
    """Delete the objects that no commit lists, which a killed writer leaves."""
    orphans = pass_over_orphans(backend, state)
    if orphans and not zarr_metadata.is_current(backend, state):
        zarr_metadata.mark_stale(backend)
    backend.delete(orphans)


def pass_over_orphans(backend: Backend, state: State) -> list[str]:
    """The keys of unlisted shards and labels. Their numbers will not be used again."""
    catalog, orphans = state.catalog, []

    def pass_over(key: str, counter: str, number: int) -> None:
        orphans.append(key)
        unused = catalog.next_shard.get(counter, 0)
        catalog.next_shard[counter] = max(unused, min(number + 1, unused + _LONGEST_SKIP))

    for name in state.schema.stored if state.schema else []:
        paths = list(row_types(name, state.schema.fields[name]))  # type: ignore[union-attr]
        for path in paths:
            for key in backend.list(path):
                match = re.fullmatch(r"/c\.([0-9]{1,15})(\.0)*", key.removeprefix(path))
                if match and not catalog.has_shard(path, int(match[1])):
                    pass_over(key, path if path in paths[1:] else "", int(match[1]))
    for key, number in numbered_labels(backend).items():
        if number not in catalog.segments:
            pass_over(key, "", number)
    return orphans


def numbered_labels(backend: Backend) -> dict[str, int]:
    names = {key: key.removeprefix(LABELS + "/") for key in backend.list(LABELS)}
    return {key: int(name) for key, name in names.items() if re.fullmatch("[0-9]{12}", name)}
