"""A writer that does a bit of everything and says what it is doing, and the check of what it left.

Every value of a step follows from its `tick`, so each byte read back can be checked. Before a call
the writer reports the state that the call leads to, and after a commit it acknowledges that state.
"""

import random
from copy import deepcopy

import numpy as np

import diskreplay as dr
from diskreplay import health
from diskreplay.schema.nesting import flatten
from diskreplay.view import store_of
from tests import barcodes

CAPACITY = 60
STREAMS = 3
EPISODE_STEPS = 7
EXTRAS = "spare", "other"
# A field that is added is either a constant 7, or twice the tick.
CONSTANT, COMPUTED = dr.Field((), "int16"), dr.Field((), "int64")
TAG, STORE_TAG, ADDED = 3, 4, 5


class Broken(AssertionError):
    """A guarantee did not hold."""


def values(ticks):
    """The steps with these ticks. A stream's ticks are STREAMS apart."""
    ticks = np.asarray(ticks, np.int64)
    ends = ticks // STREAMS % EPISODE_STEPS == EPISODE_STEPS - 1
    return {
        "tick": ticks,
        "obs": _frames(ticks),
        "next_obs": np.where(ends[:, None], 255, _frames(ticks + STREAMS)).astype(np.uint8),
        "reward": (ticks % 5).astype(np.float32),
        "terminated": ends,
        "note": [f"step {tick} " * (tick % 4) for tick in ticks.tolist()],
    }


def filmed(ticks):
    """As `values`, with each observation also drawn in a picture that survives a lossy codec."""
    steps = values(ticks)
    for name in "obs", "next_obs":
        steps[name] = {"state": steps[name], "camera": barcodes.draw(steps[name][:, :3])}
    return steps


def label_of(score):
    return f"score {score}" if score else ""


def _frames(ticks):
    return ((ticks[:, None] >> np.arange(24) % 3 * 8) % 251).astype(np.uint8)


def settings(seed):
    """Each store has its own mix of eviction, sampler and codec, and half have mutable text."""
    evictions = dr.Fifo(), dr.Reservoir("episode"), dr.Fifo(), dr.Reservoir()
    exact = "zstd", None, "blosc", "delta"
    cameras = "h264", "delta", "jpeg", dr.H264(group=2), "auto"
    return {
        "capacity": CAPACITY,
        "eviction": evictions[seed % 4],
        "sampler": (dr.Prioritized(), dr.Uniform(), dr.Epochs())[seed % 3],
        "schema": {
            "obs/state": dr.Field((24,), "uint8", compression=exact[seed // 2 % 4]),
            "obs/camera": dr.Field((24, 64), "uint8", compression=cameras[seed % 5]),
            "score": dr.Field((), "int64", mutable=True),
        }
        | ({"label": dr.Field((), str, mutable=True)} if seed % 2 == 0 else {}),
        "seed": seed,
    }


class Journal:
    """What a store's writers have reported. A state is its steps, and the steps of each
    checkpoint. A step is its tick, priority and score, its episode's tag, the store's tag, and the
    values of the fields that were added."""

    def __init__(self):
        self.allowed = [{"steps": [], "checkpoints": {}}]
        self.ticks = {}  # By id, for every id that was ever given out.
        self.next_tick = self.acknowledged = 0
        self.stage = "open"

    def read(self, kind, content):
        if kind == "stage":
            self.stage = content
        elif kind == "may reach":
            self.allowed.append(content)
        elif kind == "committed":
            self.allowed, self.acknowledged = [content], self.acknowledged + 1
        elif kind == "ticks":
            self.next_tick = content
        else:
            for step_id, tick in content:
                if step_id <= next(reversed(self.ticks), -1):
                    raise Broken(f"id {step_id} was given out twice, or out of order")
                self.ticks[step_id] = tick

    def check(self, url, **options):
        """Check what a dead writer left. From then on, only that state is allowed."""
        try:
            state = self._read_state(url, options)
            if state not in self.allowed:
                raise Broken(f"the store holds {state}; last acknowledged was {self.allowed[0]}")
            report = health.verify(url, storage_options=options.get("storage_options"))
        except dr.Error as error:
            if "no diskreplay store" in str(error) and not self.acknowledged:
                return
            raise Broken(f"{type(error).__name__}: {error}") from error
        if not report.ok:
            raise Broken(f"verify found {report.faults}")
        self.allowed = [state]

    def _read_state(self, url, options):
        with dr.open(url, "r", **options) as reader:
            state = {"steps": self._read_steps(reader), "checkpoints": {}}
            for name in reader.checkpoints:
                with dr.open(url, "r", checkpoint=name, **options) as past:
                    state["checkpoints"][name] = self._read_steps(past)
        return state

    def _read_steps(self, reader):
        ids = reader.ids()
        if not len(ids):
            return []
        batch = reader.get(ids)
        ticks = batch["tick"].tolist()
        expected = flatten(filmed(ticks)) | {"label": list(map(label_of, batch["score"].tolist()))}
        for name, found in flatten(batch).items():
            if name.endswith("camera"):
                found = barcodes.draw(barcodes.read(found))
            if name not in ("score", *EXTRAS) and not np.array_equal(found, expected[name]):
                raise Broken(f"field {name!r} has wrong bytes")
        if any(
            self.ticks.get(i, tick) != tick for i, tick in zip(ids.tolist(), ticks, strict=True)
        ):
            raise Broken("an id has passed to another step")
        rows = zip(ticks, reader.priorities(ids).tolist(), batch["score"].tolist(), strict=True)
        table, about = reader.episodes.table(), reader.metadata.get("tag")
        tags = dict(zip(table["id"], (each.get("tag") for each in table["metadata"]), strict=True))
        extras = [name for name in EXTRAS if name in batch]
        return [
            [*row, tags[batch.episode_ids[at]], about, {n: int(batch[n][at]) for n in extras}]
            for at, row in enumerate(rows)
        ]


def _edited(steps):
    """What a rewind must keep of some steps, which is all but their priorities."""
    return [step[:1] + step[2:] for step in steps]


class Workload:
    """Keeps the expected state in plain lists. Only a reservoir's choices come from the buffer."""

    def __init__(self, url, journal, report, seed, /, **options):
        self._url, self._report, self._options = url, report, options
        self._state, self._tick = deepcopy(journal.allowed[0]), journal.next_tick
        self._random = random.Random(seed)
        self._is_fifo = options["eviction"] == dr.Fifo()
        self.buffer = None

    def run(self, calls):
        weights = {
            self.add: 12,
            self.flush: 8,
            self.update: 2,
            self.delete: 2,
            self.tag: 1,
            self.trim: 1,
            self.edit_fields: 2,
            self.checkpoint: 2,
            self.delete_checkpoint: 1,
            self.compact: 1,
            self.reopen: 1,
        }
        self.open()
        for _ in range(calls):
            self._random.choices(list(weights), list(weights.values()))[0]()

    def open(self):
        names, checkpoint = sorted(self._state["checkpoints"]), None
        if names and self._random.random() < 0.3:
            checkpoint, saved = self._random.choice(names), self._state["checkpoints"]
            older = self._commit_of("before-rewind")
            left, self._state["steps"] = self._state["steps"], deepcopy(saved[checkpoint])
            kept = deepcopy(saved) | {"before-rewind": left}
            if "before-rewind" not in saved or _edited(left) != _edited(self._state["steps"]):
                saved.update(kept)
            else:  # Steps or edits that are gone again may or may not have come in between.
                self._report("may reach", self._state | {"checkpoints": kept})
        self._announce("rewind" if checkpoint else "open")
        self.buffer = dr.open(self._url, checkpoint=checkpoint, **self._options)
        if checkpoint and self._commit_of("before-rewind") != older:
            self._state["checkpoints"] = kept
        self._report("committed", self._state)

    def _commit_of(self, name):
        options = {name: self._options.get(name) for name in ("storage_options", "cache_dir")}
        with dr.open(self._url, "r", **options) as reader:
            return store_of(reader).run(lambda state: state.checkpoints.get(name, {}).get("commit"))

    def add(self):
        count, stream = self._random.randint(1, 25), self._random.randrange(STREAMS)
        ticks = [self._tick + stream + STREAMS * step for step in range(count)]
        self._tick += STREAMS * count
        self._report("ticks", self._tick)
        extras = {name: field for name, field in self.buffer.schema.items() if name in EXTRAS}
        about = self.buffer.metadata.get("tag")
        for tick in ticks:
            added = {name: 7 if field == CONSTANT else 2 * tick for name, field in extras.items()}
            self._state["steps"].append([tick, 1.0, 0, None, about, added])
        computed = {name: 2 * np.array(ticks) for name in extras if extras[name] == COMPUTED}
        if self._is_fifo:
            del self._state["steps"][:-CAPACITY]
        self._announce("add")
        ids = self.buffer.extend(filmed(ticks) | computed, stream=stream, priority=1.0).tolist()
        self._report("ids", [pair for pair in zip(ids, ticks, strict=True) if pair[0] >= 0])
        if not self._is_fifo:
            kept = set(self.buffer.get(self.buffer.ids(), fields=["tick"])["tick"].tolist())
            self._state["steps"] = [step for step in self._state["steps"] if step[0] in kept]

    def update(self):
        if steps := self._state["steps"]:
            at, value = self._random.randrange(len(steps)), self._random.randrange(1, 100)
            step_id = self.buffer.ids()[at : at + 1]
            steps[at][1] = float(value)
            self._announce("update")
            self.buffer.update_priorities(step_id, value)
            steps[at][2] = value
            self._announce("update")
            label = {"label": label_of(value)} if "label" in self.buffer.schema else {}
            self.buffer.update(step_id, score=value, **label)

    def delete(self):
        steps = self._state["steps"]
        is_doomed = np.array([self._random.random() < 0.5 for _ in steps], bool)
        self._state["steps"] = [steps[at] for at in np.flatnonzero(~is_doomed)]
        self._announce("delete")
        self.buffer.delete(self.buffer.ids()[is_doomed])

    def tag(self):
        value, (episode_id, steps) = self._random.randrange(100), self._ended_episode()
        for step in self._state["steps"]:
            step[STORE_TAG] = value
        self._commit("tag", lambda: self.buffer.update_metadata({"tag": value}))
        for step in steps:
            step[TAG] = value
        if steps:
            self._commit("tag", lambda: self.buffer.update_episodes(episode_id, {"tag": value}))

    def trim(self):
        episode_id, steps = self._ended_episode()
        if len(steps) > 2:
            self._state["steps"].remove(steps[0]), self._state["steps"].remove(steps[-1])
            self._commit("trim", lambda: self.buffer.trim(episode_id, 1, -1))

    def edit_fields(self):
        (name, other), steps = self._random.sample(EXTRAS, 2), self._state["steps"]
        if not steps:
            return
        self._announce("edit_fields")  # Filling a field begins with a commit of its own.
        if name not in steps[0][ADDED]:
            field = self._random.choice([CONSTANT, COMPUTED])
            fill = 7 if field == CONSTANT else lambda episode: 2 * episode["tick"]
            for step in steps:
                step[ADDED][name] = 7 if field == CONSTANT else 2 * step[0]
            self._commit("add_field", lambda: self.buffer.add_field(name, field, fill=fill))
        elif other not in steps[0][ADDED]:
            for step in steps:
                step[ADDED][other] = step[ADDED].pop(name)
            self._commit("rename_field", lambda: self.buffer.rename_field(name, other))
        else:
            for step in steps:
                del step[ADDED][name]
            self._commit("drop_field", lambda: self.buffer.drop_field(name))

    def _ended_episode(self):
        """One that no later step will join, and its steps."""
        table = self.buffer.episodes.table()
        if not len(ended := table["id"][table["ended"] != "open"]):
            return None, []
        episode = self.buffer.episodes.get(self._random.choice(ended), fields="tick")
        return episode.id, [step for step in self._state["steps"] if step[0] in episode["tick"]]

    def flush(self):
        self._commit("flush", self.buffer.flush)

    def compact(self):
        self._commit("compact", self.buffer.compact)

    def checkpoint(self):
        name = self._random.choice("ab")
        self._announce("checkpoint")
        self._state["checkpoints"][name] = deepcopy(self._state["steps"])
        self._commit("checkpoint", lambda: self.buffer.checkpoint(name))

    def delete_checkpoint(self):
        if names := sorted(self._state["checkpoints"]):
            del self._state["checkpoints"][name := self._random.choice(names)]
            self._commit("delete_checkpoint", lambda: self.buffer.delete_checkpoint(name))

    def reopen(self):
        self.close()
        self.open()

    def close(self):
        self._commit("close", self.buffer.close)

    def _announce(self, stage):
        self._report("may reach", self._state)
        self._report("stage", stage)

    def _commit(self, stage, call):
        self._announce(stage)
        call()
        self._report("committed", self._state)
