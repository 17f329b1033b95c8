"""Long episodes pass through in blocks, in both directions."""

import tracemalloc

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import episodes_of, flag, imported, joined, same, sizes, write_hdf5

STEPS = 600
FRAMES = np.broadcast_to(
    np.arange(STEPS + 1).astype(np.uint8)[:, None, None, None], (601, 96, 96, 3)
)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name in (
        "rows.BLOCK_BYTES",
        "exporting.layout._BLOCK_BYTES",
        "containers.arrow._BATCH_BYTES",
    ):
        monkeypatch.setattr(f"diskreplay.formats.{name}", 2**18)
    monkeypatch.setattr("diskreplay.formats.datasets.diffusion_policy._CHUNK_BYTES", 2**18)
    monkeypatch.setattr("diskreplay.formats.importing.importer._CACHE", "4MB")
    monkeypatch.setattr("diskreplay.formats.exporting.exporter._CACHE", "1MB")


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    with dr.open(path := tmp_path_factory.mktemp("long") / "store") as buffer:
        buffer.add_episode({"obs": {"top": FRAMES}, "action": np.arange(STEPS)})
    return path


def peak_of(call, *arguments, **options):
    tracemalloc.start()
    try:
        call(*arguments, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["minari", "hdf5", "zarr", "lerobot", "parquet", "npz", "video"])
@pytest.mark.filterwarnings("ignore:the video")
def test_no_episode_is_held_whole(long, tmp_path, path, format):
    options = {"format": "lerobot", "video": True} if format == "video" else {"format": format}
    with dr.open(tmp_path / "short") as short:  # Libraries load on first use.
        short.add_episode({"obs": {"top": FRAMES[:3]}, "action": np.arange(2)})
        export_dataset(short, tmp_path / "first", **options)
    import_dataset(tmp_path / "first", tmp_path / "copy")
    assert peak_of(export_dataset, long, tmp_path / "out", **options) < FRAMES.nbytes / 2
    assert peak_of(import_dataset, tmp_path / "out", path) < FRAMES.nbytes / 2
    (episode,) = episodes_of(path)
    np.testing.assert_allclose(
        episode["obs/top"][:, 0, 0], FRAMES[:-1, 0, 0], atol=3 * (format == "video")
    )
    if "next_obs" in episode:
        assert np.array_equal(episode["next_obs/top"], FRAMES[1:])


@pytest.mark.parametrize("row", [3, 4, 5, 8])
def test_a_reset_is_found_at_and_beside_the_edge_of_a_block(tmp_path, path, row):
    after = FRAMES[1:21].copy()
    after[row - 1] = 255
    columns = {"obs": FRAMES[:20], "next_obs": after, "action": np.arange(20), "done": flag(20, 19)}
    _, episodes = imported(write_hdf5(tmp_path / "a.h5", columns), path)
    assert sizes(episodes) == [row, 20 - row]
    same(joined(episodes, "next_obs"), after)


def test_next_obs_is_derived_across_blocks(tmp_path, path):
    np.savez_compressed(
        tmp_path / "a.npz", obs=FRAMES[:30], action=np.arange(30), done=flag(30, 19)
    )
    _, episodes = imported(tmp_path / "a.npz", path, derive_next_obs=True)
    same(joined(episodes, "next_obs"), FRAMES[[*range(1, 20), 19, *range(21, 30)]])


def test_pieces_that_wait_for_their_episodes_end_come_back_in_order(tmp_path, path):
    (folder := tmp_path / "replay").mkdir()
    rows = {"image": FRAMES[:40], "action": np.arange(40), "reward": np.zeros(40)}
    rows |= {"is_first": flag(40, 0), "is_last": flag(40, 39), "is_terminal": flag(40, 39)}
    for n in range(4):
        part = {key: values[10 * n : 10 * n + 10] for key, values in rows.items()}
        np.savez(folder / f"20240101T000000-c{n}-c{n + 1}-10.npz", **part)
    _, (episode,) = imported(folder, path)
    same(episode["obs/image"], FRAMES[:39])
    same(episode["next_obs/image"], FRAMES[1:40])
