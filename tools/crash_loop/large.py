"""A writer with the real limits, whose calls range from one step to a million, and its model.

A call is a few numbers, from which both the writer and the model work out what it does. So the
writer need only name its calls, and whoever checks the store can repeat them on plain arrays.
"""

import random
from copy import copy
from typing import NamedTuple

import numpy as np

import diskreplay as dr
from diskreplay import health
from tools.crash_loop.workload import Broken

MOST_STEPS = 3_000_000
SAMPLER = dr.Prioritized(alpha=1.0, beta=1.0, eps=0.5)

_EPISODE_STEPS = 997
_COMMITS = {"open", "flush", "checkpoint", "compact", "reopen", "rewind"}
_WEIGHTS = {"extend": 6, "rollout": 3, "singles": 3, "prioritize": 3, "update": 1, "delete": 1}
_WEIGHTS |= {"sample": 2, "flush": 5, "checkpoint": 2, "compact": 0.2, "reopen": 0.5, "rewind": 0.5}


class Call(NamedTuple):
    """`start` is the first tick of an add, and the seed of any other call."""

    name: str
    start: int = 0
    size: int = 0
    width: int = 1


def settings(seed):
    capacity = (MOST_STEPS, 100_000, 1_000_000, MOST_STEPS)[seed % 4]
    schema = {"score": dr.Field((), "int32", mutable=True)}
    return {"capacity": capacity, "sampler": SAMPLER, "schema": schema, "seed": seed}


def values(ticks, widths):
    """A stream's ticks are `widths` apart."""
    widths = np.broadcast_to(widths, ticks.shape).astype(np.int16)
    return {
        "tick": ticks,
        "width": widths,
        "obs": (ticks % 2**24).astype(np.float32),
        "next_obs": ((ticks + widths) % 2**24).astype(np.float32),
        "terminated": ticks % _EPISODE_STEPS == 0,
    }


def _first_priorities(ticks):
    return ticks % 7 + 1.0


def _rows_of(call, count):
    """A stretch of the steps, or some that are scattered."""
    chance, size = np.random.default_rng(call.start), min(call.size, count)
    if call.start % 2:
        return np.arange(size) + chance.integers(0, count - size + 1)
    return np.unique(chance.integers(0, max(count, 1), size))


class Model:
    """The steps as columns. A call gives a new model, and leaves this one as it is."""

    def __init__(self, capacity):
        self.capacity, self.checkpoints = capacity, {}
        self.ticks, self.priorities, self.scores = np.zeros(0, int), np.zeros(0), np.zeros(0, int)

    def columns(self):
        return self.ticks, self.priorities, self.scores

    def after(self, call):
        model = copy(self)
        if call.name in ("extend", "rollout", "singles"):
            ticks = np.arange(call.start, call.start + call.size)
            added = ticks, _first_priorities(ticks), np.zeros(call.size, int)
            pairs = zip(self.columns(), added, strict=True)
            model._hold(np.append(old, new)[-self.capacity :] for old, new in pairs)
        elif call.name in ("prioritize", "update"):
            name = "priorities" if call.name == "prioritize" else "scores"
            setattr(model, name, column := getattr(self, name).copy())
            column[_rows_of(call, len(column))] = call.start % 50
        elif call.name == "delete":
            model._hold(np.delete(each, _rows_of(call, len(each))) for each in self.columns())
        elif call.name == "checkpoint":
            model.checkpoints = {"latest": self.columns()}
        elif call.name == "rewind":
            model._hold(self.checkpoints.get("latest", self.columns()))
        return model

    def _hold(self, columns):
        self.ticks, self.priorities, self.scores = columns


def columns_in(reader):
    """As a model's, once every value that follows from a tick is found right."""
    if not len(ids := reader.ids()):
        return Model(0).columns()
    steps = reader.get(ids)
    for name, expected in values(steps["tick"], steps["width"]).items():
        if not np.array_equal(steps[name], expected):
            raise Broken(f"field {name!r} has wrong bytes")
    return steps["tick"], reader.priorities(ids), steps["score"]


def are_equal(one, other):
    return all(map(np.array_equal, one, other))


def check_draw(source, model):
    """The weights show whether the tree agrees with every step's priority."""
    if len(model.ticks):
        batch = source.sample(64)
        rows = model.ticks.searchsorted(batch["tick"]).clip(max=len(model.ticks) - 1)
        masses = model.priorities[rows] + SAMPLER.eps
        weights = (model.priorities.min() + SAMPLER.eps) / masses
        if (model.ticks[rows] != batch["tick"]).any() or not np.allclose(batch.weights, weights):
            raise Broken("a batch has steps or weights that the model does not")


class Journal:
    """The model at the last acknowledged commit, and the calls that have been begun since."""

    def __init__(self, capacity):
        self.model, self.calls = Model(capacity), []
        self.next_tick = self.acknowledged = 0
        self.stage = "open"
        self._sure, self._highest_id, self._reader = 0, -1, None

    def read(self, kind, content):
        if kind == "call":
            self.calls.append(call := Call(*content))
            self.stage = call.name
            if call.name in ("extend", "rollout", "singles"):
                self.next_tick = call.start + call.size
        elif kind == "committed":
            self._sure, self.acknowledged = len(self.calls), self.acknowledged + 1
        elif content[0] <= self._highest_id:
            raise Broken(f"id {content[0]} was given out twice, or out of order")
        else:
            self._highest_id = content[1]

    def check(self, url, **options):
        """Check what a dead writer left, in a new reader and in one that lags."""
        try:
            with dr.open(url, "r", **options) as reader:
                self._settle(columns_in(reader), self._checkpoints(reader, options))
                check_draw(reader, self.model)
            self.check_reader(url, **options)
            report = health.verify(url, storage_options=options.get("storage_options"))
        except dr.Error as error:
            if "no diskreplay store" in str(error) and not self.acknowledged:
                return
            raise Broken(f"{type(error).__name__}: {error}") from error
        if not report.ok:
            raise Broken(f"verify found {report.faults}")

    def check_reader(self, url, **options):
        if self._reader is None:
            self._reader = dr.open(url, "r", **options)
        self._reader.refresh()
        check_draw(self._reader, self.model)
        if not are_equal(columns_in(self._reader), self.model.columns()):
            raise Broken("a reader that has caught up differs from the model")

    @staticmethod
    def _checkpoints(reader, options):
        if "latest" not in reader.checkpoints:
            return {}
        with dr.open(reader.url, "r", checkpoint="latest", **options) as past:
            return {"latest": columns_in(past)}

    def _settle(self, columns, checkpoints):
        """Take the state after one of the calls. A timer may commit between single adds."""
        model, newest = self.model, int(columns[0].max(initial=-1))
        for done, call in enumerate([*self.calls, Call("none")]):
            tries = [model] * (done >= self._sure)
            if tries and call.name == "singles" and 0 <= newest - call.start < call.size:
                tries.append(model.after(call._replace(size=newest - call.start + 1)))
            for tried in tries:
                if are_equal(columns, tried.columns()) and _same(checkpoints, tried.checkpoints):
                    self.model, self.calls, self._sure = tried, [], 0
                    return
            model = model.after(call)
        raise Broken(f"the store is at none of the states after {self.calls[self._sure - 1 :]}")


def _same(found, expected):
    return found.keys() == expected.keys() and all(are_equal(found[n], expected[n]) for n in found)


class Workload:
    def __init__(self, url, journal, report, seed, /, **options):
        self._url, self._report, self._options = url, report, options
        self._random, self._tick = random.Random(seed), journal.next_tick
        self.buffer = None

    def run(self, calls):
        self.make(Call("open"))
        for _ in range(calls):
            self.make(self.choose())

    def choose(self):
        """Every power of ten is as likely a size as the others, and the largest twice as likely."""
        name = self._random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]
        size = int(10 ** min(self._random.uniform(0, 7), self._random.uniform(5, 6)))
        if name not in ("extend", "rollout", "singles"):
            return Call(name, self._random.getrandbits(32), size)
        width = self._random.choice([2, 64, 4096]) if name == "rollout" else 1
        size = min(size, 5000) if name == "singles" else -(-size // width) * width
        self._tick += size
        return Call(name, self._tick - size, size, width)

    def make(self, call):
        self._report("call", call)
        getattr(self, call.name)(call)
        if call.name in _COMMITS:
            self._report("committed", None)

    def open(self, call, **options):
        self.buffer = dr.open(self._url, **self._options, **options)

    def extend(self, call):
        ticks = np.arange(call.start, call.start + call.size)
        self._given(self.buffer.extend(values(ticks, 1), priority=_first_priorities(ticks)))

    def rollout(self, call):
        ticks = np.arange(call.start, call.start + call.size).reshape(-1, call.width)
        steps = values(ticks, call.width)
        self._given(self.buffer.add_rollout(steps, priority=_first_priorities(ticks)).ravel())

    def singles(self, call):
        steps = values(ticks := np.arange(call.start, call.start + call.size), 1)
        rows = (dict(zip(steps, row, strict=True)) for row in zip(*steps.values(), strict=True))
        pairs = zip(rows, _first_priorities(ticks).tolist(), strict=True)
        self._given([self.buffer.add(step, priority=priority) for step, priority in pairs])

    def prioritize(self, call):
        self.buffer.update_priorities(self._ids_of(call), call.start % 50)

    def update(self, call):
        self.buffer.update(self._ids_of(call), score=call.start % 50)

    def delete(self, call):
        self.buffer.delete(self._ids_of(call))

    def sample(self, call):
        if len(self.buffer):
            self.buffer.sample(min(call.size, 4096))

    def flush(self, call):
        self.buffer.flush()

    def checkpoint(self, call):
        self.buffer.checkpoint("latest")

    def compact(self, call):
        self.buffer.compact()

    def reopen(self, call):
        self.buffer.close()
        self.open(call)

    def rewind(self, call):
        self.buffer.close()
        self.open(call, checkpoint="latest", missing_ok=True)

    def _ids_of(self, call):
        return self.buffer.ids()[_rows_of(call, len(self.buffer))]

    def _given(self, ids):
        self._report("ids", [int(ids[0]), int(ids[-1])])
