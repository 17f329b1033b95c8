"""A small uniform draw in one compiled call, for a store that has all of it at hand.

It chooses, reads and counts with the kernels that any draw uses. No Python runs in between, and so
no signal handler, which spares it the shield.
"""

# ruff: noqa: SLF001

from typing import Any

import cython
from cython import cfunc
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import i64

from diskreplay.batch import Batch
from diskreplay.kernels.choosing import all_are_whole, ones
from diskreplay.kernels.links import count_uses
from diskreplay.kernels.rng import integers

cnp.import_array()

_MOST_STEPS = 4096


def draw_warm(handle: Any, population: Any, request: Any, count: Any) -> Any:
    """A batch, or None if this draw takes the general path. Nothing has moved then."""
    if population is None or not population.warm_samplers or count > _MOST_STEPS:
        return None
    lock = population.store.lock
    if handle.store is not population.store or lock._is_owned() or not lock.acquire(False):
        return None
    was_collecting = n.PyGC_Disable()  # A finalizer would be Python.
    generator = n.words(population.draws.generator)
    before, batch = generator[0], None
    try:
        plan = _ready_plan(population, request)
        batch = None if plan is None else _draw(population, plan, count)
    finally:
        generator[0] = before if batch is None else generator[0]
        lock.release()
        if was_collecting:
            n.PyGC_Enable()
    return batch


@cfunc
def _ready_plan(population: Any, request: Any) -> Any:
    """None if Python would have anything to do before, during or after the read."""
    store, state, index = population.store, population.state, population.index
    writer, values, plan = store.writer, store.values, population.plans.get(request.reading)
    is_ready = (
        store._state is state
        and type(state.config.sampler) in population.warm_samplers
        and (writer is None or not (writer.pending or writer.deferred or index.uses.absent))
        and not (population.links or store.servers or index.steps.absent)
        and request.replace
        and plan is not None
        and plan.schema is state.schema
        and not (plan.needs_finishing or plan.mutable)
        and values._rows_serve
        == (state.catalog, state.schema, state.tail, len(state.catalog.specs))
        and values._rows.copies_all(plan.names)
    )
    return plan if is_ready else None


@cfunc
def _draw(population: Any, plan: Any, count: i64) -> Any:
    index, is_writer = population.index, population.store.is_writable
    counters = cython.cast(n.CountersPointer, n.ints(index.counters))
    if not counters.live:
        return None
    places = integers(population.draws.generator, counters.head, index.steps.count, count)
    if not all_are_whole(index, places, plan.reach):
        return None
    batch = plan.read(index, places, population.store.values._rows.read_at_hand, Batch)
    if batch is not None:
        batch.weights = ones(count)
        count_uses(index, places, is_writer)
        population.state.is_dirty |= is_writer
    return batch
