import numpy as np

import diskreplay as dr
from diskreplay.viewer import render
from tests.s3 import moto_server  # noqa: F401
from tests.support import need
from tests.viewer.client import ask, column, settled


def test_a_bucket_is_followed_and_rendered_and_left_unchanged(serve, moto_server, tmp_path):  # noqa: F811
    need("av")
    url, options = f"{moto_server.new_url()}/run-0", {"storage_options": moto_server.options}
    frames = np.random.default_rng(0).integers(0, 256, (4, 20, 20, 3), np.uint8)
    with dr.open(url, **options) as buf:
        viewers = serve(url, **options), serve(url.replace("run-0", "run-*"), **options)
        buf.add_episode({"obs": frames, "reward": [1, 2, 3, 4]})
    before = moto_server.objects(url)
    for viewer in viewers:
        settled(viewer, steps=4)
        assert column(viewer, "return") == ["10"]
        key = ask(viewer, "episode", id=column(viewer, "id")[0])["key"]
        assert ask(viewer, "frames", key=key, field="obs") == frames.tobytes()
    assert render(url, tmp_path / "a.mp4", **options)["frames"] == 4
    assert moto_server.objects(url) == before
