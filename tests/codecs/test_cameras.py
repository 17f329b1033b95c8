"""Pictures under each codec, through all that a store does with steps."""

import pickle
import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.codecs.h264 import H264Codec
from diskreplay.storage import shard
from tests.codecs.scenes import assert_like, scene, take
from tests.support import cli, disk_use, need


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr("diskreplay.storage.array.MAX_SEGMENT_ROWS", 32)


def step_of(steps, row):
    return {name: column[row] for name, column in steps.items()}


def pixels(buffer):
    """Each step's `obs` and `next_obs`, by its tick."""
    batch = buffer.get(buffer.ids())
    pairs = zip(batch["obs"], batch["next_obs"], strict=True)
    return dict(
        zip(batch["tick"].tolist(), (a.tobytes() + b.tobytes() for a, b in pairs), strict=True)
    )


def pixels_at(path):
    with dr.open(path, "r") as buffer:
        return pixels(buffer)


def assert_episodes_are_right(buffer, lengths):
    assert [episode.size for episode in buffer.episodes] == lengths
    for episode in buffer.episodes:
        frames = scene(episode.size + 1, start=episode["tick"][0])
        assert_like(episode["obs"], frames[:-1])
        assert_like(episode["next_obs"], frames[1:])
        assert np.array_equal(episode["next_obs"][:-1], episode["obs"][1:])


def test_next_obs_is_the_following_obs_across_segments_commits_and_reopenings(path, codec):
    steps, row = take(130), 0
    for count in 3, 50, 1, 76:
        with dr.open(path, compression=codec, flush_every=None) as buffer:
            for _ in range(count):
                buffer.add(step_of(steps, row))
                row += 1
                if row % 11 == 0:
                    buffer.flush()
                    assert_episodes_are_right(buffer, [row])
        with dr.open(path, "r") as buffer:
            assert_episodes_are_right(buffer, [row])


def test_whether_a_step_goes_on_is_judged_on_the_values_given(path, lossy):
    steps = take(12, ends=False)
    steps["obs"] = steps["obs"].copy()
    steps["obs"][5, 0, 0, 0] ^= 1
    with dr.open(path, compression=lossy) as buffer:
        buffer.extend(steps)
        assert [episode.size for episode in buffer.episodes] == [5, 7]


def test_the_callers_pixels_are_free_to_reuse(path, codec):
    frames, reused = scene(20), np.empty((48, 64, 3), np.uint8)
    with dr.open(path, compression=codec) as buffer:
        for frame in frames:
            reused[:] = frame
            buffer.add(camera=reused)
        reused[:] = 0
        assert_like(buffer.get(buffer.ids())["camera"], frames)


def test_many_streams_keep_their_own_pictures(path, codec):
    takes = [take(23, start=100 * stream) for stream in range(5)]
    with dr.open(path, compression=codec) as buffer:
        for row in range(23):
            buffer.add_batch({name: np.stack([t[name][row] for t in takes]) for name in takes[0]})
        assert_episodes_are_right(buffer, [23] * 5)
    with dr.open(path, "r") as buffer:
        assert_episodes_are_right(buffer, [23] * 5)


def test_windows_hold_the_same_pixels_as_single_steps(path, codec):
    with dr.open(path, compression=codec, seed=0) as buffer:
        buffer.extend(take(70))
        buffer.flush()
        whole = buffer.episodes[0]
        frames = np.concatenate([whole["obs"], whole["next_obs"][-1:]])
        batch = buffer.sample(64, stack=3, n_step=1)
        at = batch["tick"][:, None] + [-2, -1, 0]
        assert np.array_equal(batch["obs"], frames[at.clip(0)])
        assert np.array_equal(batch["next_obs"], frames[(at + 1).clip(0)])
        batch = buffer.sample(64, offsets={"obs": [-9, 0, 9]})
        assert np.array_equal(
            batch["obs"], frames[(batch["tick"][:, None] + [-9, 0, 9]).clip(0, 69)]
        )
        batch = buffer.sample_sequences(16, 20, pad=True)
        assert np.array_equal(batch["obs"][batch.mask], frames[batch["tick"][batch.mask]])
        assert not batch["obs"][~batch.mask].any()


def test_the_first_commit_fixes_a_steps_pixels_for_good(path, tmp_path, codec):
    with dr.open(path, compression=codec, capacity=90, flush_every=None) as buffer:
        buffer.extend(take(13, ends=False))
        buffer.checkpoint("early")
        early = pixels(buffer)
        shutil.copytree(path, tmp_path / "killed")
        buffer.extend(take(100, start=13))
        buffer.flush()
        late = pixels(buffer)
        assert list(late) == list(range(23, 113))
        assert pixels(pickle.loads(pickle.dumps(buffer))) == late
        buffer.delete(buffer.ids()[::3])
        buffer.compact()
        assert pixels(buffer) == {tick: late[tick] for tick in late if (tick - 23) % 3}
    with dr.open(tmp_path / "killed") as resumed:
        assert pixels(resumed) == early
        resumed.extend(take(10, start=13))
        assert_episodes_are_right(resumed, [23])
    with dr.open(path, checkpoint="early") as rewound:
        assert pixels(rewound) == early


@pytest.mark.slow
def test_copy_merge_and_split_change_no_pixel(path, tmp_path, lossy):
    other, copy, merged, left, right = (tmp_path / name for name in "abcde")
    for place, start in (path, 0), (other, 500):
        with dr.open(place, compression=lossy) as buffer:
            for episode in range(3):
                buffer.extend(take(21, start + 100 * episode))
            buffer.delete(buffer.ids()[[0, 30, 31, -1]])
    for command in (
        ["copy", path, copy],
        ["merge", path, other, merged],
        ["split", path, left, right],
    ):
        result = cli(*command)
        assert result.returncode == 0, result.stderr
    original = pixels_at(path)
    assert pixels_at(copy) == pixels_at(left) | pixels_at(right) == original
    assert pixels_at(merged) == original | pixels_at(other)

    with dr.open(tmp_path / "exact") as buffer:
        buffer.extend(take(3))
    assert lossy in cli("merge", path, tmp_path / "exact", tmp_path / "mixed").stderr


def test_a_commit_holds_packets_and_not_pixels(path):
    frames = scene(20, (240, 320, 3))
    with dr.open(path, compression="h264", flush_every=None) as buffer:
        buffer.extend({"camera": frames})
        buffer.flush()
        commits = disk_use(path / "_log" / "commits")
    assert 0 < commits < frames.nbytes / 30


def test_a_batch_decodes_each_group_once(path, monkeypatch):
    with dr.open(path, compression="h264") as buffer:
        buffer.extend(take(23))
    packets, decode = [], H264Codec._decode_group
    monkeypatch.setattr(
        H264Codec, "_decode_group", lambda *call: packets.extend(call[1]) or decode(*call)
    )
    with dr.open(path, "r") as buffer:
        buffer.sample(200, stack=4)
    assert len(packets) == 24


def test_a_damaged_shard_raises_and_repair_keeps_the_other_pixels(path, codec):
    with dr.open(path, compression=codec) as buffer:
        buffer.extend(take(70))
    before, file = pixels_at(path), path / "obs" / "c.1.0.0.0"
    content = bytearray(file.read_bytes())
    content[-100] ^= 4
    file.write_bytes(content)
    with pytest.raises(dr.CorruptionError, match=r"c\.1\.0\.0\.0"):
        pixels_at(path)
    assert not health.repair(path, confirm=lambda report: True).ok
    assert health.verify(path).ok
    after = pixels_at(path)
    assert 70 - 17 <= len(after) < 70
    assert after.items() <= before.items()


def test_a_store_is_rebuilt_from_its_shards_alone(path, codec):
    with dr.open(path, compression=codec) as buffer:
        buffer.extend(take(70))
    before = pixels_at(path)
    shutil.rmtree(path / "_log" / "commits")
    health.repair(path, confirm=lambda report: True)
    assert pixels_at(path) == before


def test_a_packet_that_is_none_raises_though_its_checksum_holds(path, lossy, monkeypatch):
    with_crc = shard._with_crc

    def garbled(content):
        is_chunk = len(content) > 1000
        return with_crc(content[:200] + bytes(len(content) - 200) if is_chunk else content)

    with monkeypatch.context() as patch, dr.open(path, compression=lossy) as buffer:
        patch.setattr(shard, "_with_crc", garbled)
        buffer.extend(take(7))
    with pytest.raises(dr.CorruptionError):
        pixels_at(path)


def test_connectors_see_pixels_and_may_change_them(path, lossy):
    def halve(batch):
        return {**batch, **{name: batch[name][:, ::2, ::2] for name in ("obs", "next_obs")}}

    with dr.open(path, compression=lossy) as buffer:
        buffer.use(halve, on="add")
        buffer.extend(take(10, shape=(96, 96)))
        assert_like(buffer.episodes[0]["obs"], scene(10, (96, 96))[:, ::2, ::2])


def test_a_reservoir_keeps_single_steps(path, codec):
    with dr.open(path, compression=codec, capacity=20, eviction=dr.Reservoir(), seed=0) as buffer:
        buffer.extend(take(150))
        buffer.compact()
        batch = buffer.get(buffer.ids())
    assert_like(batch["obs"], scene(151)[batch["tick"]])
    assert_like(batch["next_obs"], scene(151)[batch["tick"] + 1])


def test_a_bucket_gives_the_same_pixels_as_a_disk(path, codec):
    for url in path, f"memory://{path.parent.name}":
        with dr.open(url, compression=codec, flush_every=None) as buffer:
            buffer.extend(take(50))
    assert pixels_at(url) == pixels_at(path)


@pytest.mark.slow
def test_loader_workers_decode(path, codec):
    data = need("torch.utils.data")
    with dr.open(path, compression=codec) as buffer:
        buffer.extend(take(40))
    dataset = need("diskreplay.integrations.torch").ReplayDataset(path)
    expected = pixels_at(path)  # The parent has decoders of its own by the time that it forks.
    for batch in data.DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2):
        for tick, *pair in zip(batch["tick"], batch["obs"], batch["next_obs"], strict=True):
            assert b"".join(each.numpy().tobytes() for each in pair) == expected.pop(int(tick))
    assert not expected


def test_render_draws_every_frame(path, tmp_path, codec):
    image, viewer = need("PIL.Image"), need("diskreplay.viewer")
    with dr.open(path, compression=codec) as buffer:
        buffer.extend(take(10))
    viewer.render(path, tmp_path / "take.gif", scale=1)
    gif = image.open(tmp_path / "take.gif")
    assert gif.n_frames == 10
    gif.seek(9)
    errors = np.abs(scene(10) - np.asarray(gif.convert("RGB"), float)).mean(axis=(1, 2, 3))
    assert errors.argmin() == 9


@pytest.mark.slow
def test_stable_baselines3_takes_a_codec(path, codec):
    spaces, sb3 = need("gymnasium.spaces"), need("diskreplay.integrations.sb3")
    frames, space = scene(21, (3, 48, 64)), spaces.Box(0, 255, (3, 48, 64), np.uint8)
    replay = sb3.DiskReplayBuffer(99, space, spaces.Discrete(20), path=path, compression=codec)
    for t in range(20):
        replay.add(frames[t : t + 1], frames[t + 1 : t + 2], np.array([t]), [0.0], [False], [{}])
    batch = replay.sample(32)
    replay.close()
    assert_like(batch.next_observations.numpy(), frames[batch.actions.numpy().ravel() + 1])
    assert dr.open(path, "r").schema["obs"].compression == codec
