"""The metadata that describes a store as a whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diskreplay.index.records import NEXT_EPISODE
from diskreplay.schema.facts import DATASET_KEYS, Facts, said_otherwise
from diskreplay.store.state import State

_EPISODES_AT_ONCE = 4096


def dataset_metadata(state: State) -> dict[str, Any]:
    """The store's metadata. Release 1.0 described a dataset only in its first episode's."""
    own = dict(state.metadata)
    is_tagged = state.episode_metadata.is_paged or state.episode_metadata
    oldest = state.index.episode_span()[:1] if is_tagged and "dataset" not in own else []
    for first in state.episode_metadata.some(map(str, oldest)).values():
        about = first.get("dataset") if isinstance(first, dict) else None
        if about is not None and not _is_one_of_several(state):
            return {key: first[key] for key in DATASET_KEYS if key in first} | own
    return own


def stored_facts(state: State, label: str = "the store") -> Facts:
    """To be used inside a block of the store."""
    return Facts(dataset_metadata(state), lambda: (m for _, m in episode_metadata(state)), label)


def episode_metadata(state: State, first: int = 0) -> Iterator[tuple[int, Any]]:
    """Each episode's id and metadata. The first often settles a question, so it comes at once."""
    start = max(state.index.episode_span().start, first)
    for span in (range(start, start + 1), range(start + 1, 2**63)):
        yield from _metadata_of(state, state.index.episode_records(span)["id"].tolist())


@contextmanager
def without_new_corrections(state: State) -> Iterator[None]:
    """For an edit of episodes. If all come to say one thing, the store must not overrule them."""
    if not any(key in state.metadata for key in DATASET_KEYS[1:]):
        yield
        return
    before = stored_facts(state).corrections
    yield
    said = said_otherwise(stored_facts(state).episodes, state.metadata)
    state.metadata.update({key: said[key] for key in said.keys() - before.keys()})


def next_episode(state: State) -> int:
    return int(state.index.counters[NEXT_EPISODE])


def _metadata_of(state: State, ids: list[int]) -> Iterator[tuple[int, Any]]:
    for start in range(0, len(ids), _EPISODES_AT_ONCE):
        some = ids[start : start + _EPISODES_AT_ONCE]
        known = state.episode_metadata.some(map(str, some))
        yield from ((each, known.get(str(each), {})) for each in some)


def _is_one_of_several(state: State) -> bool:
    """After a merge of datasets that agree on nothing, the last episode too describes its own."""
    last = _metadata_of(state, state.index.episode_records()["id"][1:][-1:].tolist())
    return any(isinstance(metadata, dict) and "dataset" in metadata for _, metadata in last)
