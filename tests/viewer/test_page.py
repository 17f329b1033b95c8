"""The page itself, in Chromium."""

import re
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode, missing, need

playwright = need("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

# A refusal by the server, and advice on the way that these tests read pixels.
HARMLESS = re.compile("Failed to load resource|willReadFrequently")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or missing("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser, serve):
    """Fails the test on a script error, a breach of the policy, or a request to another host."""
    page, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: HARMLESS.search(line.text) or faults.append(line.text))
    page.on("request", lambda r: urlsplit(r.url).hostname == "127.0.0.1" or faults.append(r.url))
    yield page
    page.close()
    assert faults == []


def film(length, first=0):
    """Every field tells which step it is."""
    steps = np.arange(first, first + length)
    colour = np.stack([steps % 256, steps // 256, steps * 0 + 70], axis=1).astype(np.uint8)
    return {
        "obs": {
            "front": colour[:, None, None] * np.ones((16, 24, 3), np.uint8),
            "wrist": colour[:, :1, None] * np.ones((40, 40), np.uint8),
            "joints": steps[:, None] + np.arange(10) / 10,
        },
        "action": -steps,
        "reward": steps * 2.0,
        "say": [f"step {step}" for step in steps],
    }


def field(page, name, part):
    return page.locator(f'[data-field="{name}"] {part}')


def expect_step(page, step, first=0):
    expect(page.locator("#player")).to_have_attribute("data-step", str(step))
    at, pixel = first + step, "c => [...c.getContext('2d').getImageData(9, 9, 1, 1).data]"
    assert field(page, "obs/front", "canvas").evaluate(pixel) == [at % 256, at // 256, 70, 255]
    assert field(page, "obs/wrist", "canvas").evaluate(pixel) == [at % 256] * 3 + [255]
    assert field(page, "say", ".stored").text_content() == f"step {at}"
    assert field(page, "reward", ".values").text_content() == str(2 * at)
    assert field(page, "action", ".values").text_content() == str(-at)
    cursors = page.locator("#player .cursor:visible").evaluate_all(
        "all => all.map(c => c.style.left)"
    )
    assert len(cursors) == 3 and len(set(cursors)) == 1


def expect_episode(page, episode_id):
    expect(page.locator("#player")).to_have_attribute("data-episode", str(episode_id))


def test_all_panels_share_one_cursor(page, serve, path):
    with dr.open(path) as buf:
        buf.add_episode(film(1001))
    page.goto(serve(path).url)
    expect_step(page, 0)
    moves = {"ArrowRight": 1, "Shift+ArrowRight": 11, "End": 1000, "ArrowLeft": 999, "Home": 0}
    for key, step in moves.items():
        page.keyboard.press(key)
        expect_step(page, step)
    page.fill("#seek", "700")
    expect_step(page, 700)
    cursor = field(page, "reward", ".cursor").bounding_box()
    page.fill("#seek", "100")
    expect_step(page, 100)
    page.mouse.click(cursor["x"], cursor["y"] + 20)
    expect(page.locator("#step")).to_have_text(re.compile(r"step +(69[89]|70[012]) / 1,000"))
    page.fill("#seek", "300")
    for _ in range(5):
        page.keyboard.press("+")
    page.get_by_label("Next values").click()
    expect(field(page, "obs/joints", ".values span")).to_have_text(["300.8", "300.9"])
    page.fill("#seek", "900")
    expect_step(page, 900)
    expect(page).to_have_url(re.compile("#episode=0&step=900$"))
    page.reload()
    expect_step(page, 900)


def test_space_plays_to_the_end(page, serve, path):
    with dr.open(path) as buf:
        buf.add_episode(film(150))
    page.goto(serve(path).url)
    expect_step(page, 0)
    page.select_option("#speed", "240")
    page.keyboard.press("Space")
    expect_step(page, 149)
    expect(page.locator("#play")).to_have_text("Play")


def test_the_table_and_the_charts_choose_episodes(page, serve, path):
    rewards = np.random.default_rng(0).permutation(120)
    with dr.open(path) as buf:
        buf.extend({"reward": rewards, "terminated": rewards >= 0})
    ranked = np.argsort(-rewards)
    page.goto(serve(path).url)
    expect(page.locator("#totals")).to_contain_text("mean return59.5")
    page.get_by_role("button", name="Return").press("Enter")
    expect(page.locator("td.id")).to_have_text([str(number) for number in ranked[:50]])
    page.locator("#rows tr").last.click()
    expect_episode(page, ranked[49])
    page.keyboard.press("ArrowDown")
    expect_episode(page, ranked[50])
    expect(page.locator("#range")).to_contain_text(re.compile("51.100 of 120"))
    expect(page.locator("tr[aria-current]")).to_be_focused()
    page.locator("#return-chart .graph").click(position={"x": 5, "y": 30})
    expect_episode(page, 0)
    page.keyboard.type("/77\n")
    expect_episode(page, 77)
    page.keyboard.type("/500\n")
    expect(page.locator("#player-problem")).to_contain_text("not in the store")
    page.select_option("#ended", "open")
    expect(page.locator("#range")).to_have_text("none")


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
        buf.extend(film(15, first=20))
        buf.flush()
        expect(page.locator("#step")).to_contain_text("/ 29")
        expect_step(page, 19, first=5)
        buf.end_episode()
        buf.add_episode(film(30))
    expect(page.locator("#player-problem")).to_contain_text("not in the store")
    expect(page.locator("td.return")).to_have_text(["870"])


def test_stored_markup_stays_text(page, serve, tmp_path):
    markup = '<img src=x onerror="document.title=1"><b id=bold>'
    with dr.open(tmp_path / markup) as buf:
        buf.add_episode({markup: [markup], "x": [np.nan]}, stream=markup, metadata={markup: markup})
    page.goto(serve(tmp_path / markup).url)
    expect_episode(page, 0)
    for place in ("#title", "td.stream", "#episode-facts", "#metadata", "#panels h3", "#panels p"):
        assert markup in page.locator(place).first.text_content()
    assert page.locator("#bold, main img").count() == 0
    expect(field(page, "x", ".warning")).to_have_text("1 NaN or infinite")
    expect(page.locator("#return-chart")).to_be_hidden()


def test_extreme_values_and_many_fields_are_drawn(page, serve, path):
    steps = {f"f{number}": [number, 1e-320] for number in range(30)}
    with dr.open(path) as buf:
        buf.add_episode({"wide": [-1.7e308, 1.7e308], "reward": [np.inf, -np.inf], **steps})
    page.goto(serve(path).url)
    expect(field(page, "wide", ".values")).to_have_text("-1.7e+308")
    page.click("#more")
    expect(field(page, "f29", ".values")).to_have_text("29")


def test_the_ids_of_several_stores_stay_exact(page, serve, tmp_path):
    for number in (0, 7):
        with dr.open(tmp_path / f"run-{number}") as buf:
            buf.add_episode(episode(10 * number, 2))
            buf.add_episode(episode(10 * number + 5, 2))
    with dr.open_many(tmp_path) as many:
        actions = {each.id: each["action"][0] for each in many.episodes}
    assert max(actions) > 2**53
    page.goto(serve(tmp_path).url)
    for episode_id, action in actions.items():
        page.click(f'tr[data-id="{episode_id}"]')
        expect_episode(page, episode_id)
        assert field(page, "action", ".values").text_content() == str(action)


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
    page.keyboard.press("End")
    expect_step(page, 2)
