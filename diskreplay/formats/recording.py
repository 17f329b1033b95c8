"""The episode that every reader yields and every writer takes, and the repairs made to it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.job import Job
from diskreplay.formats.rows import Values, joined, spans
from diskreplay.schema.facts import DATASET_KEYS
from diskreplay.schema.nesting import is_under

FLAGS = ("terminated", "truncated")
Columns = dict[str, Any]  # Each is an array, or `Rows` that are yet to be read.


@dataclass
class Recording:
    """One episode.

    Attributes:
        name: what its source calls it, for messages.
        columns: by flat field name, time first. Text and ragged values are arrays of objects.
    """

    name: str
    columns: Columns
    metadata: Any = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def under(self, prefix: str) -> list[str]:
        return [name for name in self.columns if is_under(name, prefix)]

    def part(self, start: int, stop: int) -> "Recording":
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return Recording(self.name, columns, self.metadata)

    def jpegs(self) -> list[str]:
        """The columns of pictures that the source keeps as JPEG."""
        return [n for n, c in self.columns.items() if getattr(c, "jpegs", None) is not None]

    def blocks(self, as_jpegs: Collection[str] = ()) -> Iterator["Recording"]:
        """Its consecutive parts, each of bounded size and in memory."""
        columns = {n: c.jpegs if n in as_jpegs else c for n, c in self.columns.items()}
        # `next_obs` lies a row further on in the file, so it is read last.
        names = sorted(columns, key=lambda name: name.startswith("next_"))
        for span in spans(len(self), self.columns.values()):
            read = {name: np.asarray(columns[name][span]) for name in names}
            yield Recording(self.name, {name: read[name] for name in columns}, self.metadata)

    def ends_with(self, flag: str) -> bool:
        return flag in self.columns and bool(self.columns[flag][-1])

    def fact(self, key: str) -> Any:
        """An entry of the metadata, which need not be a mapping."""
        return self.metadata.get(key) if isinstance(self.metadata, dict) else None

    def add_facts(self, **facts: Any) -> None:
        known = self.metadata if isinstance(self.metadata, dict) else {"metadata": self.metadata}
        self.metadata = known | facts


def gather_facts(facts: dict[str, Any], episode: Recording) -> None:
    """Keep what the episodes say of their dataset. What they disagree on becomes None."""
    for key in DATASET_KEYS:
        value = episode.fact(key)
        if value and facts.setdefault(key, value) != value and key != "dataset":
            facts[key] = None


def ending_flags(length: int, terminated: Any, truncated: Any) -> Columns:
    last = np.arange(length) == length - 1
    return {"terminated": last & bool(terminated), "truncated": last & bool(truncated)}


def chosen(columns: Columns, job: Job) -> Columns:
    """Of columns that a reader has made itself, those that are wanted, by their field."""
    return {name: column for own, column in columns.items() if (name := job.choose(own, own))}


def split_observations(name: str, rows: Values) -> Columns:
    """`obs` and `next_obs` from T + 1 observations. Under another name, there is no successor."""
    if not is_under(name, "obs"):
        return {name: rows[:-1]}
    return {name: rows[:-1], f"next_{name}": rows[1:]}


def as_flags(name: str, column: Array) -> Array:
    if column.size != len(column) or column.dtype.kind not in "biuf" or (column != column).any():
        raise UsageError(f"{name!r} must hold one true or false value a step")
    return column.reshape(len(column)) != 0


def breaks(block: Recording, before: Recording | None) -> list[int]:
    """The rows whose `obs` is not the `next_obs` of the row before, which may be in `before`."""
    rows: set[int] = set()
    for name in block.under("obs"):
        if (after := block.columns.get(f"next_{name}")) is not None:
            seen = block.columns[name]
            rows.update(row + 1 for row in _unlike_rows(seen[1:], after[:-1]))
            if before is not None:
                rows.update(_unlike_rows(seen[:1], before.columns[f"next_{name}"][-1:]))
    return sorted(rows)


def with_next_obs(episode: Recording, job: Job) -> Recording:
    """Derive `next_obs`. A terminal step repeats its observation, as no target reads it.

    Any other last step has no known successor, so it is dropped and the one before ends the
    episode. The result may be empty.
    """
    observed = episode.under("obs")
    if episode.under("next_obs"):
        job.note("next_obs was already there, so it was not derived")
        return episode
    if not observed:
        raise UsageError("next_obs cannot be derived: there is no field 'obs'")
    source = episode.columns
    if episode.ends_with("terminated"):
        job.repeated_observations += 1
        result = episode.part(0, len(episode))
        after = {name: joined([source[name][1:], source[name][-1:]]) for name in observed}
        result.add_facts(derived_next_obs="repeated_observation")
    else:
        job.dropped_steps += 1
        result = episode.part(0, len(episode) - 1)
        after = {name: source[name][1:] for name in observed}
        if "truncated" in source:
            result.columns["truncated"] = source["truncated"][1:]
        result.add_facts(derived_next_obs="dropped_last_step")
    result.columns.update({f"next_{name}": column for name, column in after.items()})
    return result


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Nest by the slashes in names. Parts named 0 to n - 1 become a tuple."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        limits.check_depth(repr(name[:80]), name.count("/"))
        first, _, rest = name.partition("/")
        groups.setdefault(first, {})[rest] = value
    result: dict[str, Any] = {}
    for key, group in groups.items():
        if "" in group and len(group) > 1:
            raise UsageError(f"{key!r} is both a value and a group; rename one with --map")
        result[key] = group[""] if "" in group else _tuple_if_numbered(nested(group))
    return result


def flattened(node: Any, name: str) -> dict[str, Any]:
    """The leaves of nested dicts and tuples, by path."""
    limits.check_depth(repr(name[:80]), name.count("/"))
    if not isinstance(node, dict | tuple):
        return {name: node}
    children = node.items() if isinstance(node, dict) else enumerate(node)
    return {k: v for key, child in children for k, v in flattened(child, f"{name}/{key}").items()}


def _unlike_rows(one: Array, other: Array) -> list[int]:
    """By their bytes, as a store compares them, so that NaN equals NaN."""
    if not len(one) or object in (one.dtype, other.dtype) or one[:1].nbytes != other[:1].nbytes:
        pairs = enumerate(zip(one, other, strict=True))
        return [row for row, (a, b) in pairs if _content(a) != _content(b)]
    a, b = (np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in (one, other))
    return np.flatnonzero((a != b).any(axis=1)).tolist()


def _content(value: Any) -> str | bytes:
    return value if isinstance(value, str) else np.asarray(value).tobytes()


def _tuple_if_numbered(group: dict[str, Any]) -> Any:
    keys = [str(index) for index in range(len(group))]
    return tuple(group[key] for key in keys) if set(keys) == group.keys() else group
