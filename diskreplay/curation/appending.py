"""`diskreplay merge --append`: adding to a store the episodes that it has never had."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from diskreplay.batch import Array
from diskreplay.curation import regroup
from diskreplay.curation.conversion import Conversion
from diskreplay.curation.replayer import Part, Replayer
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema import facts
from diskreplay.schema.schema import Schema
from diskreplay.store.contents import Progress
from diskreplay.store.editing import merges
from diskreplay.store.overview import require_no_writer
from diskreplay.store.scan import ENDINGS, Scan
from diskreplay.store.takes import Known
from diskreplay.transaction import adding_as_planned, require_apart
from diskreplay.view import store_of


class Outcome(NamedTuple):
    """What became of one source's episodes."""

    url: str
    added: int
    steps: int
    skipped: int
    open: int


def append(
    urls: Sequence[str],
    target: str,
    fields: Sequence[str] | None,
    progress: Progress,
    checkpoint: str | None = None,
) -> list[Outcome]:
    """In one commit. If nothing is new, or anything is refused, no file changes."""
    require_apart([target], urls)
    require_no_writer(target)
    with ExitStack() as stack:
        store = stack.enter_context(Scan(target))
        sources = [stack.enter_context(Scan(url, checkpoint)) for url in urls]
        known = Known(store)
        parts = [(source, known.take_new(source, _closed(source))) for source in sources]
        if due := [part for part in parts if len(part[1])]:
            _add(store, due, fields, progress)
        return [_outcome(*part) for part in parts]


def _closed(source: Scan) -> Array:
    return source.episodes[source.episodes["ended"] != ENDINGS.index("open")]


def _outcome(source: Scan, added: Array) -> Outcome:
    closed, steps = len(_closed(source)), int(added["live"].sum())
    return Outcome(
        source.url, len(added), steps, closed - len(added), len(source.episodes) - closed
    )


def _add(
    store: Scan, parts: Sequence[Part], fields: Sequence[str] | None, progress: Progress
) -> None:
    if store.max_bytes:
        raise UsageError(f"{store.url} has max_bytes, so it cannot take episodes in one commit")
    sources = [source for source, _ in parts]
    schema = _schema(store, sources, fields)
    known = [store.facts, *(regroup.kept_facts(source, schema) for source in sources)]
    facts.require_same_order(known, schema.fields, "`diskreplay fields --drop` removes it")
    whole = facts.Joining(known, schema.fields)
    retagged = _retagged(store, whole)
    with adding_as_planned(store, schema) as buffer:
        replayer = Replayer(buffer, schema, Conversion(), regroup.counter(parts, progress))
        takes = replayer.add(parts, lambda part, metadata: whole.episode(part + 1, metadata))
        merges.enter_appended(store_of(buffer), takes, whole.metadata, retagged)


def _schema(store: Scan, sources: Sequence[Scan], fields: Sequence[str] | None) -> Schema:
    """The store's own fields, if it has any, which the sources must have too.

    Labels and constants that were added to the store are filled in, as for any other step.
    """
    optional = list(filter(store.schema.may_lack, store.schema.fields)) if store.schema else []
    common = regroup.common_schema([store, *sources], fields, optional)
    assert common is not None
    for name, field in store.schema.fields.items() if store.schema else ():
        if name in optional and not any(name in source.known_fields for source in sources):
            continue
        if name not in common.fields:
            raise SchemaError(f"cannot append: --fields leaves out {name!r}, which {store.url} has")
        if common.fields[name].dtype != field.dtype:
            raise SchemaError(
                f"cannot append: field {name!r} is {field} in {store.url}, which would round a "
                "source's values; `diskreplay rewrite --cast` can change one"
            )
    return store.schema or common


def _retagged(store: Scan, whole: facts.Joining) -> dict[int, Any]:
    """The store's own episodes take over the facts that it can no longer state for all."""
    if not (whole.handed_down[0] or store.facts.corrections):
        return {}
    return {each: whole.episode(0, store.metadata(each)) for each in store.episodes["id"].tolist()}
