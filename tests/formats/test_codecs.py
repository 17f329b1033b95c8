"""Importing into the codecs for pictures, and exporting from them."""

import io
import warnings

import numpy as np
import pytest
from PIL import Image

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import episodes_of, imported, joined, same, write_aloha, write_npz
from tests.support import need

need("simplejpeg")
RAMP = np.add.outer(np.arange(32), np.arange(48))[..., None] * [1, 2, 3]
FRAMES = np.stack([(RAMP // 2 + 9 * n).astype(np.uint8) for n in range(12)])


def codec_of(path, name):
    with dr.open(path, "r") as buffer:
        return buffer.schema[name].compression


@pytest.fixture(scope="module", params=["delta", "jpeg", "h264"])
def encoded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = write_npz(folder / "a.npz", {"obs/top": FRAMES, "action": np.arange(11)})
    import_dataset(source, folder / "store", compression=request.param)
    assert codec_of(folder / "store", "obs/top") == request.param
    return folder / "store"


@pytest.mark.parametrize("format", ["minari", "hdf5", "zarr", "lerobot", "parquet", "npz"])
def test_an_export_has_the_stores_pixels_and_imports_with_no_more_loss(encoded, tmp_path, format):
    (kept,) = episodes_of(encoded)
    assert np.abs(kept["obs/top"].astype(int) - FRAMES[:-1]).mean() < 3
    export_dataset(encoded, tmp_path / "out", format)
    _, (back,) = imported(tmp_path / "out", tmp_path / "back")
    for name in ["obs/top"] + ["next_obs/top"] * (format != "lerobot"):
        same(back[name], kept[name])


def test_exact_video_says_its_size_first_and_h264_does_not(encoded, tmp_path, path):
    export_dataset(encoded, source := tmp_path / "video", "lerobot", video=True)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning, match=r"obs/top .* about 1 MB.*--compression h264"):
            import_dataset(source, path)
        assert not path.exists()
        _, (episode,) = imported(source, path, compression=dr.H264(crf=18))
        import_dataset(source, path)
    assert codec_of(path, "obs/top") == dr.H264(crf=18)
    assert np.abs(episode["obs/top"].astype(int) - FRAMES[:-1]).mean() < 4


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("derive", [False, True])
def test_ready_jpegs_are_kept_byte_for_byte(tmp_path, path, mode, derive):
    jpegs = write_aloha(source := tmp_path / "task", mode)
    _, episodes = imported(
        source, path, compression={"obs/images/*": "jpeg"}, derive_next_obs=derive
    )
    jpegs = jpegs[:2] if derive else jpegs
    stored = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    assert all(content in stored for content in jpegs)
    pixels = np.stack([Image.open(io.BytesIO(content)) for content in jpegs])
    np.testing.assert_allclose(joined(episodes, "obs/images/top"), pixels, atol=2)


def test_a_store_keeps_its_codec(tmp_path, path):
    write_aloha(source := tmp_path / "task")
    import_dataset(source, path, compression="delta")
    for dry_run in (False, True):
        with pytest.raises(dr.SchemaError, match="delta"):
            import_dataset(source, path, compression="jpeg", dry_run=dry_run)
    with pytest.raises(dr.SchemaError, match="matches no field"):
        import_dataset(source, tmp_path / "other", compression={"obs/wrist": "jpeg"})
    assert len(episodes_of(path)) == 2 and not (tmp_path / "other").exists()


def test_the_commands_take_codecs(run, tmp_path, path):
    need("gymnasium")
    write_aloha(source := tmp_path / "task")
    options = ["--compression", "obs/images/*=jpeg", "--compression", "action=none"]
    assert run("import", source, path, *options).status == 0
    assert (codec_of(path, "obs/images/top"), codec_of(path, "action")) == ("jpeg", None)
    assert run("import", source, path, "--compression", "mp3").status == 2
    result = run(
        "collect", "CartPole-v1", tmp_path / "run", "--steps", 9, "--compression", "obs=delta"
    )
    assert result.status == 0 and codec_of(tmp_path / "run", "obs") == "delta"
