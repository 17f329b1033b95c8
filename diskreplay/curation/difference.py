"""What has changed in a store between two of its states."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.store.scan import Scan, ending


def difference(url: str, earlier: str | None, later: str | None) -> dict[str, Any]:
    """From a checkpoint, by default the newest, to another, by default the present."""
    earlier = _newest_checkpoint(url) if earlier is None else earlier
    with Scan(url, earlier) as old, Scan(url, later) as new:
        report = {"from": earlier, "to": later, **_episodes(old, new), "fields": _fields(old, new)}
        return report | {"metadata": _changes(old.facts.metadata, new.facts.metadata)}


def _newest_checkpoint(url: str) -> str:
    with Scan(url) as source:
        if not source.checkpoints:
            raise UsageError(
                f"{source.url} has no checkpoint to compare with; "
                "`diskreplay checkpoints STORE --create NAME` makes one"
            )
        return max(source.checkpoints, key=lambda name: source.checkpoints[name]["commit"])


def _episodes(old: Scan, new: Scan) -> dict[str, list[Any]]:
    """A rewind gives an episode's id again, but never a step's. So two must share a step."""
    before, after = old.steps(), new.steps()
    ids, counts = np.unique(
        before.episodes[np.isin(before.ids, after.ids, assume_unique=True)], return_counts=True
    )
    report: dict[str, list[Any]] = {
        "added": np.setdiff1d(new.episodes["id"], ids).tolist(),
        "removed": np.setdiff1d(old.episodes["id"], ids).tolist(),
        **{kind: [] for kind in ("trimmed", "continued", "retagged")},
    }
    for episode, shared, was, now in zip(
        ids.tolist(), counts.tolist(), _records(old, ids), _records(new, ids), strict=True
    ):
        lengths = {"id": episode, "from": int(was["live"]), "to": int(now["live"])}
        if shared < was["live"]:
            report["trimmed"].append(lengths)
        if shared < now["live"] or (ending(was) == "open" != ending(now) and shared == was["live"]):
            report["continued"].append(lengths)
        if changes := _changes(old.metadata(episode), new.metadata(episode)):
            report["retagged"].append({"id": episode, "changes": changes})
    return report


def _records(source: Scan, ids: Array) -> Array:
    return source.episodes[np.isin(source.episodes["id"], ids)]


def _fields(old: Scan, new: Scan) -> dict[str, Any]:
    """A field keeps its home through a rename, and gets a new one if it is written anew."""
    before, after = (
        {each.schema.home(name) if each.schema else name: name for name in each.known_fields}
        for each in (old, new)
    )
    kept = [home for home in before if home in after]
    added = [name for home, name in after.items() if home not in before]
    removed = [name for home, name in before.items() if home not in after]
    changed = [name for name in added if name in removed]
    return {
        "added": [name for name in added if name not in changed],
        "removed": [name for name in removed if name not in changed],
        "renamed": {before[home]: after[home] for home in kept if before[home] != after[home]},
        "changed": changed
        + [
            after[home]
            for home in kept
            if new.known_fields[after[home]].mutable
            and any(_unequal_blocks(old, before[home], new, after[home]))
        ],
    }


def _unequal_blocks(old: Scan, old_name: str, new: Scan, new_name: str) -> Iterator[bool]:
    """Whether a mutable field's values differ, in the steps that both states have."""
    ids = np.intersect1d(old.steps().ids, new.steps().ids, assume_unique=True)
    blocks = old.blocks(ids, [old_name]), new.blocks(ids, [new_name])
    for (was_rows, was), (rows, now) in zip(*blocks, strict=True):
        a, b = was[old_name][np.isin(was_rows, rows)], now[new_name]
        yield a.tolist() != b.tolist() if a.dtype == object else a.tobytes() != b.tobytes()


def _changes(old: Any, new: Any) -> dict[str, Any]:
    """By key. Metadata that is no dict counts as the value of the key ""."""
    was, now = (each if isinstance(each, Mapping) else {"": each} for each in (old, new))
    return {
        key: {"from": was.get(key), "to": now.get(key)}
        for key in {**was, **now}
        # As text, since NaN is unequal to itself, and 1 is equal to True.
        if json.dumps(was.get(key), sort_keys=True) != json.dumps(now.get(key), sort_keys=True)
    }
