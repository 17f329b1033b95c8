"""Finding the episodes that meet some conditions, and keeping up as the store changes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.base.conditions import Conditions
from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.sampling.members import among
from diskreplay.schema.facts import said_otherwise
from diskreplay.schema.field import is_number, is_text
from diskreplay.store.state import State
from diskreplay.store.tags import episode_metadata
from diskreplay.store.values import Values

_BLOCK_EPISODES, _BLOCK_STEPS = 4096, 2**18
_MISSING = object()
_NONE = np.zeros(0, np.int64)
_KEYS_NAMED = 40


class Matcher:
    """Used inside a block of its store. It tests again only the episodes that may have changed."""

    def __init__(self, values: Values, state: State, conditions: Conditions) -> None:
        self._values, self._state, self._conditions = values, state, conditions
        self._matches = self._open = _NONE
        self._emptied = _NONE  # Open episodes that had no live step to test, and may go on.
        self._seen = np.zeros(0, r.EPISODE)  # The records, as of the last removal that was noticed.
        self._basis: object = None
        self._corrected: set[str] = set()  # The keys on which the store overrules its episodes.
        self._corrected_at: object = None
        self._version = self._next_episode = self._removed = self._tags = -1

    def ids(self) -> Array:
        """Sorted, and the same array for as long as they stay the same. Some may be gone."""
        state, index = self._state, self._state.index
        keys, own = {each.key for each in self._conditions}, own_keys(state)
        is_mutable = any(
            state.known_fields[name].mutable for key in keys for name in own.get(key, ())
        )
        shared = {key: state.metadata[key] for key in keys if key in state.metadata}
        tags, retagged = state.episode_metadata.changes_since(self._tags)
        if (now := (shared, tags, index.version)) != self._corrected_at:
            said = said_otherwise(lambda: (each for _, each in episode_metadata(state)), shared)
            self._corrected, self._corrected_at = set(said), now
        basis = state.schema, state.edits * is_mutable, shared, self._corrected
        if basis != self._basis or retagged is None:
            self._matches, due = _NONE, np.append(index.episode_records()["id"], _open(state))
        elif index.version != self._version or retagged:
            new = np.arange(self._next_episode, index.counters[r.NEXT_EPISODE])
            due = np.concatenate([new, self._emptied, np.array(list(map(int, retagged)), int)])
            if keys & own.keys():
                due = np.concatenate([due, self._open, self._shortened()])
        else:
            return self._matches
        self._retest(np.unique(due))
        if keys & own.keys():
            self._open = _open(state)
        self._basis, self._version, self._tags = basis, index.version, tags
        self._next_episode = int(index.counters[r.NEXT_EPISODE])
        return self._matches

    def _shortened(self) -> Array:
        """The episodes that may have lost steps, or been trimmed."""
        index, seen = self._state.index, self._seen
        removed = int(index.counters[[r.EVICTED, r.DELETED]].sum()) + self._state.edits
        if removed == self._removed:
            return _NONE
        self._removed, now = removed, index.episodes.all()
        self._seen = now.view(f"V{now.itemsize}").copy().view(now.dtype)
        common = min(len(seen), len(now))
        if np.array_equal(seen["id"][:common], now["id"][:common]):
            changes = [seen[name][:common] != now[name][:common] for name in ("live", "ended")]
            return np.append(now["id"][:common][changes[0] | changes[1]], now["id"][common:])
        before = seen.take(seen["id"].searchsorted(now["id"]), mode="clip")
        is_same = [before[name] == now[name] for name in ("id", "live", "ended")]
        return now["id"][~np.all(is_same, axis=0)]

    def _retest(self, due: Array) -> None:
        found, gone = [_NONE], [_NONE]
        for start in range(0, len(due), _BLOCK_EPISODES):
            records = self._state.index.find_episodes(ids := due[start : start + _BLOCK_EPISODES])
            gone.append(ids[records < 0])
            found.append(self._meeting(records[records >= 0]))
        emptied = np.concatenate(gone)
        self._emptied = np.intersect1d(emptied, _open(self._state)) if len(emptied) else _NONE
        matches, before = np.concatenate(found), self._matches
        if not np.array_equal(matches, due[among(due, before)]):
            self._matches = np.union1d(np.setdiff1d(before, due, assume_unique=True), matches)

    def _meeting(self, records: Array) -> Array:
        """The ids of those of some live episodes that meet every condition."""
        state = self._state
        for condition in self._conditions:
            ids = state.index.episodes.read(records)["id"].tolist()
            is_corrected = condition.key in self._corrected
            tags = {} if is_corrected else state.episode_metadata.some(map(str, ids))
            values = [_tag(tags.get(str(episode_id)), condition.key) for episode_id in ids]
            untagged = [row for row, value in enumerate(values) if value is _MISSING]
            if untagged and condition.key in own_keys(state):
                own = self._own_values(condition.key, records[untagged])
                for row, value in zip(untagged, own, strict=True):
                    values[row] = value
            elif untagged and condition.key in state.metadata:
                shared = state.metadata[condition.key]
                values = [shared if value is _MISSING else value for value in values]
            records = records[
                np.array([v is not _MISSING and condition.holds(v) for v in values], bool)
            ]
        return state.index.episodes.read(records)["id"]

    def _own_values(self, key: str, records: Array) -> list[Any]:
        state, entries = self._state, self._state.index.episodes.read(records)
        if key == "length":
            return entries["live"].tolist()
        if key == "ended":
            return [r.ENDINGS[ended] for ended in entries["ended"].tolist()]
        if key == "stream":
            return [state.stream_names[str(number)] for number in entries["stream"].tolist()]
        if own_keys(state)[key] != [key]:
            return list(self._returns(records, entries["live"]))
        values = self._values.read_columns([key], entries["first"].astype(np.int64))[key].ravel()
        # By its shortest spelling, so that a float32 of 0.1 equals 0.1.
        return [float(str(v)) for v in values] if values.dtype.kind == "f" else values.tolist()

    def _returns(self, records: Array, lengths: Array) -> Iterator[float]:
        blocks = np.flatnonzero(np.diff(np.cumsum(lengths, dtype=np.int64) // _BLOCK_STEPS)) + 1
        for some, counts in zip(np.split(records, blocks), np.split(lengths, blocks), strict=True):
            positions = self._state.index.episode_positions(some)
            rewards = self._values.read_columns(["reward"], positions)["reward"].ravel()
            with np.errstate(all="ignore"):
                yield from np.add.reduceat(rewards, counts.cumsum() - counts, dtype=float).tolist()


def own_keys(state: State) -> dict[str, list[str]]:
    """The keys that every episode has, with the fields that each is read from."""
    fields = state.known_fields
    keys = {name: [name] for name, field in fields.items() if is_text(field) or is_number(field)}
    keys |= {"length": [], "ended": [], "stream": []}
    return keys | ({"return": ["reward"]} if is_number(fields.get("reward")) else {})


def doubt_about(states: list[State], conditions: Conditions) -> str | None:
    """A warning, if a key is unknown. It matches nothing, which would look like an answer."""
    wanted, known = {each.key for each in conditions}, dict[str, None]()
    for state in states:
        known |= dict.fromkeys([*own_keys(state), *state.metadata])
        for metadata in () if wanted <= known.keys() else state.episode_metadata.values():
            known |= dict.fromkeys(metadata if isinstance(metadata, dict) else ())
            if wanted <= known.keys():
                break
    if wanted <= known.keys() or not any(len(state.index) for state in states):
        return None
    names = ", ".join(sorted(known)[:_KEYS_NAMED]) + ", ..." * (len(known) > _KEYS_NAMED)
    return f"no episode has the key {min(wanted - known.keys())!r}; the keys are {names}"


def _open(state: State) -> Array:
    streams = state.index.streams.all()
    return streams["episode"][streams["ended"] == r.OPEN]


def _tag(metadata: Any, key: str) -> Any:
    return metadata.get(key, _MISSING) if isinstance(metadata, dict) else _MISSING
