"""`compression=`: which field gets which codec, and what is refused."""

import io

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay import health
from tests.codecs.scenes import assert_like, scene, take
from tests.support import need, python

PICTURE = scene(1)[0]
OBS = {"images": {"top": PICTURE, "wrist": PICTURE}, "depth": np.zeros((48, 64), np.uint16)}
STEP = {"obs": OBS, "next_obs": OBS, "action": np.zeros(3)}


def codecs_of(path, **options):
    with dr.open(path, **options) as buffer:
        buffer.add(STEP)
        found = {name: field.compression for name, field in buffer.schema.items()}
    return {name: codec for name, codec in found.items() if codec != "auto"}


def with_twins(codecs):
    return codecs | {f"next_{name}": codec for name, codec in codecs.items()}


def jpeg_of(picture, **options):
    file = io.BytesIO()
    need("PIL.Image").fromarray(picture).save(file, "JPEG", quality=95, **options)
    return file.getvalue()


def test_a_bare_codec_is_for_every_picture(path):
    expected = {"obs/images/top": "jpeg", "obs/images/wrist": "jpeg"}
    assert codecs_of(path, compression="jpeg") == with_twins(expected)


def test_a_fields_own_codec_wins_and_then_the_first_pattern(path):
    schema = {"obs/images/top": dr.Field((48, 64, 3), "uint8", compression=dr.H264(crf=30))}
    found = codecs_of(path, schema=schema, compression={"obs/images/*": "jpeg", "obs/*": "delta"})
    expected = {"obs/images/top": dr.H264(30), "obs/images/wrist": "jpeg", "obs/depth": "delta"}
    assert found == with_twins(expected)


def test_codecs_are_stored_even_before_the_first_step(path):
    dr.open(path, compression={"*/top": "h264"}).close()
    with pytest.raises(dr.SchemaError, match="the store has compression"):
        dr.open(path, compression="jpeg")
    assert codecs_of(path) == with_twins({"obs/images/top": "h264"})


def test_reopening_takes_other_words_for_the_same_codecs_and_no_other_codec(path):
    first = codecs_of(path, compression="h264")
    assert codecs_of(path, compression={"obs/images/*": dr.H264()}) == first
    for other in "jpeg", dr.H264(crf=21), {"obs/depth": "blosc"}:
        with pytest.raises(dr.SchemaError, match="is stored with compression"):
            dr.open(path, compression=other)


@pytest.mark.parametrize(
    ("compression", "step", "cause"),
    [
        ({"obs/depth": "h264"}, STEP, "'obs/depth'.*needs pictures.*uint16"),
        ({"action": "jpeg"}, STEP, "'action'.*needs pictures"),
        ({"camera*": "h264"}, STEP, r"'camera\*' matches no field"),
        ("delta", {"x": np.zeros(3)}, "is for pictures.*there is none"),
        ("jpeg", {"x": np.zeros((8, 8, 4), np.uint8)}, "there is none"),
        ({"x": "delta"}, {"x": "text"}, "needs values of one size"),
    ],
)
def test_a_codec_that_does_not_fit_is_refused_at_the_first_step(path, compression, step, cause):
    with dr.open(path, compression=compression) as buffer:
        with pytest.raises(dr.SchemaError, match=cause):
            buffer.add(step)
        assert len(buffer) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda path: dr.open(path, compression="av1"),
        lambda path: dr.open(path, compression={0: "jpeg"}),
        lambda path: dr.Jpeg(quality=0),
        lambda path: dr.H264(crf=52),
        lambda path: dr.H264(group=0),
    ],
)
def test_unknown_settings_are_refused(path, make):
    with pytest.raises(dr.UsageError):
        make(path)
    assert not path.exists()


def test_a_ready_jpeg_is_kept_as_it_is(path):
    frames = scene(6)
    files = [jpeg_of(frame) for frame in frames]
    with dr.open(path, compression="jpeg") as buffer:
        buffer.add(obs=files[0], next_obs=files[1])
        buffer.extend({"obs": files[1:-1], "next_obs": files[2:]})
        assert len(buffer.episodes) == 1
        assert_like(buffer.get(buffer.ids())["obs"], frames[:-1])
    stored = (path / "obs" / "c.0.0.0.0").read_bytes()
    assert [stored.count(file) for file in files] == [1] * 6


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jpeg_of(PICTURE[:40]), r"this JPEG has \(40, 64, 3\)"),
        (lambda: jpeg_of(PICTURE)[:-200], "damaged"),
        (lambda: b"\x89PNG", "not a JPEG"),
    ],
)
def test_a_wrong_jpeg_is_refused(path, make, cause):
    with dr.open(path, compression="jpeg") as buffer:
        buffer.add(camera=PICTURE)
        with pytest.raises(dr.SchemaError, match=f"'camera'.*{cause}"):
            buffer.add(camera=make())
        assert len(buffer) == 1


def test_only_a_jpeg_field_takes_bytes(path):
    with dr.open(path, compression="h264") as buffer:
        buffer.add(camera=PICTURE)
        with pytest.raises(dr.SchemaError, match="only a jpeg field"):
            buffer.add(camera=jpeg_of(PICTURE))


def test_a_default_store_needs_no_codec_of_ours(path):
    with dr.open(path) as buffer:
        buffer.extend(take(9))
    assert "diskreplay." not in (path / "obs" / "zarr.json").read_text()
    assert np.array_equal(zarr.open_group(path, mode="r")["obs"][:10], scene(10))


@pytest.mark.slow
def test_without_the_extra_a_store_opens_and_reads_its_other_fields(path, lossy):
    with dr.open(path, compression=lossy) as buffer:
        buffer.extend(take(20))
    code = """
import sys
sys.modules["av"] = sys.modules["simplejpeg"] = None
import diskreplay as dr, diskreplay.health
with dr.open(sys.argv[1]) as buffer:
    print(buffer.get(buffer.ids(), fields="tick")["tick"].sum(), dr.health.verify(buffer.url).ok)
    buffer.delete(buffer.ids()[:15])
    buffer.compact()
    try:
        buffer.sample(1)
    except dr.UsageError as error:
        print(error)
"""
    assert python(code, path).startswith("190 True\n")
    assert health.verify(path).ok
    with dr.open(path, "r") as buffer:
        assert_like(buffer.get(buffer.ids())["obs"], scene(5, start=15))
    assert "[video]" in python(code.replace("[:15]", "[:0]"), path)
