"""Changes to a store in place. Each is planned by a reader, so a refusal touches no file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.curation.steps import chosen
from diskreplay.errors import UsageError
from diskreplay.store.checkpoints import BEFORE_REWIND, known_checkpoint
from diskreplay.store.overview import require_no_writer, timestamp
from diskreplay.store.scan import Scan

# Told what is about to be lost. It raises to refuse.
Confirm = Callable[[str], None]

_IDS_NAMED = 8


def delete(
    url: str, episodes: Sequence[range], steps: Sequence[range], everything: bool, confirm: Confirm
) -> int:
    """Remove episodes and single steps, and return how many steps that was."""
    with _planning(url) as source:
        listing = source.steps()
        episode_ids = chosen(source.episodes["id"], episodes, "episode")
        ids = np.union1d(source.steps(episode_ids).ids, chosen(listing.ids, steps, "step"))
        ids = listing.ids if everything else ids
    which = f", with episode{'s' * (len(episode_ids) > 1)} {_some(episode_ids.tolist())}"
    plan = f"This deletes {len(ids):,} of the {len(listing.ids):,} steps in {source.url}"
    plan += f"{which if len(episode_ids) else ''}."
    if source.checkpoints:
        plan += f" Checkpoints keep their own steps on disk: {_some(list(source.checkpoints))}."
    confirm(plan)
    with _writer(source) as buffer:
        count = buffer.delete(ids)
        if everything:
            buffer.clear()  # It also ends the open episodes.
    return count


def compact(url: str) -> None:
    require_no_writer(url)
    with open_store(url, flush_every=None) as buffer:
        buffer.compact()


def list_checkpoints(url: str) -> list[dict[str, Any]]:
    with Scan(url) as source:
        entries = sorted(source.checkpoints.items(), key=lambda pair: pair[1]["commit"])
    return [
        {"name": name, "steps": e["steps"], "time": timestamp(e["time"]), "metadata": e["metadata"]}
        for name, e in entries
    ]


def create_checkpoint(url: str, name: str, confirm: Confirm) -> None:
    with _planning(url) as source:
        if not 0 < len(name) <= 200:
            raise UsageError(f"a checkpoint's name has 1 to 200 characters, not {len(name)}")
    if name in source.checkpoints:
        confirm(f"This replaces {_checkpoint(source, name)} in {source.url}.")
    with _writer(source) as buffer:
        buffer.checkpoint(name)


def delete_checkpoints(url: str, names: Sequence[str], confirm: Confirm) -> None:
    with _planning(url) as source:
        named = {name: _checkpoint(source, name) for name in names}
    confirm(
        f"This deletes {' and '.join(named.values())} from {source.url}, with the steps that "
        "nothing else keeps."
    )
    with _writer(source) as buffer:
        for name in named:
            buffer.delete_checkpoint(name)


def rewind(url: str, name: str, confirm: Confirm) -> None:
    with _planning(url) as source:
        plan = (
            f"This rewinds {source.url} from {source.size:,} steps to "
            f"{_checkpoint(source, name)}. What it leaves becomes checkpoint {BEFORE_REWIND!r}"
        )
    if BEFORE_REWIND in source.checkpoints and name != BEFORE_REWIND:
        plan += f", replacing the one of {source.checkpoints[BEFORE_REWIND]['steps']:,} steps"
    confirm(plan + ".")
    _writer(source, checkpoint=name).close()


def _planning(url: str) -> Scan:
    require_no_writer(url)
    return Scan(url)


def _writer(planned: Scan, checkpoint: str | None = None) -> Buffer:
    """A question may wait long for its answer, which holds only for the store as it was."""
    if require_no_writer(planned.address) != planned.commit:
        raise UsageError(f"{planned.url} has changed meanwhile; nothing was done, so run it again")
    return open_store(planned.address, flush_every=None, checkpoint=checkpoint)


def _checkpoint(source: Scan, name: str) -> str:
    entry = source.checkpoints[known_checkpoint(source.checkpoints, name)]
    return f"checkpoint {name!r} ({entry['steps']:,} steps)"


def _some(items: list[Any]) -> str:
    more = len(items) - _IDS_NAMED
    return ", ".join(map(repr, items[:_IDS_NAMED])) + f" and {more:,} more" * (more > 0)
