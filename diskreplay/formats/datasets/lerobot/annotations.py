"""GR00T's `annotation.*` columns. A store has their texts, and a dataset their task numbers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from diskreplay.errors import UsageError
from diskreplay.formats.datasets.lerobot.names import is_annotation
from diskreplay.formats.job import Job
from diskreplay.formats.names import way_without
from diskreplay.formats.recording import Recording
from diskreplay.schema import facts
from diskreplay.schema.field import Field, is_text

Table = dict[int, str]


class Annotations:
    """Up to release 2.0, an import kept the numbers, and the table of tasks in the metadata.

    Attributes:
        names: the fields that are annotations, as text or as such numbers.
    """

    def __init__(self, fields: Mapping[str, Field], job: Job) -> None:
        self._job = job
        self.names = [
            name
            for name, field in fields.items()
            if is_annotation(name.replace("/", "."))
            and (is_text(field) or (_is_number(field) and self._tables))
        ]

    def texts(self, name: str, episode: Recording) -> list[str]:
        """A tag that corrects the task corrects the annotations that repeat it."""
        values, listed = np.asarray(episode.columns[name]).ravel().tolist(), _listed(episode)
        corrected = facts.corrected_task(episode.metadata, None)
        recorded = set(episode.columns.get("task", ())) - {corrected} or set(listed[:1])
        if not isinstance(values[0], str):
            table = self._table_for(name, episode, set(values), recorded)
            values = [table[number] for number in values]
        return [corrected if corrected and text in recorded else text for text in values]

    def _table_for(
        self, name: str, episode: Recording, numbers: set[int], tasks: set[str]
    ) -> Table:
        """Of two datasets in one store, the second has its table only in its first episode."""
        tables, listed = [_table_in(episode.metadata), *self._tables], _listed(episode)
        fitting = [t for t in tables if numbers <= t.keys() and tasks <= set(t.values())]
        if not fitting:
            raise UsageError(
                f"{name!r} of {episode.name} holds numbers of tasks, and the store has lost the "
                f"table that they refer to; import the dataset again{way_without(name)}"
            )
        for table in fitting:
            if all(table[number] in listed for number in numbers):
                return table
        self._job.count(f"episodes whose {name!r} is not among the tasks that they list")
        return fitting[0]

    @cached_property
    def _tables(self) -> list[Table]:
        tables: list[Table] = []
        for metadata in self._job.all_metadata():
            if (table := _table_in(metadata)) and table not in tables:
                tables.append(table)
        return tables


def _is_number(field: Field) -> bool:
    return field.dtype.kind in "iu" and field.shape in ((), (1,))


def _listed(episode: Recording) -> list[str]:
    tasks = episode.fact("tasks")
    return [str(task) for task in tasks] if isinstance(tasks, list) else []


def _table_in(metadata: Any) -> Table:
    try:
        return {int(number): str(task) for number, task in metadata["dataset"]["tasks"].items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
