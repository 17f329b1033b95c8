"""Reviewing in the browser: the editor's keys and controls, and the timeline."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import need
from tests.viewer.page import expect, expect_episode, write


def take(number):
    steps = np.arange(20, dtype=np.float32)
    return {"obs": steps[:, None] + 100 * number, "action": steps, "terminated": steps == 19}


@pytest.fixture
def store(tmp_path):
    return write(tmp_path / "takes", *map(take, range(10)))


def visit(page, url):
    page.goto(url)
    expect_episode(page, 9)
    expect(page.locator("#edit-good")).to_be_enabled()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def enter(page, key, text):
    press(page, key)
    page.keyboard.type(text)
    press(page, "Enter")


def expect_saved(page, summary):
    expect(page.locator("#edit-outcome")).to_have_text(f"Saved: {summary}")


def marks(page, lane):
    return page.locator(f'[data-lane="{lane}"] .mark')


def expect_span(mark, start, stop, length=20):
    track, box = mark.locator("..").bounding_box(), mark.bounding_box()
    edges = np.array([box["x"], box["x"] + box["width"]]) - track["x"]
    assert edges / track["width"] * length == pytest.approx([start, stop], abs=0.05)


def tags(store):
    with dr.open(store, "r") as buf:
        return [buf.episodes.get(n, fields=[]).metadata or {} for n in range(10)]


def test_ten_episodes_are_reviewed_by_keyboard_alone(page, serve, store, tmp_path, run):
    visit(page, (viewer := serve(store, edit=True)).url)
    press(page, *"gbg")  # Faster than they are saved.
    expect_episode(page, 6)
    press(page, "ArrowRight", "ArrowRight", "i", "Shift+ArrowRight", "o", "e", "x")
    expect(page.locator("#episode-facts")).to_contain_text("11 steps · terminated")
    press(page, "g")
    expect_episode(page, 5)
    press(page, "ArrowRight", "i", *["ArrowRight"] * 4, "o")
    enter(page, "l", "grasp")
    expect(marks(page, "subtask")).to_have_text(["grasp"])
    enter(page, "n", "intervention")
    page.keyboard.type("true\n")
    expect(marks(page, "intervention")).to_have_count(1)
    enter(page, "t", "attempt=2")
    enter(page, "c", "pour the tea")
    press(page, *"bggbgg")
    expect_saved(page, "tag episode 0 with good=true")
    viewer.close()

    expected = [{"good": number not in (8, 5, 2)} for number in range(10)]
    expected[5] |= {"attempt": 2, "task": "pour the tea"}
    assert tags(store) == expected
    bad = run("episodes", store, "--where", "good=false", "--json").json
    assert [episode["id"] for episode in bad] == [2, 5, 8]
    assert run("export", store, tmp_path / "takes.parquet", "--format", "parquet").status == 0
    table = need("pyarrow.parquet").read_table(tmp_path / "takes.parquet").to_pydict()
    kept = [(n, t) for n in range(10) for t in (range(2, 13) if n == 6 else range(20))]
    assert np.ravel(table["obs"]).tolist() == [100 * n + t for n, t in kept]
    assert table["terminated"] == [t == (12 if n == 6 else 19) for n, t in kept]
    assert table["intervention"] == [n == 5 and 1 <= t <= 5 for n, t in kept]
    assert table["subtask"] == ["grasp" * (n == 5 and 1 <= t <= 5) for n, t in kept]

    page.goto(serve(store).url + "#episode=5")
    expect_span(marks(page, "subtask"), 1, 6)
    expect(page.locator("#editor")).to_have_count(0)


def test_a_trim_is_dragged_and_undone(page, serve, store):
    visit(page, serve(store, edit=True).url)
    track = page.locator('[data-lane="range"] .track').bounding_box()
    for end, steps, shown in [("start", 4, "4"), ("stop", 15, "14")]:
        page.hover(f".point.{end}")
        page.mouse.down()
        page.mouse.move(track["x"] + track["width"] * steps / 20, track["y"], steps=3)
        page.mouse.up()
        expect(page.locator("#player")).to_have_attribute("data-step", shown)
    page.click("#edit-trim")
    expect(page.locator("#episode-facts")).to_contain_text("11 steps · cut")
    with dr.open(store, "r") as buf:
        assert buf.episodes.get(9)["action"].tolist() == list(range(4, 15))
    press(page, "j")
    expect_episode(page, 8)
    press(page, "u")
    expect_episode(page, 9)
    expect(page.locator("#episode-facts")).to_contain_text("20 steps · terminated")
    expect(page.locator("#edit-undo")).to_have_attribute("aria-disabled", "true")


def test_a_verdict_that_fails_is_told_and_its_episode_comes_back(page, serve, store, monkeypatch):
    def fail(*arguments):
        raise dr.StorageError("the disk is full")

    monkeypatch.setattr(dr.Buffer, "update_episodes", fail)
    visit(page, serve(store, edit=True).url)
    press(page, "g")
    failure = page.locator("#edit-failure")
    expect(failure).to_have_text("The edit of episode 9 failed: the disk is full.")
    expect_episode(page, 9)
    assert tags(store) == [{}] * 10


def test_the_page_is_read_only_without_the_secret_or_beside_a_writer(page, serve, store):
    url, obstacle = serve(store, edit=True).url, page.locator("#edit-obstacle")

    def try_a_verdict(address, reason):
        page.goto(address)
        expect_episode(page, 9)
        expect(obstacle).to_contain_text(reason) if reason else expect(obstacle).to_have_count(0)
        press(page, "b", "j")
        expect_episode(page, 8)

    try_a_verdict(url.partition("?")[0], None)
    try_a_verdict(url + "x", "open the address that the command printed")
    with dr.open(store):
        try_a_verdict(url, "read-only. Another process is writing")
        expect(page.locator("#edit-good")).to_be_disabled()
    expect(obstacle).to_be_hidden()
    press(page, "g")
    expect_saved(page, "tag episode 8 with good=true")
    assert tags(store) == [{}] * 8 + [{"good": True}, {}]


def test_labels_and_tags_are_text(page, serve, store):
    markup = "<img src=x onerror=alert(1)><b>&amp;"
    visit(page, serve(store, edit=True).url)
    enter(page, "l", markup)
    expect(marks(page, "subtask")).to_have_text([markup])
    enter(page, "t", f"note={markup}")
    expect_saved(page, f"tag episode 9 with note={markup}")
    expect(page.locator("#tags")).to_have_text(f"note={markup}")
    expect(page.locator("main img")).to_have_count(0)


def test_a_label_shows_while_the_episode_plays(page, serve, tmp_path):
    with dr.open(tmp_path / "long", schema={"subtask": dr.Field((), str, mutable=True)}) as buf:
        buf.add_episode({"action": np.zeros(1000), "subtask": ["reach"] * 1000})
    page.goto(serve(tmp_path / "long", edit=True).url + "#speed=2")
    expect(page.locator("#edit-good")).to_be_enabled()
    expect(marks(page, "subtask")).to_have_text(["reach"])
    press(page, "Space")
    enter(page, "l", "grasp")
    expect(marks(page, "subtask")).to_have_text(["grasp"])
    expect(page.locator("#play")).to_have_text("Pause")
    press(page, "Space")
    expect(page.locator('[data-field="subtask"] .stored')).to_have_text("grasp")


def test_problems_are_marked_at_their_steps(page, serve, tmp_path):
    spoilt = take(1)
    spoilt["obs"][7:10] = np.nan
    page.goto(serve(write(tmp_path / "takes", take(0), spoilt)).url)
    expect_span(marks(page, "nan"), 7, 10)
    for go in (marks(page, "nan").click, lambda: press(page, "m")):
        press(page, "Home")
        expect(page.locator("#player")).to_have_attribute("data-step", "0")
        go()
        expect(page.locator("#player")).to_have_attribute("data-step", "7")
    press(page, "j")
    expect_episode(page, 0)
    expect(marks(page, "nan")).to_have_count(0)
