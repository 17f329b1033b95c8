import diskreplay as dr
from diskreplay.viewer import render
from tests.s3 import moto_server  # noqa: F401
from tests.support import need
from tests.viewer.client import ask, column, settled
from tests.viewer.page import expect_step, film


def test_a_bucket_is_played_rendered_and_left_unchanged(page, serve, moto_server, tmp_path):  # noqa: F811
    need("av")
    url, options = f"{moto_server.new_url()}/run-0", {"storage_options": moto_server.options}
    viewers, steps = [serve(url, **options)], film(4, first=1)
    with dr.open(url, **options) as buf:
        viewers.append(serve(url.replace("run-0", "run-*"), **options))
        buf.add_episode(steps)
    before = moto_server.objects(url)
    for viewer in viewers:
        settled(viewer, steps=4)
        assert column(viewer, "return") == ["20"]
        key = ask(viewer, "episode", id=column(viewer, "ref")[0])["key"]
        assert ask(viewer, "frames", key=key, field="obs/front") == steps["obs"]["front"].tobytes()
        page.goto(f"{viewer.url}#store=run-0&episode=0&step_id=1")
        expect_step(page, 1, first=1)
        page.keyboard.press("Space")
        expect_step(page, 3, first=1)
    assert render(url, tmp_path / "a.mp4", **options)["frames"] == 4
    assert moto_server.objects(url) == before
