"""The writing calls, episodes' boundaries, and what is refused."""

import warnings
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.storage import commit
from tests.support import episode, need


def step(obs, next_obs, **flags):
    flags = {"terminated": False, "truncated": False, **flags}
    return {"obs": obs, "reward": 0.0, "next_obs": next_obs, **flags}


def test_the_last_transition_of_a_truncated_episode_keeps_its_final_observation(path):
    with dr.open(path) as buf:
        ids = [buf.add(step(1, 2)), buf.add(step(2, 3, truncated=True)), buf.add(step(100, 101))]
    batch = dr.open(path, "r").get(ids)
    assert batch["obs"].tolist() == [1, 2, 100]
    assert batch["next_obs"].tolist() == [2, 3, 101]
    assert not batch["terminated"].any()


def test_input_is_copied_before_the_call_returns(path):
    with dr.open(path) as buf:
        obs = np.zeros(3)
        for value in range(50):
            obs[:] = value
            buf.add(obs=obs)
        assert buf.get(buf.ids())["obs"][:, 0].tolist() == list(range(50))


def test_a_batch_belongs_to_its_caller(path):
    with dr.open(path) as buf:
        buf.add_episode(episode(1, 5))
        for batch in (buf.sample(9), buf.episodes[0], buf.get(buf.ids())):
            for array in (*batch.values(), batch.ids):
                array[:] = 0
        assert buf.get(buf.ids())["action"].tolist() == [1, 2, 3, 4, 5]


def test_add_episode_takes_one_more_observation_in_place_of_next_obs(path):
    with dr.open(path) as buf:
        steps = {
            "obs": {"x": np.arange(4), "y": (np.arange(4.0), list("abcd"))},
            "action": [7, 8, 9],
        }
        first = buf.add_episode(steps, metadata={"seed": np.int64(3)})
        assert buf.add_episode(steps) == first + 1
    stored = dr.open(path, "r").episodes[first]
    assert stored["obs"]["x"].tolist() == [0, 1, 2]
    assert stored["next_obs"]["y"][1].tolist() == ["b", "c", "d"]
    assert stored["next_obs/y/0"].tolist() == [1, 2, 3]
    assert (stored.ended, stored.metadata, stored.size) == ("cut", {"seed": 3}, 3)


def test_add_episode_refuses_what_is_not_one_episode(path):
    two = {name: np.concatenate([values, values]) for name, values in episode(0, 3).items()}
    with dr.open(path) as buf:
        with pytest.raises(dr.UsageError, match="step 2 of 6 ends one"):
            buf.add_episode(two)
        with pytest.raises(dr.UsageError, match="next_obs of step 2 differs"):
            buf.add_episode({**two, "terminated": np.zeros(6, bool)})
        assert (len(buf), buf.schema) == (0, {})


def test_end_episode_gives_metadata_to_the_last_episode_when_none_is_open(path):
    with dr.open(path) as buf:
        buf.extend(episode(0, 3))
        buf.end_episode(metadata={"won": True})
        assert (buf.episodes[0].ended, buf.episodes[0].metadata) == ("terminated", {"won": True})
        with pytest.raises(dr.UsageError, match="must be JSON"):
            buf.end_episode(metadata={"bad": object()})
        with pytest.raises(dr.UsageError, match="stream 'other' has no episode"):
            buf.end_episode("other", metadata={})


def test_done_counts_as_terminated_only_without_it(path, tmp_path):
    with dr.open(path) as buf:
        buf.extend({"done": [0, 1, 0]})
        assert [each.ended for each in buf.episodes] == ["terminated", "open"]
        assert buf.get(buf.ids(), gamma=0.5).discounts.tolist() == [0.5, 0, 0.5]
    with dr.open(tmp_path / "both") as buf:
        buf.extend({"done": [0, 1, 0], "terminated": [0, 0, 0]})
        assert len(buf.episodes) == 1


def scripted_rows(mode):
    """Two environments, with episodes of 2 and of 3 steps, as each autoreset mode shows them."""
    streams = []
    for env, length in enumerate((2, 3)):
        rows = []
        for start in range(100 * env, 100 * env + 10 * (6 // length), 10):
            for t in range(length):
                last = t == length - 1
                after = start + 10 if last and mode == "same_step" else start + t + 1
                rows.append(
                    (step(start + t, after, terminated=last), start + t + 1 if last else None)
                )
            if mode == "next_step":
                rows.append((step(start + length, start + 10), None))
        streams.append(rows)
    return streams


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_every_autoreset_mode_stores_the_same_episodes(path, mode):
    streams = scripted_rows(mode)
    with dr.open(path) as buf:
        for t in range(len(streams[0])):
            rows, finals = zip(*(rows[min(t, len(rows) - 1)] for rows in streams), strict=True)
            steps = {name: [row[name] for row in rows] for name in rows[0]}
            final_obs = np.array(finals, object) if mode == "same_step" else None
            mask = [t < len(rows) for rows in streams]
            buf.add_batch(steps, mask=mask, autoreset=mode, final_obs=final_obs)
        stored = sorted((e["obs"].tolist(), e["next_obs"].tolist(), e.ended) for e in buf.episodes)
    starts = {0: 2, 10: 2, 20: 2, 100: 3, 110: 3}
    assert stored == [
        (list(range(s, s + n)), list(range(s + 1, s + n + 1)), "terminated")
        for s, n in starts.items()
    ]


def test_an_ending_row_needs_its_final_observation(path):
    steps = {"obs": [0, 5], "next_obs": [1, 6], "terminated": [False, True]}
    with dr.open(path) as buf:
        with pytest.raises(dr.SchemaError, match="row 1 ends an episode"):
            buf.add_batch(steps, final_obs=[None, None])
        assert len(buf) == 0


def test_a_forgotten_stream_warns_once(path):
    with dr.open(path) as buf, pytest.warns(UserWarning, match="pass stream=") as caught:
        for t in range(100):
            buf.add(step(1000 * (t % 2) + t, 1000 * (t % 2) + t + 2))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_forgotten_autoreset_warns_once(path):
    with dr.open(path) as buf, pytest.warns(UserWarning, match="autoreset=") as caught:
        for t in range(40):
            buf.add_batch({"obs": [t], "next_obs": [t + 1], "terminated": [t % 5 == 4]})
    assert [warning.filename for warning in caught] == [__file__]


def test_one_step_episodes_are_no_cause_for_a_warning(path):
    with dr.open(path) as buf, warnings.catch_warnings(action="error"):
        for t in range(100):
            buf.add(step(2 * t, 2 * t + 1, terminated=True))
        assert len(buf.episodes) == 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buf: buf.add(x=1, stream=1.5), "not 1.5"),
        (lambda buf: buf.add(x=1, priority=-1.0), "-1.0"),
        (lambda buf: buf.add(x=1, priority=float("nan")), "nan"),
        (lambda buf: buf.add({"x": 1}, x=2), "both"),
        (lambda buf: buf.add([1]), "mapping"),
        (lambda buf: buf.extend({"x": 1}), "one value for each step"),
        (lambda buf: buf.extend({"x": [1, 2]}, priority=[1, 2, 3]), "one number or 2"),
        (lambda buf: buf.add_batch({"x": [1, 2]}, streams=[3, 3]), "twice"),
        (lambda buf: buf.add_batch({"x": [1, 2]}, streams=[3]), "each of the 2 rows"),
        (lambda buf: buf.add_batch({"x": [1, 2]}, mask=[True]), "mask"),
        (lambda buf: buf.add_batch({"x": [1, 2]}, autoreset="soon"), "'soon'"),
        (lambda buf: buf.add_episode({"x": []}), "at least one step"),
        (lambda buf: buf.update([0], x=[1]), "'x' is not a mutable field"),
        (lambda buf: buf.resize(0), "not 0"),
    ],
)
def test_a_refused_write_names_its_cause_and_changes_nothing(path, call, message):
    with dr.open(path) as buf:
        ids = [buf.add(x=x) for x in range(3)]
        with pytest.raises(dr.UsageError, match=message):
            call(buf)
        assert buf.add(x=3) == ids[-1] + 1
        assert buf.episodes[0]["x"].tolist() == [0, 1, 2, 3]


def test_tensors_go_in_and_come_out(path):
    torch = need("torch")
    with dr.open(path) as buf:
        for value in (1.0, 2.0, 3.0):
            obs = torch.full((2,), value, requires_grad=True)
            buf.add(obs=obs, half=obs.to(torch.bfloat16), action=torch.tensor(3), note="a")
        batch = buf.get(buf.ids()).to_torch("cpu")
    assert batch["obs"].tolist() == batch["half"].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert all(map(torch.is_tensor, [batch["action"], batch.ids, batch.weights, batch.discounts]))
    assert batch["note"].tolist() == ["a"] * 3


def test_a_slice_of_a_large_batch_is_not_overwritten_by_later_ones(path):
    with dr.open(path, seed=0) as buf:
        buf.extend({"obs": np.arange(200, dtype="u1").repeat(8000).reshape(200, -1)})
        kept = [(batch.ids[3], batch["obs"][3, :5]) for batch in map(buf.sample, [64] * 20)]
    assert all(part.tolist() == [step_id] * 5 for step_id, part in kept)


@pytest.mark.parametrize("metadata", [None, {"return": 2}])
def test_ending_an_ended_episode_does_not_let_the_reset_row_in(path, metadata):
    with dr.open(path) as buf:
        for obs, after in [(0, 1), (1, 2), (2, 100), (100, 101)]:
            row = {"obs": [obs], "next_obs": [after], "terminated": [after == 2]}
            buf.add_batch(row, autoreset="next_step")
            if after == 2:
                buf.end_episode(metadata=metadata)
        assert buf.get(buf.ids())["obs"].tolist() == [0, 1, 100]


def test_final_observations_may_be_stacked_like_next_obs(path):
    steps = {"obs": ([0, 5],), "next_obs": ([1, 100],), "terminated": [False, True]}
    with dr.open(path) as buf:
        batch = buf.get(buf.add_batch(steps, final_obs=(np.array([-1, 6]),)))
    batch["next_obs/0"] = batch["next_obs/0"] * 2
    assert batch["next_obs"][0].tolist() == [2, 12]


def test_a_connector_on_add_rounds_nothing_that_would_be_kept(path):
    with dr.open(path, schema=dict.fromkeys(["obs", "reward"], dr.Field((), "f8"))) as buf:
        buf.use(lambda batch: batch, on="add")
        ids = [buf.add(obs=obs, next_obs=0.1, reward=0.1) for obs in (np.float32(1), 0)]
        assert buf.get(ids)["next_obs"].tolist() == buf.get(ids)["reward"].tolist() == [0.1, 0.1]


def test_a_connector_cannot_add_in_the_middle_of_an_add(path):
    with dr.open(path) as buf:
        buf.use(lambda batch: buf.add(x=0) and batch, on="add")
        with pytest.raises(dr.UsageError, match="in the middle of another add"):
            buf.add(x=1)
        assert len(buf) == 0


def test_after_a_reset_by_hand_the_next_row_is_a_step(path):
    with dr.open(path) as buf:
        for obs, after in [(1, 2), (100, 101), (101, 102)]:
            row = {"obs": [obs], "next_obs": [after], "terminated": [after == 2]}
            buf.add_batch(row, autoreset="next_step")
            if after == 2:
                buf.end_episode()
        assert buf.get(buf.ids())["obs"].tolist() == [1, 100, 101]


def test_a_connector_may_lengthen_a_ragged_field_but_not_behind_its_lengths(path):
    with dr.open(path, schema={"tokens": dr.Field((None,), "int64")}) as buf:
        buf.use(lambda batch: {"tokens": [[*row, 9] for row in batch["tokens"]]}, on="add")
        assert buf.get([buf.add(tokens=[1, 2])])["tokens"].tolist() == [[1, 2, 9]]
        buf.use(lambda batch: {"tokens": np.ones((1, 5), "int64")}, on="add")
        with pytest.raises(dr.SchemaError, match="no longer matches"):
            buf.add(tokens=[1, 2])


def test_a_connector_that_two_buffers_share_reads_the_one_that_runs_it(tmp_path):
    class Again:
        def bind(self, reader):
            self.reader = reader

        def __call__(self, batch):
            return {"x": self.reader.get(batch.ids)["x"]}

    shared = Again()
    with dr.open(tmp_path / "a") as first, dr.open(tmp_path / "b") as second:
        for x, buf in enumerate((first, second)):
            buf.add(x=x), buf.use(shared)
        assert [buf.sample(1)["x"][0] for buf in (first, second, first)] == [0, 1, 0]


@pytest.mark.usefixtures("tiny")
def test_raw_bytes_count_each_ragged_and_text_value_at_its_size(path):
    values = [np.zeros(n % 9, np.int32) for n in range(61)]
    steps = {"obs": values[:-1], "next_obs": values[1:], "note": ["é" * (n % 3) for n in range(60)]}

    def size(ids):
        return sum(8 + 2 * (i % 3) + values[i].nbytes + values[i + 1].nbytes for i in ids)

    with dr.open(path, schema={"obs": dr.Field((None,), "int32")}, flush_every=None) as buf:
        buf.extend(steps | {"time": np.arange(60)})
        assert buf.stats()["raw_bytes"] == size(range(60))
        buf.delete([8, 20, 59])
        assert buf.stats()["raw_bytes"] == size(set(range(60)) - {8, 20, 59})
    with dr.open(path, "r") as reader, dr.open_many(path) as many:
        assert reader.stats()["raw_bytes"] == many.stats()["raw_bytes"] == size(reader.ids())


def drifting_frames(streams, rounds):
    """Noise, of which each stream changes one line a step."""
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (streams, 32, 32), np.uint8)
    for _ in range(rounds):
        before, frames = frames, frames.copy()
        frames[:, rng.integers(32)] = rng.integers(0, 256, (streams, 32))
        yield {"obs": before, "next_obs": frames}


@pytest.mark.parametrize("one_by_one", [False, True])
def test_many_streams_compress_nearly_as_well_as_few(tmp_path, one_by_one, monkeypatch):
    monkeypatch.setattr("diskreplay.native.maps.HEAP_LIMIT", 2**16)
    sizes = []
    for streams in 2, 128:
        path, given = tmp_path / str(streams), {}
        with dr.open(path, cache="4MB", flush_every=None) as buffer:
            for number, steps in enumerate(drifting_frames(streams, 12_800 // streams)):
                rows = [{name: v[s] for name, v in steps.items()} for s in range(streams)]
                if one_by_one:
                    ids = [buffer.add(row, stream=s) for s, row in enumerate(rows)]
                else:
                    ids = buffer.add_batch(steps)
                given[ids[-1]] = rows[-1]
                if number in (45, 50):
                    buffer.flush()
                    with dr.open(path, "r") as reader:
                        found = reader.get(list(given))["next_obs"]
                    assert np.array_equal(found, [row["next_obs"] for row in given.values()])
        with dr.open(path, "r") as reader:
            assert len(reader.episodes) == streams
            assert np.array_equal(
                reader.get(list(given))["obs"], [r["obs"] for r in given.values()]
            )
        sizes.append(sum(file.stat().st_size for file in (path / "obs").iterdir()))
    assert (
        sizes[1] < 2 * sizes[0]
    )  # Runs of 4 steps, as in a tail of the usual length, take 6 times.


def test_a_commit_holds_the_values_that_it_captured_though_their_slots_are_reused(path, tiny):
    with dr.open(path, flush_every=None) as buffer:
        buffer.extend({"x": np.arange(5)})
        encode = commit.encode

        def after_more_steps(header, blobs):
            if "tail/slots" in blobs:
                buffer.extend({"x": np.arange(5, 100)})
            return encode(header, blobs)

        with mock.patch.object(commit, "encode", after_more_steps):
            buffer.flush()
        with dr.open(path, "r") as reader:
            assert reader.get(reader.ids())["x"].tolist() == [0, 1, 2, 3, 4]
