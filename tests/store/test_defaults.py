"""Corners in which the default behaviour must still give the right value."""

import threading
import time

import numpy as np
import pytest
import zarr

import diskreplay as dr
from tests.support import episode


def test_a_tagged_episode_that_loses_every_step_and_goes_on_still_matches(path):
    buffer = dr.open(path, capacity=10)
    buffer.extend({"x": np.arange(3)}, stream="tagged")
    buffer.update_episodes([0], {"good": True})
    buffer.extend({"x": np.arange(10)}, stream="other")
    view = buffer.view(where="good=true")
    assert len(view) == 0
    buffer.extend({"x": [77, 78]}, stream="tagged")
    assert view.get(view.ids())["x"].tolist() == [77, 78]
    assert buffer.episodes.find("good=true").tolist() == [0]


def test_n_step_takes_every_next_field_from_the_last_step(path):
    buffer, t = dr.open(path), np.arange(10)
    pair = {"critic_obs": t, "next_critic_obs": t + 1}
    buffer.extend({"reward": t, **pair, "info": pair, "goal": {"a": t}, "next_goal": {"a": t + 1}})
    buffer.add_field("next_word", dr.Field((), "int64"), fill=lambda episode: episode["critic_obs"])
    batch = buffer.get([2, 8], n_step=3)
    for name in ("next_critic_obs", "info/next_critic_obs", "next_goal/a"):
        assert batch[name].tolist() == [5, 10]
    assert batch["critic_obs"].tolist() == batch["next_word"].tolist() == [2, 8]
    shifted = buffer.get([2], n_step=3, offsets={"next_critic_obs": [0, 1]})
    assert shifted["next_critic_obs"].tolist() == [[3, 4]]


@pytest.mark.parametrize("edit", ["add_field", "annotate", "rename_field"])
def test_an_edit_that_no_header_could_hold_changes_nothing(path, monkeypatch, edit):
    monkeypatch.setattr("diskreplay.storage.commit.MAX_HEADER_BYTES", 100_000)
    name = "/".join(["é" * 100] * 15)
    edits = {
        "add_field": lambda: buffer.add_field("a", dr.Field((8192,), "f8"), fill=np.arange(8192)),
        "annotate": lambda: buffer.annotate(name, lambda episode: episode["action"]),
        "rename_field": lambda: buffer.rename_field("reward", name),
    }
    with dr.open(path) as buffer:
        buffer.add_episode(episode(0, 5))
        buffer.add_field("b", dr.Field((2048,), "f8"), fill=np.arange(2048))
        with pytest.raises(dr.UsageError, match="limit"):
            edits[edit]()
        assert list(buffer.schema) == [*episode(0, 1), "b"]
        buffer.add_episode(episode(5, 5))
    with dr.open(path, "r") as buffer:
        assert buffer.get(buffer.ids())["action"].tolist() == list(range(10))


def test_compacting_before_a_new_field_does_not_change_what_max_bytes_evicts(tmp_path):
    def kept(compacts):
        chance = np.random.default_rng(0)
        buffer = dr.open(tmp_path / str(compacts), max_bytes="400kB", flush_every=None)
        buffer.extend({"x": chance.random((2500, 16))})
        buffer.delete(buffer.ids()[np.arange(len(buffer)) % 3 > 0])
        if compacts:
            buffer.compact()
        buffer.add_field("y", dr.Field((16,), "float64"), fill=lambda episode: episode["x"] ** 2)
        buffer.extend({"x": chance.random((700, 16)), "y": chance.random((700, 16))})
        assert buffer.stats()["evicted"]
        return buffer.ids().tolist()

    assert kept(compacts=True) == kept(compacts=False)


@pytest.mark.parametrize("limits", ["tiny", "real"])
@pytest.mark.parametrize("earlier", [None, 50])
def test_uses_count_from_when_the_limit_was_set(path, earlier, limits, request):
    if limits == "tiny":
        request.getfixturevalue("tiny")
    with dr.open(path, max_uses=earlier) as buffer:
        buffer.extend({"x": np.arange(100)})
        buffer.sample(100, replace=False)
    dr.open(path, max_uses=2).close()
    with dr.open(path) as buffer:
        buffer.sample(100, replace=False)
        assert len(buffer) == 100
    with dr.open(path, max_uses=2) as buffer:
        buffer.sample(100, replace=False)
        assert len(buffer) == 0


@pytest.mark.parametrize("empty", [dr.Buffer.clear, lambda buffer: buffer.delete(buffer.ids())])
def test_an_empty_store_forgets_its_highest_priority(path, empty):
    buffer = dr.open(path, sampler=dr.Prioritized())
    buffer.add(x=0, priority=1e6)
    empty(buffer)
    assert buffer.priorities([buffer.add(x=1)]).tolist() == [1]


@pytest.mark.parametrize("name", ["dones", "terminals"])
def test_a_flag_of_another_name_brings_one_warning_at_the_first_step(path, name):
    buffer = dr.open(path)
    with pytest.warns(UserWarning, match=f"{name}.*'terminated'.*'truncated'") as given:
        buffer.add({"reward": 1.0, name: False})
        assert len(given) == 1
        buffer.add({"reward": 1.0, name: True})
    assert [each.filename for each in given] == [__file__]


class Counter:
    def __init__(self):
        self.count, self.threads = 0, set()

    def __call__(self, batch):
        self.count += batch.size
        return batch

    def state_dict(self):
        self.threads.add(threading.current_thread())
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("on", ["add", "sample"])
def test_the_timer_commits_a_connector_s_state_without_calling_it(path, on):
    buffer = dr.open(path, flush_every=0.01)
    counter = buffer.use(Counter(), on=on)
    buffer.extend({"x": np.arange(5)})
    buffer.sample(5)
    reader, deadline = dr.open(path, "r"), time.monotonic() + 30
    copy = reader.use(Counter())
    while copy.count != 5 and time.monotonic() < deadline:
        reader.refresh()
    assert copy.count == 5
    assert counter.threads == {threading.current_thread()}


@pytest.mark.parametrize("on", ["add", "sample"])
@pytest.mark.parametrize("call", [dr.Buffer.compact, lambda buffer: buffer.drop_field("y")])
def test_a_connector_may_not_compact_or_change_fields(path, on, call):
    buffer = dr.open(path)
    buffer.add(x=0, y=0)
    buffer.use(lambda batch: (call(buffer), batch)[1], on=on)
    with pytest.raises(dr.UsageError, match=r"connector.*cannot"):
        buffer.add(x=1, y=1) if on == "add" else buffer.sample(1)
    assert len(buffer) == 1


@pytest.mark.parametrize("edit", [lambda b: b.delete([1]), lambda b: b.update([1], score=5)])
def test_plain_zarr_refuses_a_store_whose_writer_has_changed_what_it_would_show(path, edit):
    with dr.open(path, schema={"score": dr.Field((), "int64", mutable=True)}) as buffer:
        buffer.extend({"x": np.arange(5)})
    with dr.open(path) as buffer:
        edit(buffer)
        buffer.flush()
        with pytest.raises(KeyError):
            zarr.open_group(path, mode="r")["_index/live"]
    assert zarr.open_group(path, mode="r")["_index/live"][:].sum() >= 4
