"""Stores and servers that come and go, in Chromium."""

import shutil
import signal
from urllib.parse import urlsplit

import pytest

import diskreplay as dr
from tests.support import episode
from tests.viewer.client import command
from tests.viewer.page import expect, expect_name, expect_step, film, write


@pytest.mark.slow
def test_the_page_follows_a_writer_from_an_empty_store(page, serve, path):
    with dr.open(path, capacity=30) as buf:
        page.goto(serve(path).url)
        expect(page.locator("#status")).to_have_text("following")
        expect(page.locator("#episode-name")).to_have_text("No episodes yet")
        buf.extend(film(20))
        buf.flush()
        expect_step(page, 0)
        page.keyboard.press("End")
        expect_step(page, 19)
        buf.extend(film(15, first=20))
        buf.flush()
        expect(page.locator("#step")).to_contain_text("/ 29")
        expect_step(page, 14, first=5)
        buf.end_episode()
        buf.add_episode(film(30))
    expect(page.locator("#player-problem")).to_contain_text("not in the store")
    expect(page.locator("td.return")).to_have_text(["870"])


def test_a_store_with_other_fields_is_left_out_and_the_rest_go_on(page, serve, tmp_path):
    write(tmp_path / "b", film(2))
    with dr.open(tmp_path / "a") as other:  # It fits, until its first step.
        page.goto(serve(tmp_path).url)
        expect_step(page, 0)
        other.add_episode(episode(0, 3))
    expect(page.locator("#warnings")).to_contain_text("a is left out: its fields differ")
    write(tmp_path / "b", film(3))
    write(tmp_path / "c", film(4))
    expect(page.locator("td.length")).to_have_text(["3", "2", "4"])
    expect(page.locator("#status")).to_have_text("following")
    shutil.rmtree(tmp_path / "a")
    expect(page.locator("#warnings")).to_be_hidden()


@pytest.mark.slow
def test_the_command_waits_for_its_store_and_a_suspended_one_is_noticed(page, path):
    with command(path) as (process, url):
        page.goto(url)
        expect(page.locator("#status")).to_have_text("waiting")
        expect(page.locator("#warnings")).to_contain_text(f"no diskreplay store at {path}")
        assert not path.exists()
        write(path, film(3))
        expect_step(page, 0)
        expect_name(page, "Episode 0")
        process.send_signal(signal.SIGSTOP)
        page.keyboard.type("/1\n")  # Its requests hang too.
        expect(page.locator("#status")).to_have_text("not connected")
        expect(page.locator("#problem")).to_contain_text("does not answer")
        process.send_signal(signal.SIGCONT)
        expect(page.locator("#status")).to_have_text("following")
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1].splitlines()
        assert process.returncode == 0
        assert len(errors) == 1 and errors[0].startswith("Waiting for a store")


@pytest.mark.slow
def test_the_page_outlasts_a_restart(page, serve, path):
    with dr.open(path) as buf:
        buf.add_episode(film(3))
    viewer = serve(path)
    page.goto(viewer.url)
    expect_step(page, 0)
    viewer.close()
    expect(page.locator("#status")).to_have_text("not connected")
    serve(path, port=urlsplit(viewer.url).port)
    expect(page.locator("#status")).to_have_text("following")
    expect_step(page, 0)
    page.keyboard.press("End")
    expect_step(page, 2)
