"""RLlib's many spellings of the same steps, and the pickles among them."""

import base64
import json
import os
import pickle

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.support import endings, imported, joined, mentions, same


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


def batch(label, start, stop, ending=None, **more):
    rows = list(range(start, stop))
    flags = {
        key: [key == ending and row == stop - 1 for row in rows]
        for key in ("terminateds", "truncateds")
    }
    steps = {
        "obs": [[row] for row in rows],
        "new_obs": [[row + 1] for row in rows],
        "actions": rows,
    }
    return {
        "type": "SampleBatch",
        "eps_id": [label] * len(rows),
        **steps,
        "rewards": rows,
        **flags,
    } | more


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def actions(episodes):
    return [episode["action"].tolist() for episode in episodes]


def test_episodes_that_take_turns_across_files_are_put_together(tmp_path, path):
    (folder := tmp_path / "out").mkdir()
    write(folder / "output-2.json", batch(1, 0, 2), batch(2, 10, 12), batch(3, 20, 21))
    write(folder / "output-10.json", batch(2, 12, 13, "truncateds"), batch(1, 2, 4, "terminateds"))
    _, episodes = imported(folder, path)
    assert actions(episodes) == [[10, 11, 12], [0, 1, 2, 3], [20]]
    assert endings(episodes) == ["truncated", "terminated", "cut"]


def test_each_agent_gets_an_episode_of_its_own(tmp_path, path):
    policies = {"red": batch(1, 0, 2, "terminateds"), "blue": batch(1, 5, 7, "terminateds")}
    source = write(tmp_path / "a.json", {"type": "MultiAgentBatch", "policy_batches": policies})
    _, episodes = imported(source, path)
    assert actions(episodes) == [[0, 1], [5, 6]]
    assert [episode.metadata["policy"] for episode in episodes] == ["red", "blue"]


def test_columns_are_mapped_and_a_remark_is_left_out(tmp_path, path):
    source = write(tmp_path / "a.json", batch(1, 0, 2, logp=[5, 6], remarks="checked"))
    report, (episode,) = imported(source, path, map={"obs": "obs/x", "logp": "info/logp"})
    assert episode["next_obs/x"].tolist() == [[1], [2]] and episode["info/logp"].tolist() == [5, 6]
    assert mentions(report, "'remarks' is left out")


def test_old_time_outs_are_found_in_the_infos(tmp_path, path):
    old = {k: v for k, v in batch(1, 0, 2).items() if k not in ("terminateds", "truncateds")}
    old |= {"dones": [False, True], "infos": [{}, {"TimeLimit.truncated": True}]}
    report, episodes = imported(write(tmp_path / "a.json", old), path)
    assert endings(episodes) == ["truncated"] and mentions(report, "'infos' is left out")


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickled_arrays_are_decoded(tmp_path, path, protocol):
    seen = {"a": np.arange(8, dtype=">f4").reshape(2, 4).T, "b": (np.arange(4) > 1,)}
    obs = packed({"a": np.asfortranarray(seen["a"][:-1]), "b": (seen["b"][0][:-1],)}, protocol)
    after = packed({"a": seen["a"][1:], "b": (seen["b"][0][1:],)}, protocol)
    rewards = packed([np.float32(2)] * 3, protocol)
    source = write(tmp_path / "a.json", batch(1, 0, 3, obs=obs, new_obs=after, rewards=rewards))
    _, (episode,) = imported(source, path)
    same(episode["obs/a"], seen["a"][:-1].astype(np.float32))
    same(episode["next_obs/b/0"], seen["b"][0][1:])
    assert episode["reward"].tolist() == [2, 2, 2]


def test_a_pickle_that_would_run_code_is_refused_unrun(tmp_path, path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = write(tmp_path / "a.json", batch(1, 0, 1, extra=packed([Trap()])))
    with pytest.raises(dr.UsageError, match=r"line 1.*mkdir.*--exclude extra"):
        import_dataset(source, path)
    assert import_dataset(source, path, exclude="extra").steps == 1
    assert not (tmp_path / "ran").exists()


def doubling(times):
    value = [0]
    for _ in range(times):
        value = [value] * 8
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.array([None]), "objects"), (doubling(14), "repeats"), (doubling(20), "nested")],
    ids=["objects", "repeats", "nested"],
)
def test_other_pickles_are_refused(tmp_path, path, value, cause):
    with pytest.raises(dr.UsageError, match=cause):
        import_dataset(write(tmp_path / "a.json", batch(1, 0, 1, obs=packed(value))), path)


def test_parquet_rows_with_packed_observations(tmp_path, path):
    columns = batch("abc", 0, 3, "terminateds", agent_id=[None] * 3)
    del columns["type"]
    for key in ("obs", "new_obs"):
        columns[key] = [packed(np.float32(row)) for row in columns[key]]
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    _, (episode,) = imported(tmp_path / "a.parquet", path)
    same(episode["next_obs"], np.float32([[1], [2], [3]]))
    assert episode.metadata == {"eps_id": "abc"}


@pytest.mark.parametrize("finalized", [True, False])
def test_parquet_episodes_are_joined_without_their_lookback(tmp_path, path, finalized):
    def encode(array):  # As msgpack-numpy does.
        about = {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape}
        return about | {b"data": array.tobytes()}

    def chunk(start, stop, lookback):
        def buffer(stop):
            data = np.arange(start - lookback, stop, dtype=np.float32)[:, None]
            return {
                "data": data if finalized else list(data),
                "lookback": lookback,
                "finalized": finalized,
            }

        state = {"id_": "e", "t_started": start, "t": stop, "observations": buffer(stop + 1)}
        state |= {"actions": buffer(stop), "rewards": buffer(stop), "is_truncated": False}
        state |= {"extra_model_outputs": {"logp": buffer(stop)}, "is_terminated": stop == 5}
        return msgpack.packb(state, default=encode)

    (folder := tmp_path / "out" / "run-000001-00001").mkdir(parents=True)
    pq.write_table(pa.table({"item": [chunk(0, 3, 0), chunk(3, 5, 1)]}), folder / "0.parquet")
    _, episodes = imported(folder.parent, path)
    assert endings(episodes) == ["terminated"]
    for name, first in {"obs": 0, "next_obs": 1, "action": 0, "logp": 0}.items():
        same(joined(episodes, name), np.arange(first, first + 5, dtype=np.float32)[:, None])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
        lambda text: "\n".join(
            json.dumps(json.loads(x), indent=2) for x in text.splitlines()
        ).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "blank lines", "indented"],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, path, saved):
    source = write(tmp_path / "A.JSON", batch(1, 0, 2, "terminateds"), batch(2, 5, 6))
    source.write_bytes(saved(source.read_text()))
    assert actions(imported(source, path)[1]) == [[0, 1], [5]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(batch(2, 0, 2))[:-9], "is not valid JSON"),
        (json.dumps(batch(2, 0, 2, actions=[1])), "one length"),
        (json.dumps(batch(2, 0, 2, actions=[1, None])), "missing values"),
        ("[" * 100_000, "nested more than 64"),
        ('{"obs": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64"),
    ],
    ids=["cut short", "lengths", "null", "very deep", "deep"],
)
def test_a_bad_line_is_named(tmp_path, path, line, cause):
    (source := tmp_path / "a.json").write_text(f"{json.dumps(batch(1, 0, 2))}\n{line}\n")
    with pytest.raises(dr.UsageError, match=f"line 2.*{cause}"):
        import_dataset(source, path)
