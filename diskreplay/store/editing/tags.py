"""Changing the metadata of a store and of its episodes. Each edit is one commit."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.errors import UsageError
from diskreplay.schema.facts import DATASET_KEYS
from diskreplay.store.editing.edits import committing, require_episodes
from diskreplay.store.state import State
from diskreplay.store.store import Store
from diskreplay.store.tags import episode_metadata, stored_facts, without_new_corrections


def update_metadata(store: Store, changes: Any) -> None:
    with committing(store), store.changing() as state:
        for key, value in _checked(changes).items():
            if value is not None or key in state.metadata:
                state.metadata[key] = value


def update_episodes(store: Store, ids: Any, changes: Any) -> None:
    with committing(store) as state:
        ids, changes = np.unique(checks.id_array("episode ids", ids)), _checked(changes)
        require_episodes(state, ids, "nothing was changed")
        keys = list(map(str, ids.tolist()))
        known = state.episode_metadata.some(keys)
        merged = {key: _merged(key, known.get(key, {}), changes) for key in keys}
        # Once the episodes differ, the store's value would no longer correct the others.
        about_dataset = changes.keys() & DATASET_KEYS
        corrections = stored_facts(state).corrections if about_dataset else {}
        settled = {key: corrections[key] for key in about_dataset & corrections.keys()}
        others = changed_episodes(state, lambda _, own: own | settled) if settled else {}
        with store.changing():
            state.episode_metadata.update(others)
            with without_new_corrections(state) if about_dataset else nullcontext():
                state.episode_metadata.update(merged)


def update_each(store: Store, changes: Mapping[int, Any]) -> None:
    """Give each episode keys of its own, none of which describes the dataset."""
    with committing(store) as state:
        require_episodes(state, np.array(list(changes), np.int64), "nothing was changed")
        wanted = {str(episode): _checked(own) for episode, own in changes.items()}
        known = state.episode_metadata.some(wanted)
        merged = {key: _merged(key, known.get(key, {}), own) for key, own in wanted.items()}
        with store.changing():
            state.episode_metadata.update(merged)


def changed_episodes(
    state: State, change: Callable[[int, Any], Any], first: int = 0
) -> dict[str, Any]:
    """What `change` makes of the id and metadata of each episode from `first` on, if it is new."""
    changes = ((key, old, change(key, old)) for key, old in episode_metadata(state, first))
    return {str(key): new for key, old, new in changes if new != old}


def restate(state: State, metadata: Mapping[str, Any], episodes: Mapping[str, Any]) -> None:
    """Replace the store's metadata and some episodes', as a part of a larger change."""
    for key in [*state.metadata, *metadata]:
        if state.metadata.get(key) != metadata.get(key):
            state.metadata[key] = metadata.get(key)
    state.episode_metadata.update(episodes)


def _checked(changes: Any) -> dict[str, Any]:
    if not isinstance(changes, Mapping) or not all(isinstance(key, str) for key in changes):
        raise UsageError(f"metadata is updated from a dict with text keys, not {changes!r:.80}")
    return checks.json_value("metadata", dict(changes))


def _merged(episode: str, known: Any, changes: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(known, dict):
        raise UsageError(f"the metadata of episode {episode} is {known!r:.60}, which has no keys")
    return {k: v for k, v in (known | changes).items() if v is not None or k not in changes}
