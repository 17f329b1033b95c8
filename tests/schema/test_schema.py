"""Values come back bit for bit, or are refused by name."""

import numpy as np
import pytest
import zarr

import diskreplay as dr
from tests.support import disk_use

DTYPES = ["bool", "uint8", "int16", "uint64", "float16", "float32", "float64", "complex64"]


def test_dtypes_round_trip_and_an_integer_reward_does_not_truncate_later_ones(path):
    first = {"u": np.uint8(255), "h": np.float16(0.1), "b": True, "big": 2**53 + 1, "f": 0.1}
    with dr.open(path) as buf:
        ids = [buf.add(first, reward=0), buf.add(first, reward=0.5)]
    batch = dr.open(path, "r").get(ids)
    assert {name: batch[name][1] for name in first} == first
    assert [batch[name].dtype for name in first] == ["uint8", "float16", "bool", "int64", "float64"]
    assert (batch["reward"].tolist(), batch["reward"].dtype) == ([0, 0.5], "float32")


@pytest.mark.parametrize("compression", ["auto", "zstd", "blosc", None])
def test_every_bit_pattern_survives_each_compression_and_plain_zarr_agrees(path, compression):
    random = np.random.default_rng(0)
    steps = {
        name: random.integers(0, 2 if name == "bool" else 256, (700, 5, 8), "u1").view(name)
        for name in DTYPES
    }
    schema = {n: dr.Field(v.shape[1:], n, compression=compression) for n, v in steps.items()}
    with dr.open(path, schema=schema) as buf:
        ids = buf.extend(steps)
    batch, group = dr.open(path, "r").get(ids), zarr.open_group(path, mode="r")
    for name, values in steps.items():
        assert batch[name].tobytes() == group[name][:].tobytes() == values.tobytes()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 256),
        ("uint8", -1),
        ("int64", 0.5),
        ("int64", float("nan")),
        ("int64", 2**63),
        ("int64", 2**70),
        ("uint64", np.int64(-1)),
        ("bool", 2),
        ("float32", 2**24 + 1),
        ("float64", 2**53 + 1),
        ("float16", 1e6),
        ("float32", 1j),
        ("float32", "1.5"),
        ("float32", None),
        ("float32", [1.0]),
        (str, 3),
    ],
)
def test_a_lossy_value_is_refused_on_the_first_step_and_on_later_ones(path, dtype, value):
    with dr.open(path, schema={"x": dr.Field((), dtype)}) as buf:
        for count in range(4):
            with pytest.raises(dr.SchemaError, match="'x'"):
                buf.add(x=value)
            assert len(buf) == count
            buf.add(x=np.zeros((), dtype)[()])


def test_later_floats_are_rounded_to_a_narrower_one(path):
    with dr.open(path) as buf:
        ids = [buf.add(x=value) for value in (np.float32(1), 0.1, float("inf"), 7)]
        assert buf.get(ids)["x"].tolist() == [1, np.float32(0.1), np.inf, 7]


def test_a_list_that_numpy_would_round_is_refused(path):
    with dr.open(path) as buf, pytest.raises(dr.SchemaError, match="9007199254740993"):
        buf.extend({"x": [2**53 + 1, 0.5]})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"obs": {"a": np.zeros(2)}}, "'n' is missing"),
        ({"obs": {"a": np.zeros(2)}, "n": 1, "more": 1}, "'more' is not in the schema"),
        ({"obs": {"a": np.zeros(2), "b": 1}, "n": 1}, "'obs/b' is not in the schema"),
        ({"obs": {"a": np.zeros(3)}, "n": 1}, r"'obs/a' has shape \(2,\), and got shape \(3,\)"),
        ({"obs": {"a": np.zeros(1)}, "n": 1}, "'obs/a' has shape"),
        ({"obs": {"a": 0.0}, "n": 1}, "'obs/a' has shape"),
    ],
)
def test_a_step_that_does_not_fit_names_the_field(path, step, message):
    with dr.open(path) as buf:
        for _ in range(3):
            buf.add(obs={"a": np.ones(2)}, n=0)
        with pytest.raises(dr.SchemaError, match=message):
            buf.add(step)
        assert buf.get(buf.ids())["obs"]["a"].tolist() == [[1, 1]] * 3


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"terminated": [True, False]}, "a flag is one scalar"),
        ({"truncated": {"a": True}}, "a flag is one scalar"),
        ({"obs": [1, 2], "next_obs": [1, 2, 3]}, "'next_obs' has shape"),
        ({"obs": {"a": 1}, "next_obs": {"b": 1}}, "same parts"),
        ({"a": 1, "a/b": 2}, "'a' cannot both"),
        ({"": 1}, "1 to 200 bytes"),
        ({"when": np.datetime64("2020")}, "'when'"),
    ],
)
def test_a_first_step_that_cannot_be_a_schema_is_refused(path, step, message):
    with dr.open(path) as buf:
        with pytest.raises(dr.SchemaError, match=message):
            buf.add(step)
        assert buf.add(other=1) == 0


def test_ragged_and_text_fields_round_trip(path):
    edges = [np.arange(2 * n).reshape(n, 2) for n in (0, 3, 7)]
    texts = ["", "go", "日本語\0\ud800" * 60]
    with dr.open(path, schema={"edges": dr.Field((None, 2), "int32")}) as buf:
        ids = [buf.add(edges=e, text=text) for e, text in zip(edges, texts, strict=True)]
        buf.flush()
        readings = [buf.get(ids), dr.open(path, "r").get(ids)]
    for batch in [*readings, dr.open(path, "r").get(ids)]:
        assert batch["text"].tolist() == texts
        assert batch.lengths["edges"].tolist() == [0, 3, 7]
        assert batch["edges"].tolist() == [
            np.pad(e, ((0, 7 - len(e)), (0, 0))).tolist() for e in edges
        ]


def test_a_ragged_field_that_is_mostly_empty_round_trips(path):
    lengths = [3 * (t % 9 == 8) for t in range(60)]
    with dr.open(path, schema={"rare": dr.Field((None, 2), "int8")}) as buf:
        ids = [buf.add(rare=np.ones((length, 2), "int8")) for length in lengths]
    batch = dr.open(path, "r").get(ids)
    assert batch.lengths["rare"].tolist() == batch["rare"][..., 0].sum(axis=1).tolist() == lengths


def test_an_undeclared_ragged_field_says_how_to_declare_it(path):
    with dr.open(path) as buf:
        with pytest.raises(dr.SchemaError, match=r"'edges'.*ragged"):
            buf.extend({"edges": [np.zeros((3, 2)), np.zeros((7, 2))]})
        buf.add(edges=np.zeros((3, 2)))
        with pytest.raises(dr.SchemaError, match=r"'edges'.*dr.Field\(\(None, 2\)"):
            buf.add(edges=np.zeros((7, 2)))


def test_a_batch_with_ragged_fields_can_be_added_to_another_store(path, tmp_path):
    with dr.open(path, schema={"obs": dr.Field((None,), "int8")}) as buf:
        buf.add_episode({"obs": [[1], [], [2, 3]], "action": [0, 1]})
        with dr.open(tmp_path / "copy", schema=buf.schema) as copy:
            copy.add_episode(buf.episodes[0])
            assert copy.episodes[0].lengths["next_obs"].tolist() == [0, 2]


def test_awkward_names_and_nestings_stay_inside_the_store(path):
    names = ["..", "_log", "_index", "zarr.json", "a b.c", "c.0", "%2E", "__x", "é*", "flat/path"]
    step = {name: n for n, name in enumerate(names)}
    step |= {"up": {"..": {"..": 1}}, "agents": {0: (1, 2.5)}, "info": {}, "none": np.zeros((0, 3))}
    with dr.open(path) as buf:
        buf.add(step)
    batch = dr.open(path, "r").sample(1)
    assert [batch[name][0] for name in names] == list(range(len(names)))
    assert (batch["agents"][0][1][0], batch["info"], batch["none"].shape) == (2.5, {}, (1, 0, 3))
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]
    assert zarr.open_group(path, mode="r")["a b.c"][:].tolist() == [4]


def test_next_obs_takes_no_space_inside_an_episode_however_streams_interleave(path):
    frames = np.random.default_rng(0).integers(0, 256, (101, 8, 5000), "u1")
    with dr.open(path) as buf:
        for t in range(100):
            buf.add_batch({"obs": frames[t], "next_obs": frames[t + 1]})
        buf.flush()
        assert disk_use(path) < 1.05 * frames.nbytes + 2**20
    assert disk_use(path) < frames.nbytes + 2**18  # The shard's index, the reserve and the commit.
    reader = dr.open(path, "r")
    assert (reader.get(reader.ids())["next_obs"] == frames[1:].reshape(800, -1)).all()


def test_auto_compresses_only_where_it_gains(path):
    with dr.open(path) as buf:
        noise = np.random.default_rng(0).normal(size=(3000, 17)).astype("f4")
        buf.extend({"noise": noise, "picture": np.zeros((3000, 40, 40), "u1")})
    group = zarr.open_group(path, mode="r")
    used = {
        name: [type(c).__name__ for c in group[name].compressors] for name in ("noise", "picture")
    }
    assert used == {"noise": ["Crc32cCodec"], "picture": ["ZstdCodec", "Crc32cCodec"]}


def test_mutable_fields_start_as_zeros_and_annotate_is_all_or_nothing(path):
    with dr.open(path, schema={"value": dr.Field((2,), "f4", mutable=True)}) as buf:
        buf.extend({"reward": [1, 2, 3], "terminated": [False, True, False]})
        assert buf.update([1, 99], value=[[5, 6], [7, 8]]) == 1
        with pytest.raises(
            dr.SchemaError, match="'gain' got 2 values for the 1 steps of episode 1"
        ):
            buf.annotate("gain", lambda episode: [0.0, 0.0])
        assert "gain" not in buf.schema
        buf.annotate("gain", lambda episode: np.cumsum(episode["reward"]))
        buf.add(reward=4, terminated=False)
    batch = dr.open(path, "r").get([0, 1, 2, 3])
    assert batch["value"].tolist() == [[0, 0], [5, 6], [0, 0], [0, 0]]
    assert (
        batch["gain"].tolist()
        == zarr.open_group(path, mode="r")["gain"][:].tolist()
        == [1, 3, 3, 0]
    )
