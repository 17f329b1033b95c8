"""The derived files of a closed store: checking them, and learning from them."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from diskreplay.backends.backend import Backend
from diskreplay.batch import Array
from diskreplay.errors import NONSENSE
from diskreplay.health import salvage
from diskreplay.health.reports import Fault, Report
from diskreplay.storage.array import ArraySpec
from diskreplay.store import zarr_metadata
from diskreplay.store.state import State

_DISAGREES = "is damaged: it disagrees with the newest commit"


def check(backend: Backend, state: State, report: Report) -> Iterator[Fault]:
    yield from _check_documents(backend, state, report)
    for name, spec in zarr_metadata.derived_specs(state).items():
        numbers = list(state.live_segments()) if spec.row_bytes else []
        keys = [spec.key(number) for number in numbers]
        for key in sorted(zarr_metadata.shard_keys(backend, spec.path) - set(keys)):
            yield Fault(key, _DISAGREES)
        for number, content in zip(numbers, salvage.load_each(backend, keys), strict=True):
            _count(report, content)
            (expected,) = zarr_metadata.derived_rows(state, [name], state.catalog.segments[number])
            problem, rows = _read(spec, number, content)
            if problem or rows[: len(expected)].tobytes() != expected.tobytes():
                yield Fault(spec.key(number), problem or _DISAGREES)


def _check_documents(backend: Backend, state: State, report: Report) -> Iterator[Fault]:
    manifest = zarr_metadata.read_manifest(backend)
    withheld = zarr_metadata.withheld_documents(state)
    if manifest and "withheld" not in manifest:  # Release 2.0 withheld none, which is no damage.
        withheld = []
    documents = zarr_metadata.documents(state, withheld)
    for key, content in zip(documents, salvage.load_each(backend, [*documents]), strict=True):
        _count(report, content)
        if content is None or content.tobytes() != documents[key]:
            yield Fault(key, salvage.MISSING if content is None else _DISAGREES)
    for key, content in zip(withheld, salvage.load_each(backend, withheld), strict=True):
        if content is not None:
            yield Fault(key, _DISAGREES)


def read_live_steps(backend: Backend, state: State) -> dict[str, Array] | None:
    """The live steps' ids, as "/id", and mutable fields. None unless all of that is intact.

    `state` need only have the schema, the layout and the mutable tables.
    """
    with suppress(FileNotFoundError, *NONSENSE):
        manifest = zarr_metadata.read_manifest(backend)
        specs = {name: s for name, s in zarr_metadata.derived_specs(state).items() if s.row_bytes}
        found = [_live_rows(backend, specs, int(n), live) for n, live in manifest["live"].items()]
        empty = {name: np.zeros((0, *spec.shape), spec.dtype) for name, spec in specs.items()}
        return {name: np.concatenate([each[name] for each in [empty, *found]]) for name in specs}
    return None


def _live_rows(
    backend: Backend, specs: dict[str, ArraySpec], number: int, count: int
) -> dict[str, Array]:
    keys, columns = [spec.key(number) for spec in specs.values()], {}
    for name, content in zip(specs, salvage.load_each(backend, keys), strict=True):
        problem, columns[name] = _read(specs[name], number, content)
        if problem:
            raise ValueError(problem)
    live = np.flatnonzero(columns["/live"])
    if len(live) != count:
        raise ValueError("the manifest disagrees")
    return {name: rows[live] for name, rows in columns.items()}


def _read(spec: ArraySpec, number: int, content: Array | None) -> tuple[str | None, Array]:
    listed = salvage.own_listing(spec, number, np.zeros(0) if content is None else content)
    problem, _, rows = salvage.decode(spec, listed, content, keep=True)
    assert rows is not None
    return problem, rows


def _count(report: Report, content: Array | None) -> None:
    report.objects += 1
    report.bytes += 0 if content is None else len(content)
