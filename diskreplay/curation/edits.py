"""Changes to a store in place. Each is planned by a reader, so a refusal touches no file."""

from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.curation.selection import Selection
from diskreplay.curation.steps import by_id
from diskreplay.curation.trimming import Ends, Idle
from diskreplay.errors import UsageError
from diskreplay.schema.field import Field
from diskreplay.schema.schema import usual_field
from diskreplay.store.checkpoints import known_checkpoint
from diskreplay.store.editing import edits, fields
from diskreplay.store.editing.tags import update_each
from diskreplay.store.overview import require_no_writer, timestamp
from diskreplay.store.rewind import BEFORE_REWIND
from diskreplay.store.scan import ENDINGS, Scan
from diskreplay.view import store_of

# Told what is about to be lost. It raises to refuse.
Confirm = Callable[[str], None]

_IDS_NAMED = 8


def delete(
    url: str, selection: Selection, steps: Sequence[range], everything: bool, confirm: Confirm
) -> int:
    """Remove episodes and single steps, and return how many steps that was."""
    with _planning(url) as source:
        episode_ids = selection.required(source)["id"] if selection else np.zeros(0, np.int64)
        ids = np.union1d(source.steps(episode_ids).ids, by_id(source, steps).ids)
        ids = source.steps().ids if everything else ids
    which = f", with episode{'s' * (len(episode_ids) > 1)} {_some(episode_ids.tolist())}"
    plan = f"This deletes {len(ids):,} of the {source.size:,} steps in {source.url}"
    plan += f"{which if len(episode_ids) else ''}."
    if source.checkpoints:
        plan += f" Checkpoints keep their own steps on disk: {_some(list(source.checkpoints))}."
    confirm(plan)
    with _writer(source) as buffer:
        count = buffer.delete(ids)
        if everything:
            buffer.clear()  # It also ends the open episodes.
    return count


def tag(url: str, selection: Selection, tags: Mapping[str, Any]) -> int:
    """Returns how many episodes were tagged."""
    with _planning(url) as source:
        ids = selection.required(source)["id"]
    with _writer(source) as buffer:
        buffer.update_episodes(ids, tags)
    return len(ids)


def tag_each(planned: Scan, tags: Mapping[int, Mapping[str, Any]]) -> None:
    """Give each episode its own keys, in one commit."""
    with _writer(planned) as buffer:
        update_each(store_of(buffer), tags)


def trim(
    url: str, selection: Selection, rule: Ends | Idle, confirm: Confirm, ended: str | None = None
) -> tuple[int, int]:
    """Returns how many steps were removed, and from how many episodes."""
    with _planning(url) as source:
        records = selection.required(source)
        edits.ending_flags(source.schema, ended)  # A refusal comes before the question.
        spans = rule.kept(source, records)
    if len(empty := records["id"][spans[:, 0] >= spans[:, 1]].tolist()):
        raise UsageError(
            f"no step would be left of episode{'s' * (len(empty) > 1)} {_some(empty)}; delete "
            "such episodes first, or choose others with --where or --episodes. Nothing was changed"
        )
    losses = records["live"] - np.diff(spans).ravel()
    total, count = int(losses.sum()), int(np.count_nonzero(losses))
    if count:
        confirm(
            f"This trims {total:,} of the {source.size:,} steps in {source.url}, "
            f"from {count:,} of its episodes.{'' if ended else _lost_endings(records, spans)}"
        )
        with _writer(source) as buffer:
            ids = records["id"][losses > 0].tolist()
            edits.trim(
                store_of(buffer),
                dict(zip(ids, starmap(slice, spans[losses > 0].tolist()), strict=True)),
                ended,
            )
    return total, count


def _lost_endings(records: Array, spans: Array) -> str:
    """A terminal step often has the only reward of a demonstration."""
    is_lost = (records["ended"] == ENDINGS.index("terminated")) & (spans[:, 1] < records["live"])
    if not (ids := records["id"][is_lost].tolist()):
        return ""
    return (
        f" It removes the terminal step of episode{'s' * (len(ids) > 1)} {_some(ids)}, with any "
        "reward there. Such an episode then counts as cut; see --ended."
    )


def change_fields(
    url: str,
    drops: list[str],
    renames: Mapping[str, str],
    values: Mapping[str, Any],
    confirm: Confirm,
) -> None:
    constants = {name: (_field_of(name, value), value) for name, value in values.items()}
    with _planning(url) as source:
        if source.schema is None:
            raise UsageError(f"{source.url} has no fields yet")
        fields.planned(source.schema, {}, drops, renames, constants)
        left = fields.planned(source.schema, {}, drops, {}, {}).fields
    if drops:
        names = [name for name in source.schema.fields if name not in left]
        confirm(f"This drops {_some(names)} from all {source.size:,} steps in {source.url}.")
    with _writer(source) as buffer:
        fields.edit_fields(store_of(buffer), drops, renames, constants)


def _field_of(name: str, value: Any) -> Field:
    """A fraction on a command line has no width. Training goes by float32, if that keeps every
    digit that was typed."""
    field = usual_field(name, [value])
    if field.dtype.kind != "f":
        return field
    typed = np.asarray(value, np.float64)
    with np.errstate(over="ignore"):
        printed = typed.astype(np.float32).astype(str).astype(np.float64)
    return Field(field.shape, np.float32 if np.array_equal(printed, typed, True) else np.float64)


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
    if BEFORE_REWIND in source.checkpoints and name != BEFORE_REWIND and source.evicts:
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
