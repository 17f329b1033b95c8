"""What a merge leaves in a store besides steps. None of it makes a commit of its own."""

from collections.abc import Mapping
from typing import Any

from diskreplay.store import receipts
from diskreplay.store.editing.tags import restate
from diskreplay.store.receipts import Take
from diskreplay.store.store import Store


def enter_first(store: Store, takes: dict[int, Take]) -> None:
    """In the store that a merge is making, by the ids that their episodes have there."""
    if takes:
        receipts.write_first(store.backend, receipts.write(store.backend, takes))


def enter_appended(
    store: Store, takes: dict[int, Take], metadata: Mapping[str, Any], retagged: Mapping[int, Any]
) -> None:
    """`metadata` replaces the store's, and `retagged` that of some episodes."""
    entries = receipts.write(store.backend, takes)
    with store.changing() as state:
        for entry in entries:
            state.receipts[str(len(state.receipts))] = entry
        restate(state, metadata, {str(episode): tags for episode, tags in retagged.items()})
