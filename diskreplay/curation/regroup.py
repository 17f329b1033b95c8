"""Making new stores from old ones: a merge, a rewrite, or the parts of a split."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.settings import in_full
from diskreplay.curation.conversion import Conversion
from diskreplay.curation.replayer import Part, Replayer
from diskreplay.curation.selection import Selection
from diskreplay.curation.successors import ScanWithSuccessors
from diskreplay.errors import SchemaError, UsageError, concerning
from diskreplay.schema import facts
from diskreplay.schema.field import Field, is_lossy
from diskreplay.schema.schema import Schema
from diskreplay.store.contents import Progress
from diskreplay.store.editing import merges
from diskreplay.store.scan import Scan
from diskreplay.transaction import Destination, new_stores
from diskreplay.view import store_of

_AS_THEY_ARE = Conversion()


def merge(
    urls: Sequence[str],
    target: str,
    fields: Sequence[str] | None,
    progress: Progress,
    checkpoint: str | None = None,
) -> None:
    """The episodes of each store in turn. The first with fields gives the declarations."""
    with ExitStack() as stack:
        sources = [stack.enter_context(Scan(url, checkpoint)) for url in urls]
        parts = [(source, source.episodes) for source in sources]
        schema, advance = common_schema(sources, fields), counter(parts, progress)
        known = [source.facts for source in sources if source.schema]
        facts.require_same_order(known, schema.fields if schema else {}, "--fields leaves it out")
        with new_stores([target], urls) as (new,):
            _write(new, schema, parts, advance)


def rewrite(
    url: str,
    target: str,
    selection: Selection,
    conversion: Conversion,
    progress: Progress,
    checkpoint: str | None = None,
) -> None:
    with (ScanWithSuccessors if conversion.derives_next_obs else Scan)(url, checkpoint) as source:
        if source.schema is None:
            raise UsageError(f"{source.url} has no steps to rewrite")
        schema, parts = conversion.schema(source.schema), [(source, selection.required(source))]
        conversion.permutations(source.schema, source.facts)  # To refuse before anything is made.
        with new_stores([target], [url]) as (new,):
            _write(new, schema, parts, counter(parts, progress), conversion)


def split(
    url: str,
    targets: Sequence[str],
    selection: Selection,
    shares: Sequence[Fraction],
    seed: int,
    progress: Progress,
    checkpoint: str | None = None,
) -> None:
    """Deal the episodes out at random, in proportion to `shares`. Each part keeps their order."""
    with Scan(url, checkpoint) as source:
        records = selection.required(source)
        parts, advance = _deal(len(records), shares, seed), counter([(source, records)], progress)
        with new_stores(targets, [url]) as destinations:
            for destination, rows in zip(destinations, parts, strict=True):
                _write(destination, source.schema, [(source, records[rows])], advance)


def _deal(count: int, shares: Sequence[Fraction], seed: int) -> list[Array]:
    """Sizes go by largest remainder, but no part is left empty."""
    if count < len(shares):
        raise UsageError(f"{len(shares)} parts need as many episodes, and the store has {count}")
    due = [share * count / sum(shares) for share in shares]
    sizes, parts = [max(int(each), 1) for each in due], range(len(shares))
    while sum(sizes) < count:
        sizes[max(parts, key=lambda part: due[part] - sizes[part])] += 1
    while sum(sizes) > count:
        sizes[min((p for p in parts if sizes[p] > 1), key=lambda p: due[p] - sizes[p])] -= 1
    # NumPy keeps this generator's sequence fixed, so a seed gives the same split in any release.
    shuffled = np.random.RandomState(np.random.MT19937(seed)).permutation(count)
    return [np.sort(rows) for rows in np.split(shuffled, np.cumsum(sizes)[:-1])]


def _write(
    destination: Destination,
    schema: Schema | None,
    parts: Sequence[Part],
    advance: Callable[[int], None],
    conversion: Conversion = _AS_THEY_ARE,
) -> None:
    model = next((source for source, _ in parts if source.schema), parts[0][0])
    fields = schema.fields if schema else model.known_fields
    whole = facts.Joining([kept_facts(source, schema) for source, _ in parts], fields)

    def retag(part: int, metadata: Any) -> Any:
        return conversion.described(whole.episode(part, metadata))

    def chosen() -> Iterator[Any]:
        for at, (source, records) in enumerate(parts):
            yield from (retag(at, source.metadata(each)) for each in records["id"].tolist())

    metadata = whole.metadata | facts.said_otherwise(chosen, whole.metadata)
    with destination.new_store(schema=fields, sampler=model.sampler) as buffer:
        if metadata:
            buffer.update_metadata(conversion.described(metadata))
        if schema:
            takes = Replayer(buffer, schema, conversion, advance).add(parts, retag)
            merges.enter_first(store_of(buffer), takes)


def kept_facts(source: Scan, schema: Schema | None) -> facts.Facts:
    """Less those of the fields that the schema leaves out."""
    gone = source.schema.fields.keys() - schema.fields.keys() if source.schema and schema else ()
    return source.facts.without(gone)


def counter(parts: Sequence[Part], progress: Progress) -> Callable[[int], None]:
    done, total = 0, sum(int(records["live"].sum()) for _, records in parts)

    def advance(steps: int) -> None:
        nonlocal done
        progress(done := done + steps, total)

    return advance


def common_schema(
    sources: Sequence[Scan], names: Sequence[str] | None, optional: Collection[str] = ()
) -> Schema | None:
    """With `names`, only those must agree, and floats of different widths take the widest.

    The later sources may lack the `optional` fields.
    """
    found = {s.url: _chosen(s, s.schema, names) for s in sources if s.schema}
    if not found:
        return None
    home, model = next(iter(found.items()))
    fields = dict(model.fields)
    for url, other in found.items():
        for name in {**fields, **other.fields}:
            ours, theirs = fields.get(name), other.fields.get(name)
            if names and ours and theirs and ours.dtype.kind == theirs.dtype.kind == "f":
                widest = np.promote_types(ours.dtype, theirs.dtype)
                ours, theirs = (replace(each, dtype=widest) for each in (ours, theirs))
                fields[name] = ours
            if _form(ours) != _form(theirs) and (theirs or name not in optional):
                raise SchemaError(
                    f"cannot merge: field {name!r} is {model.fields.get(name, 'missing')} in "
                    f"{home}, and {other.fields.get(name, 'missing')} in {url}; --fields names "
                    "those to keep, and `diskreplay rewrite` can change one"
                )
    return Schema(fields, model.outline)


def _chosen(source: Scan, schema: Schema, names: Sequence[str] | None) -> Schema:
    with concerning(source.url):
        return Conversion(names).schema(schema)


def _form(field: Field | None) -> tuple[object, ...] | None:
    """Lossy pictures are copied as they are encoded, so they need a codec of the same kind."""
    if field is None:
        return None
    return field.shape, field.dtype, is_lossy(field) and type(in_full(field.compression))
