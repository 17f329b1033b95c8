"""Going back to a checkpoint, and keeping what that leaves."""

import re
from collections.abc import Iterator
from itertools import repeat

import numpy as np

from diskreplay.backends.backend import COMMITS
from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.storage.log import Log, commit_key
from diskreplay.store.checkpoints import chain_of, checkpoint_entry, pinned_segments
from diskreplay.store.config import Config
from diskreplay.store.state import State

BEFORE_REWIND = "before-rewind"

_KEPT = re.compile(rf"{BEFORE_REWIND}(?:-([0-9]{{1,18}}))?")
_MOST_UNREMARKED = 3
_STEPS_AT_ONCE = 2**16


def rewound(log: Log, head: State, state: State, name: str) -> State:
    """Make a checkpoint's state the next one after `head`. Ids and shard numbers go on rising."""
    if missing := state.live_segments().keys() - head.catalog.segments.keys():
        raise log.header(head.number).damaged(f"it has let go of pinned segment {min(missing)}")
    if state.schema is None and head.schema is not None:
        state.adopt_schema(head.schema)  # The arrays on disk keep their types.
    older = head.checkpoints.get(BEFORE_REWIND)
    is_worth_keeping = older is None or discards_something(head, state)
    state.catalog, state.checkpoints, state.retired = head.catalog, head.checkpoints, head.retired
    listed, state.next_file = {file.number for file in state.listed_files()}, head.next_file
    state.shelf.released += [file for file in head.listed_files() if file.number not in listed]
    for number in listed:
        state.retired.pop(str(number), None)
    state.use_segment_rows(head.catalog.segment_rows)
    if is_worth_keeping:
        if older and not replaces_older(log, head):
            state.set_checkpoint(f"{BEFORE_REWIND}-{max(_kept_states(head).values()) + 1}", older)
        leaving = checkpoint_entry(head, head.number, head.base, {"rewound_to": name})
        state.set_checkpoint(BEFORE_REWIND, leaving)
    state.index.counters[r.NEXT_ID], state.ids_open = head.index.next_id, head.ids_open
    state.number, state.digest, state.lineage = head.number, head.digest, head.number + 1
    state.format = head.format
    state.views.is_rewound = True
    return state


def replaces_older(log: Log, head: State) -> bool:
    """A store that never evicts is somebody's dataset. A buffer must not fill its disk."""
    older = log.header(head.checkpoints[BEFORE_REWIND]["commit"]).header["config"]
    return head.config.evicts and Config.from_json(older).evicts


def warning_about_kept_states(log: Log, state: State) -> str | None:
    names = _kept_states(state)
    if len(names) <= _MOST_UNREMARKED:
        return None
    others = [entry for name, entry in state.checkpoints.items() if name not in names]
    shared = {n for entry in others for span in entry["segments"] for n in range(*span)}
    only_theirs = pinned_segments(state) - shared - state.live_segments().keys()
    commits = {n for name in names for n in chain_of(state.checkpoints[name])}
    size = sum(state.catalog.segments[number].size for number in only_theirs)
    size += sum(map(log.backend.list(COMMITS).get, map(commit_key, commits), repeat(0)))
    return (
        f"rewinds have kept {len(names)} earlier states of this store, as the checkpoints "
        f"{BEFORE_REWIND!r}, '{BEFORE_REWIND}-1' and so on, which pin {size:,} bytes; free those "
        "that you no longer need with delete_checkpoint(name), or `diskreplay checkpoints --delete`"
    )


def discards_something(head: State, target: State) -> bool:
    """Whether `head` has a step or an edit that `target` lacks. Priorities do not count."""
    if _history(head) != _history(target) or _has_removals(head, target):
        return True
    for positions in _doubtful_steps(head, target):
        found = target.index.find(head.index.describe(positions).ids)
        if (found < 0).any() or any(
            table.read(positions).tobytes() != target.index.mutable[name].read(found).tobytes()
            for name, table in head.index.mutable.items()
        ):
            return True
    retagged = head.episode_metadata.keys_unlike(target.episode_metadata)
    return bool((head.index.find_episodes(np.array(list(map(int, retagged)), int)) >= 0).any())


def _history(state: State) -> tuple[object, ...]:
    """Merely opening cuts the episodes of a store without `next_obs`."""
    index, schema = state.index, state.schema
    return (
        index.counters[[r.ADDED, r.DELETED]].tolist(),
        len(index.open_streams()) if schema and schema.successors else None,
        state.edits,
        schema and schema.to_json(),
        repr(sorted(state.metadata.items())),  # NaN is unequal to itself.
    )


def _has_removals(head: State, target: State) -> bool:
    """Those that draws make under `max_uses`, or opening with a new `max_bytes`, are no edits."""
    if head.config.max_uses or head.config.max_bytes != target.config.max_bytes:
        return False
    return len(head.index) != len(target.index)


def _doubtful_steps(head: State, target: State) -> Iterator[Array]:
    """The live positions of `head`, less those in page files that both states list."""
    ours, theirs = head.index, target.index
    stretches = set(ours.steps.stretches_unlike(theirs.steps))
    for name, table in ours.mutable.items():
        stretches.update(table.stretches_unlike(theirs.mutable[name]))
    for stretch in stretches:
        for start in stretch[::_STEPS_AT_ONCE]:
            yield ours.live_positions(start, min(start + _STEPS_AT_ONCE, stretch.stop))


def _kept_states(state: State) -> dict[str, int]:
    """Their numbers by name, with 0 for the newest."""
    matches = filter(None, map(_KEPT.fullmatch, state.checkpoints))
    return {match[0]: int(match[1] or 0) for match in matches}
