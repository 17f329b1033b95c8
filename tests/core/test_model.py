"""Hypothesis drives a real buffer beside the naive model, with tiny chunks and segments.

DISKREPLAY_EXAMPLES sets how many runs to make with --slow. Without it, a few are made.
"""

import os
import random
import shutil
import tempfile
import warnings
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import diskreplay as dr
from diskreplay.store.scan import Scan
from tests import barcodes
from tests.core.model import Model
from tests.support import need, shrink
from tools.crash_loop import large

STREAMS = st.sampled_from([0, 1, "agent"])
EVENTS = st.sampled_from(["on"] * 9 + ["terminated", "truncated", "jump"])
FEW = st.integers(1, 6)
SAMPLERS = st.sampled_from([dr.Uniform(), dr.Prioritized(alpha=1.0, eps=0.5), dr.Epochs()])
PRIORITIES = st.none() | st.floats(0, 9)
WINDOWS = st.fixed_dictionaries(
    {
        "n_step": st.integers(1, 4),
        "stack": st.none() | st.integers(1, 4),
        "shifts": st.none() | st.lists(st.integers(-3, 3), min_size=1, max_size=3),
    }
)
QUEUES = [(1, "checkpoint"), (2, "checkpoint")]
GAMMA = 0.5
EXTRAS = "spare", "other"
EXAMPLES, FEW_EXAMPLES = int(os.environ.get("DISKREPLAY_EXAMPLES", "60")), 10


class BufferAgainstModel(RuleBasedStateMachine):
    buffer = None

    @initialize(
        capacity=st.sampled_from([None, 5, 30, 60]),
        eviction=st.sampled_from([dr.Fifo()] * 2 + [dr.Reservoir(), dr.Reservoir("episode")]),
        sampler=SAMPLERS,
        compression=st.sampled_from(["zstd", "blosc", None, "delta", "jpeg", dr.H264(group=4)]),
        has_next_obs=st.sampled_from([True, True, False]),
        has_ragged=st.booleans(),
        uses=st.sampled_from([(None, None)] * 4 + [(2, None)] * 2 + QUEUES),
    )
    def create(self, capacity, eviction, sampler, compression, has_next_obs, has_ragged, uses):
        max_uses, acknowledge = uses
        capacity, eviction = (None, dr.Fifo()) if acknowledge else (capacity, eviction)
        self.folder = Path(tempfile.mkdtemp())
        self.path, self.crashes, self.clock, self.highest_id = self.folder / "0", 0, 0, -1
        self.views = {}
        self.only_steps = eviction == dr.Reservoir()
        self.names = ["obs", "action", "reward", "terminated", "truncated", "score"]
        self.names += ["next_obs"] * has_next_obs + ["text", "items", "label"] * has_ragged
        self.has_camera = compression in ("jpeg", dr.H264(group=4))
        form = ((32, 64), "uint8") if self.has_camera else ((2,), "int64")
        plain = compression if compression in ("zstd", "blosc", None) else "auto"
        schema = {
            "obs": dr.Field(*form, compression=compression),
            "score": dr.Field((), "int64", mutable=True),
            "label": dr.Field((), str, mutable=True),
            "items": dr.Field((None,), "int16", compression=plain),
        }
        schema = {name: field for name, field in schema.items() if name in self.names}
        settings = {"capacity": capacity, "eviction": eviction, "max_uses": max_uses}
        self.open(sampler=sampler, schema=schema, seed=0, acknowledge=acknowledge, **settings)
        self.model = Model(
            capacity, eviction == dr.Fifo(), has_next_obs, max_uses, bool(acknowledge)
        )
        self.checkpoints, self.reader = {}, dr.open(self.path, "r")
        self.commit()
        self.extend(0, ["on"] * 3, None)
        self.flush()

    def open(self, **options):
        self.buffer = dr.open(self.path, flush_every=None, **options)
        self.has_begun = False

    def commit(self):
        self.committed = deepcopy(self.model)

    def resume(self, **options):
        self.open(**options)
        self.model.take_back_uses()
        self.model.recorded = set()
        for stream in [] if self.model.has_next_obs else self.model.history:
            self.model.cut(stream)
        self.commit()
        self.check(self.buffer, self.model)

    def teardown(self):
        if self.buffer is not None:
            self.check(self.buffer, self.model)
            self.buffer.close()
            self.reader.close()
            self.check_with_zarr()
            shutil.rmtree(self.folder)

    # Writing

    def values(self, previous, event):
        self.clock += 1
        tick = self.clock
        return {
            "obs": previous["next_obs"] if previous and event != "jump" else [tick, 7],
            "next_obs": [tick, -tick],
            "action": tick,
            "reward": float(tick % 5),
            "terminated": event == "terminated",
            "truncated": event == "truncated",
            "score": tick % 3,
            "label": "ü" * (tick % 3),
            "text": "é" * (tick % 40),
            "items": [tick % 100] * (tick % 7 * 9),
        }

    def next_values(self, stream, events):
        steps = self.model.history.get(stream, [None])[-1:]
        for event in events:
            steps.append(self.values(steps[-1], event))
        if not self.has_begun:  # The first step after opening is preceded by a commit.
            self.commit()
        self.has_begun = True
        return steps[1:]

    def columns(self, steps):
        columns = {name: [self.given(name, step[name]) for step in steps] for name in self.names}
        return columns | self.computed([2 * step["action"] for step in steps])

    def computed(self, values):
        return {name: values for name, is_computed in self.model.extras.items() if is_computed}

    def given(self, name, value):
        """Under a lossy codec, an observation's two numbers are drawn as a picture."""
        if self.has_camera and "obs" in name:
            return barcodes.draw(np.array(value, np.int16).view(np.uint8))
        return value

    def taken(self, name, value):
        return barcodes.read(value).view(np.int16) if self.has_camera and "obs" in name else value

    def note(self, ids, steps, streams, priority):
        for step_id, step, stream in zip(ids, steps, streams, strict=True):
            assert step_id > self.highest_id or (step_id == -1 and not self.model.is_fifo)
            self.highest_id = max(self.highest_id, step_id)
            self.model.add(int(step_id), step, stream, priority)
        self.adopt_evictions()

    def adopt_evictions(self):
        """A reservoir's choices are random, so the model checks them and then follows them."""
        if not self.model.is_fifo:
            kept, room = set(self.buffer.ids().tolist()), self.model.capacity or 10**9
            assert kept <= self.model.live.keys()
            assert len(kept) <= room
            if self.only_steps or len(self.model.live) <= room:
                assert len(kept) == min(len(self.model.live), room)
            self.model.remove(self.model.live.keys() - kept)

    @rule(stream=STREAMS, events=st.lists(EVENTS, min_size=1, max_size=20), priority=PRIORITIES)
    def add(self, stream, events, priority):
        for step in self.next_values(stream, events):
            fields = {name: step[name] for name in self.names} | self.computed(2 * step["action"])
            fields |= {n: np.array(self.given(n, step[n])) for n in self.names if "obs" in n}
            self.note(
                [self.buffer.add(fields, stream=stream, priority=priority)],
                [step],
                [stream],
                priority,
            )

    @rule(stream=STREAMS, events=st.lists(EVENTS, min_size=1, max_size=40), priority=PRIORITIES)
    def extend(self, stream, events, priority):
        steps = self.next_values(stream, events)
        ids = self.buffer.extend(self.columns(steps), stream=stream, priority=priority)
        self.note(ids, steps, [stream] * len(steps), priority)

    @rule(rounds=st.lists(st.tuples(EVENTS, EVENTS, EVENTS), min_size=1, max_size=8))
    def add_batch(self, rounds):
        streams = [0, 1, "agent"]
        for events in rounds:
            steps = [self.next_values(s, [e])[0] for s, e in zip(streams, events, strict=True)]
            ids = self.buffer.add_batch(self.columns(steps), streams=streams)
            self.note(ids, steps, streams, None)

    @rule(stream=STREAMS)
    def end_episode(self, stream):
        if stream in self.model.history:
            self.buffer.end_episode(stream, metadata={"at": self.clock})
            episode = self.model.latest[stream]
            if episode in self.model.episodes():
                self.model.metadata[episode] = {"at": self.clock}
            self.model.cut(stream)

    # Editing

    def some_ids(self, data):
        return data.draw(st.lists(st.sampled_from([-1, 0, 10**15, *self.model.live]), max_size=12))

    @rule(data=st.data())
    def delete(self, data):
        ids = self.some_ids(data)
        assert self.buffer.delete(ids) == self.model.delete(ids)

    @rule(data=st.data())
    def delete_episode(self, data):
        if episodes := self.model.episodes():
            chosen = data.draw(st.sampled_from(list(episodes)))
            self.buffer.delete_episodes([chosen])
            self.model.delete([step["id"] for step in episodes[chosen]])

    @rule(below=st.integers(0, 2))
    def expire(self, below):
        stale = [step["id"] for step in self.model.unspent() if step["score"] < below]
        assert self.buffer.expire("score", below=below) == self.model.remove(stale)

    @precondition(lambda self: not self.model.awaits_checkpoints)
    @rule(capacity=st.sampled_from([None, 4, 25, 70]))
    def resize(self, capacity):
        self.buffer.resize(capacity)
        self.model.capacity = capacity
        self.model.evict()
        self.adopt_evictions()

    @rule(data=st.data())
    def update(self, data):
        ids = self.some_ids(data)
        values = [data.draw(st.integers(0, 20)) for _ in ids]
        live = [(i, value) for i, value in zip(ids, values, strict=True) if i in self.model.live]
        assert self.buffer.update_priorities(ids, values) == len(live)
        labels = {"label": ["ü" * value for value in values]} if "label" in self.names else {}
        assert self.buffer.update(ids, score=values, **labels) == len(live)
        for step_id, value in live:
            self.model.live[step_id] |= {"priority": value, "score": value, "label": "ü" * value}
            self.model.highest = max(self.model.highest, value)

    @rule(data=st.data(), value=st.none() | st.integers(0, 2))
    def tag(self, data, value):
        self.buffer.update_metadata({"tag": value})
        self.model.about = {} if value is None else {"tag": value}
        if episodes := list(self.model.episodes()):
            chosen = data.draw(st.lists(st.sampled_from(episodes), max_size=3))
            self.buffer.update_episodes(chosen, {"tag": value})
            for episode in chosen:
                others = {
                    k: v for k, v in self.model.metadata.get(episode, {}).items() if k != "tag"
                }
                self.model.metadata[episode] = others | self.model.about
        self.commit()

    @rule(data=st.data(), start=st.integers(0, 3), stop=st.sampled_from([None, -1, 4]))
    def trim(self, data, start, stop):
        if episodes := [i for i, steps in self.model.episodes().items() if steps[start:stop]]:
            chosen = data.draw(st.sampled_from(episodes))
            self.buffer.trim(chosen, start, stop)
            self.model.trim(chosen, start, stop)
            self.commit()

    @rule(names=st.permutations(EXTRAS), is_computed=st.booleans(), action=st.integers(0, 2))
    def edit_fields(self, names, is_computed, action):
        (name, other), extras = names, self.model.extras
        if name not in extras or action == 0:
            fill = (lambda episode: 2 * episode["action"]) if is_computed else 7
            self.buffer.add_field(name, dr.Field((), "int64"), fill=fill, replace=True)
            extras[name] = is_computed
        elif other not in extras and action == 1:
            self.buffer.rename_field(name, other)
            extras[other] = extras.pop(name)
        else:
            self.buffer.drop_field(name)
            del extras[name]
        self.commit()

    # Reading

    def window(self, n_step, stack, shifts):
        if self.only_steps:
            n_step, stack, shifts = 1, None, None
        options = {"n_step": n_step, "gamma": GAMMA, "stack": stack}
        options["offsets"] = shifts and {"action": shifts}
        return options, lambda step: self.model.transition(step, n_step, GAMMA, stack, shifts)

    def check_transitions(self, batch, expected):
        for row, step_id in enumerate(batch.ids.tolist()):
            wanted = expected[step_id]
            self.check_row(batch, row, wanted)
            assert batch.discounts[row] == wanted["discount"]
            assert batch.episode_ids[row] == self.model.live[step_id]["episode"]
            assert "valid" not in wanted or batch.valid["action"][row].tolist() == wanted["valid"]

    def check_row(self, batch, row, step):
        assert set(batch) - {"is_first", *EXTRAS} == set(self.names)
        for name in self.names:
            value = self.taken(name, np.asarray(batch[name][row]))
            if name == "items":
                assert not value[batch.lengths[name][row] :].any()
                value = value[: batch.lengths[name][row]]
            assert value.tolist() == step[name], name

    def check_runs(self, batch, runs):
        for row, run in enumerate(runs):
            padding = [-1] * (batch.ids.shape[1] - len(run))
            assert batch.ids[row].tolist() == [step["id"] for step in run] + padding
            assert (batch.mask[row] == (batch.ids[row] >= 0)).all()
            for column, step in enumerate(run):
                self.check_row(batch, (row, column), step)
            for name in self.names:
                assert not any(np.ravel(batch[name][row, len(run) :]))
        self.model.count_uses(batch.ids.ravel().tolist())

    def turns(self, eligible, n, replace):
        most = n if replace else 1
        left = [(self.model.max_uses or 10**9) - self.model.live[i]["uses"] for i in eligible]
        return dict(zip(eligible, (min(most, each) for each in left), strict=True))

    @rule(n=FEW, window=WINDOWS, replace=st.booleans(), last=st.none() | FEW)
    def sample(self, n, window, replace, last):
        options, cut = self.window(**window)
        source = self.buffer if last is None else self.buffer.view(last=last)
        expected = self.model.eligible(cut, self.model.unspent()[-(last or 0) :])
        turns = self.turns(expected, n, replace)
        if sum(turns.values()) < n:
            with pytest.raises(dr.NotEnoughData):
                source.sample(n, replace=replace, **options)
            return
        batch = source.sample(n, replace=replace, **options)
        ids = batch.ids.tolist()
        assert len(ids) == n
        assert all(ids.count(step_id) <= turns[step_id] for step_id in ids)
        self.check_transitions(batch, expected)
        if isinstance(self.buffer.sampler, dr.Prioritized):
            masses = {i: step["priority"] + 0.5 for i, step in self.model.live.items()}
            weights = [(min(masses.values()) / masses[i]) ** 0.4 for i in ids]
            np.testing.assert_allclose(batch.weights, weights, rtol=1e-6)
        self.model.count_uses(ids)

    @rule(window=WINDOWS)
    def get(self, window):
        options, cut = self.window(**window)
        expected = self.model.eligible(cut)
        self.check_transitions(self.buffer.get(list(expected), **options), expected)
        for step_id in list(self.model.live.keys() - expected.keys())[:3]:
            with pytest.raises(KeyError):
                self.buffer.get([step_id], **options)

    @precondition(lambda self: not self.only_steps)
    @rule(n=FEW, length=FEW, pad=st.booleans(), across=st.booleans())
    def sample_sequences(self, n, length, pad, across):
        expected = self.model.eligible(lambda step: self.model.sequence(step, length, pad, across))
        unspent = {step["id"] for step in self.model.unspent()}
        expected = {i: run for i, run in expected.items() if all(s["id"] in unspent for s in run)}
        if sum(self.turns(expected, n, True).values()) < n:
            with pytest.raises(dr.NotEnoughData):
                self.buffer.sample_sequences(n, length, pad=pad, across_episodes=across)
            return
        try:
            batch = self.buffer.sample_sequences(n, length, pad=pad, across_episodes=across)
        except dr.NotEnoughData:  # Each sequence drawn may use up those that overlap it.
            assert self.model.max_uses and len(expected) <= (n - 1) * (2 * length - 1)
            return
        runs = [expected[first] for first in batch.ids[:, 0].tolist()]
        for row, run in enumerate(runs if across else []):
            assert batch["is_first"][row, : len(run)].tolist() == list(
                map(self.model.is_first, run)
            )
        self.check_runs(batch, runs)

    @rule(n=st.integers(1, 3), by=st.sampled_from(["reward", "score"]), size=st.none() | FEW)
    def sample_groups(self, n, by, size):
        groups = {}
        for step in self.model.unspent():
            groups.setdefault(step[by], []).append(step)
        if sum(len(group) >= (size or 1) for group in groups.values()) < n:
            with pytest.raises(dr.NotEnoughData):
                self.buffer.sample_groups(n, by, size=size)
            return
        batch = self.buffer.sample_groups(n, by, size=size)
        firsts = [self.model.live[first] for first in batch.ids[:, 0].tolist()]
        assert len({first[by] for first in firsts}) == n
        runs = [groups[first[by]] for first in firsts]
        if size:
            runs = [run[run.index(first) :][:size] for run, first in zip(runs, firsts, strict=True)]
            assert all(len(run) == size for run in runs)
        self.check_runs(batch, runs)

    @precondition(lambda self: not self.only_steps)
    @rule(n=st.integers(1, 3))
    def sample_episodes(self, n):
        whole = {
            i: steps for i, steps in self.model.episodes().items() if self.model.is_whole(steps)
        }
        turns = [self.turns([s["id"] for s in steps], n, True) for steps in whole.values()]
        if sum(min(each.values()) for each in turns) < n:
            with pytest.raises(dr.NotEnoughData):
                self.buffer.sample_episodes(n)
            return
        episodes = self.buffer.sample_episodes(n)
        for episode in episodes:
            assert episode.ids.tolist() == [step["id"] for step in whole[episode.id]]
        self.model.count_uses([step_id for each in episodes for step_id in each.ids.tolist()])

    # Lasting

    @rule(compact=st.booleans())
    def flush(self, compact=False):
        self.buffer.compact() if compact else self.buffer.flush()
        self.commit()
        self.reader.refresh()
        self.check(self.reader, self.model, endings=self.model.has_next_obs)

    @rule(sampler=SAMPLERS, cache=st.sampled_from([0, "1MB"]))
    def reopen(self, sampler, cache):
        self.buffer.close()
        self.check_with_zarr()
        self.resume(sampler=sampler, cache=cache)

    @rule()
    def crash(self):
        self.crashes += 1
        copy = self.folder / str(self.crashes)
        with suppress(shutil.Error):  # A seal may be renaming its files.
            shutil.copytree(self.path, copy)
        self.buffer.close()
        self.path, self.model, self.reader = copy, self.committed, dr.open(copy, "r")
        self.model.crash()
        self.resume()

    @rule(name=st.sampled_from("ab"))
    def checkpoint(self, name):
        self.buffer.checkpoint(name, metadata={"at": self.clock})
        self.model.acknowledge()
        self.commit()
        self.checkpoints[name] = self.committed
        self.commit()
        assert self.buffer.checkpoints[name] == {"at": self.clock}

    @precondition(lambda self: self.checkpoints)
    @rule(data=st.data(), action=st.sampled_from(["rewind", "rewind", "read", "delete"]))
    def use_checkpoint(self, data, action):
        name = data.draw(st.sampled_from(sorted(self.checkpoints)))
        if action == "read":
            with dr.open(self.path, "r", checkpoint=name) as past:
                self.check(past, self.checkpoints[name], endings=self.model.has_next_obs)
        elif action == "delete":
            self.buffer.delete_checkpoint(name)
            del self.checkpoints[name]
            self.commit()
        else:
            self.buffer.close()
            self.model, left = deepcopy(self.checkpoints[name]), self.model
            before = self.checkpoint_commits()
            self.resume(checkpoint=name)
            self.note_rewind(left, self.checkpoints[name], before)
        assert self.buffer.checkpoints.keys() == self.checkpoints.keys()

    def checkpoint_commits(self):
        with Scan(self.path) as scan:
            return {name: entry["commit"] for name, entry in scan.checkpoints.items()}

    def note_rewind(self, left, target, before):
        """Whether steps that came and went again are worth keeping is up to the buffer."""
        older = self.checkpoints.get("before-rewind")
        if self.checkpoint_commits() == before:
            assert left.curated().items() <= target.curated().items()
            assert left.max_uses or left.live.keys() == target.live.keys()
            assert (left.about, left.extras) == (target.about, target.extras)
            return
        if older and not all(model.capacity or model.max_uses for model in (older, left)):
            numbers = [int(name[14:] or 0) for name in before if name.startswith("before")]
            self.checkpoints[f"before-rewind-{max(numbers) + 1}"] = older
        self.checkpoints["before-rewind"] = left

    def check(self, buffer, model, endings=True):
        held = model.unspent() if buffer is self.buffer else list(model.live.values())
        assert buffer.ids().tolist() == [step["id"] for step in held]
        assert len(buffer) == len(held)
        assert buffer.priorities(buffer.ids()).tolist() == [step["priority"] for step in held]
        shown, steps = {step["episode"] for step in held}, buffer.get(buffer.ids())
        expected = {i: members for i, members in model.episodes().items() if i in shown}
        assert (buffer.metadata, steps.keys() & EXTRAS) == (model.about, model.extras.keys())
        for name, is_computed in model.extras.items():
            assert (steps[name] == (2 * steps["action"] if is_computed else 7)).all()
        tagged = [i for i in expected if (model.about | model.metadata.get(i, {})).get("tag") == 1]
        assert buffer.episodes.find("tag=1").tolist() == tagged
        assert [episode.id for episode in buffer.episodes] == list(expected)
        for episode in buffer.episodes:
            assert episode.ids.tolist() == [step["id"] for step in expected[episode.id]]
            assert not endings or episode.ended == model.endings[episode.id]
            assert episode.metadata == model.metadata.get(episode.id, {})
            for row, step in enumerate(expected[episode.id]):
                self.check_row(episode, row, step)
                self.check_row(buffer.episodes[episode.id], row, step) if row == 0 else None

    @rule(below=st.integers(1, 3))
    def view_steps(self, below):
        """The views are kept, so that they have to follow whatever happens between two turns."""
        if "label" not in self.names or not len(self.buffer):
            return
        conditions = f"score<{below + 5}", f"label~{'ü' * below}"
        if self.views.get(below, (None,))[0] is not self.buffer:
            self.views[below] = self.buffer, self.buffer.view(steps=conditions, seed=0)
        expected = [each["id"] for each in self.model.unspent() if 0 <= each["score"] - below < 5]
        assert self.views[below][1].ids().tolist() == expected

    def check_with_zarr(self):
        group, steps = zarr.open_group(self.path, mode="r"), list(self.model.live.values())
        live = group["_index/live"]
        if live.shape[0] > 400 and self.clock % 4:  # Zarr is slow with chunks this small.
            return
        rows = np.flatnonzero(live[:])
        rows = rows[group["_index/id"][:][rows].argsort()]
        for array, name in {"_index/episode": "episode", "obs": "obs", "score": "score"}.items():
            assert self.taken(name, group[array][:][rows]).tolist() == [
                step[name] for step in steps
            ]
        if self.model.has_next_obs:
            after = self.taken("obs", group["obs"][:][rows + 1])
            assert after.tolist() == [step["next_obs"] for step in steps]
        for row, step in list(zip(rows, steps, strict=True))[:2] if "text" in self.names else []:
            start, stop = group["text/offsets"][row]
            assert group["text/values"][start:stop].tobytes().decode() == step["text"]


@pytest.mark.timeout(3600)
def test_the_buffer_behaves_as_the_model(monkeypatch, pytestconfig, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shrink(monkeypatch.setattr, run_steps=10)
    need("av")
    need("simplejpeg")
    options = settings(
        max_examples=EXAMPLES if pytestconfig.getoption("--slow") else FEW_EXAMPLES,
        stateful_step_count=40,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "most steps do not continue|episodes keep starting")
        warnings.filterwarnings("ignore", "rewinds have kept")
        warnings.filterwarnings("ignore", "no episode has the key|the stream has no open episode")
        run_state_machine_as_test(BufferAgainstModel, settings=options)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.filterwarnings("ignore:most steps do not continue|episodes keep starting")
@pytest.mark.parametrize("seed", range(max(EXAMPLES // 20, 1)))
def test_the_buffer_behaves_as_the_model_with_the_real_limits(path, seed):
    """Calls of up to a million steps, beside a timer, with a reader that lags."""
    options, chance = large.settings(seed), random.Random(seed)
    journal = large.Journal(options["capacity"])
    workload = large.Workload(
        path, journal, lambda *report: None, seed, flush_every=0.05, **options
    )
    workload.run(0)
    for _ in range(60):
        workload.make(call := workload.choose())
        journal.model = journal.model.after(call)
        large.check_draw(workload.buffer, journal.model)
        if call.name in ("flush", "checkpoint", "rewind") and chance.random() < 0.4:
            journal.check_reader(path)
    workload.buffer.close()
    journal.check(path)
