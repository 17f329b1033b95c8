"""Checking a mixture's arguments, and putting them in the form that it works with."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.base import checks
from diskreplay.cotraining.assembly import nested
from diskreplay.cotraining.forms import Form, common_form
from diskreplay.cotraining.part import Part
from diskreplay.cotraining.recipe import Columns
from diskreplay.cotraining.robot import Robot
from diskreplay.errors import SchemaError, UsageError
from diskreplay.multi.mix import Mix
from diskreplay.reading.source import Source, run
from diskreplay.sampling.population import Population
from diskreplay.schema import nesting


def checked_parts(parts: Any) -> list[Part]:
    listed = list(parts) if isinstance(parts, Iterable) else []
    if not listed or not all(isinstance(part, Part) for part in listed):
        raise UsageError(f"a mixture takes a list of Parts, not {parts!r:.80}")
    return listed


def checked_statistics(given: Any, parts: int) -> list[dict[str, Any]] | None:
    if given is None:
        return None
    if not isinstance(given, list) or [type(each) for each in given] != [dict] * parts:
        raise UsageError(f"statistics must be a list with a dict for each of the {parts} parts")
    return list(checks.json_value("statistics", given))


def opened_source(source: Any, opened: ExitStack) -> Source[Any]:
    if isinstance(source, str | os.PathLike):
        source = opened.enter_context(dr.open(source, "r"))
    if not isinstance(source, Source) or isinstance(source, Mix):
        raise UsageError(
            f"its source must be a path, a buffer, a view or a set, not {source!r:.60}"
        )
    if not len(source):
        raise UsageError("it has no steps")
    run(source, _require_plain)
    return source


def _require_plain(population: Population) -> None:
    """A mixture chooses steps first, and only then reads them."""
    if population.links:
        raise UsageError("its source has connectors, which a mixture cannot run; give its path")
    if any(p.state.config.max_uses and p.store.is_writable for p in population.parts.values()):
        raise UsageError("its source has max_uses, which a mixture cannot keep; give its path")


def common_forms(
    robots: list[Robot], wanted: list[str] | None, width: Any, size: Any
) -> dict[str, Form]:
    width = None if width is None else checks.whole("width", width)
    if size is not None:
        if np.shape(size) != (2,):
            raise UsageError(f"image_size must be a height and a width, not {size!r:.60}")
        size = tuple(checks.whole("image_size", side) for side in size)
    known = list(dict.fromkeys(name for robot in robots for name in robot.fields))
    # Tags may give the task, though no part has such a field.
    offered = list(dict.fromkeys([*known, "task"]))
    names = known if wanted is None else [n for each in wanted for n in _under(each, offered)]
    if taken := next((n for n in names if n.split("/")[0] in ("part", "present")), None):
        raise SchemaError(f"a mixture has its own {taken.split('/')[0]!r}; rename field {taken!r}")
    nested(dict.fromkeys(names))  # Refuses a field that is also a group of others.
    return {
        name: common_form(
            name,
            {at: r.fields[name] for at, r in enumerate(robots) if name in r.fields},
            width,
            size,
        )
        for name in names
    }


def _under(prefix: str, known: Iterable[str]) -> list[str]:
    if not (names := [name for name in known if nesting.is_under(name, prefix)]):
        raise UsageError(f"no part has a field {prefix!r}; the fields are {', '.join(known)}")
    return names


def checked_offsets(offsets: Any, forms: Mapping[str, Form]) -> Columns:
    result: Columns = {}
    for prefix, given in (checks.mapping("offsets", offsets) or {}).items():
        shifts = checks.id_array(f"offsets[{prefix!r}]", given)
        if shifts.ndim != 1 or not len(shifts):
            raise UsageError(f"offsets[{prefix!r}] must be a list of shifts, not {given!r:.60}")
        result |= dict.fromkeys(_under(str(prefix), forms), shifts)
    return result
