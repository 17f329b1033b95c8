import os
import re
import shutil
import signal
import socket
import sys
import threading
import zlib
from urllib.parse import urlsplit

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.backends.backend import FOLDER
from diskreplay.viewer import Viewer
from tests.support import ROOT, cli, episode, fingerprint
from tests.viewer.client import ask, command, request, settled, until


@pytest.fixture
def store(path):
    with dr.open(path) as buf:
        buf.add_episode(episode(0, 5))
    return path


def test_only_loopback_names_are_answered(serve, store):
    url = serve(store).url
    assert urlsplit(url).hostname == "127.0.0.1"
    for page in ("/", "/api/summary"):
        for host in ("localhost:9000", "127.0.0.1", "[::1]:80", "LOCALHOST"):
            assert request(url, page, headers={"Host": host})[0] == 200
        for host in (
            "example.test",
            "localhost.example.test",
            "127.0.0.1.test:80",
            "a@localhost",
            "",
        ):
            assert request(url, page, headers={"Host": host})[0] == 403


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs a second user")
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_another_user_of_the_machine_is_refused(serve, store, host):
    port = urlsplit(serve(store).url).port

    def status_for(user):
        os.seteuid(user)
        try:
            client = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError:
            pytest.skip("needs IPv6")
        finally:
            os.seteuid(0)
        with client, client.makefile("rb") as answer:
            client.connect((host, port))
            client.sendall(b"GET /api/summary HTTP/1.1\r\nHost: localhost\r\n\r\n")
            return int(answer.readline().split()[1])

    assert (status_for(0), status_for(65534)) == (200, 403)


def test_other_sites_get_no_data(serve, store):
    url = serve(store).url
    for site in ("cross-site", "same-site"):
        assert request(url, "/api/summary", headers={"Sec-Fetch-Site": site})[0] == 403
    _, headers, _ = request(url, "/")
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in headers


def test_only_the_pages_own_files_are_served(serve, store):
    url = serve(store).url
    for page in ("/../server.py", "/%2e%2e/server.py", "/static/main.js", "/api/", "/api/close"):
        assert request(url, page)[0] == 404
    assert request(url, "/main.js", "HEAD")[::2] == (200, b"")


def test_viewing_changes_no_file_and_leaves_the_writer_free(serve, store):
    before = fingerprint(store)
    viewer = serve(store)
    settled(viewer)
    ask(viewer, "series", key=ask(viewer, "episode", id=0)["key"], field="obs", stop=5)
    for method in ("POST", "PUT", "DELETE", "PATCH"):
        assert request(viewer.url, "/api/episode?id=0", method)[0] == 501
    assert fingerprint(store) == before
    dr.open(store).close()


@pytest.mark.parametrize(
    ("name", "parameters", "cause"),
    [
        ("episodes", {"sort": "colour"}, "colour"),
        ("episodes", {"limit": 0}, "limit"),
        ("episodes", {"offset": -1}, "offset"),
        ("episode", {}, "'id' is missing"),
        ("episode", {"id": 2**63}, "whole number"),
        ("frames", {"field": "obs"}, "no camera field 'obs'"),
        ("values", {"field": "obs", "start": 6}, "has 5 steps"),
        ("series", {"field": "obs", "start": 3, "stop": 2}, "none from 3 to 2"),
        ("series", {"field": "obs", "stop": 2, "line": 2}, "has 2 values"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(serve, store, name, parameters, cause):
    viewer = serve(store)
    key = ask(viewer, "episode", id=0)["key"]
    assert cause in ask(viewer, name, 400, key=key, **parameters)["error"]


def test_flat_frames_travel_compressed(serve, path):
    frames = np.arange(9, dtype=np.uint8)[:, None, None] * np.ones((84, 84), np.uint8)
    with dr.open(path) as buf:
        buf.add_episode({"obs": frames})
    viewer = serve(path)
    page = f"/api/frames?field=obs&key={ask(viewer, 'episode', id=0)['key']}"
    _, _, body = request(viewer.url, page, headers={"Accept-Encoding": "gzip, deflate"})
    assert zlib.decompress(body) == frames.tobytes()


def test_the_page_parses_no_markup_and_names_no_other_host():
    for file in (ROOT / "diskreplay/viewer/static").iterdir():
        text = file.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"innerHTML|outerHTML|AdjacentHTML|document\.write|https?:", text), (
            file
        )


def test_a_taken_port_is_refused_and_a_closed_viewer_frees_its_own(store):
    with Viewer(store) as viewer:
        port = urlsplit(viewer.url).port
        with pytest.raises(dr.UsageError, match=f"port {port}"):
            Viewer(store, port=port)
    viewer.close()
    socket.create_server(("127.0.0.1", port)).close()


def test_the_command_serves_the_chosen_episodes_of_each_store_until_interrupted(tmp_path):
    for name in ("run-1", "run-2"):
        with dr.open(tmp_path / name) as buf:
            for length in (1, 2, 4, 8):
                buf.add_episode(episode(0, length))
    with command(tmp_path, "--episodes", "1-9", "--where", "length<8") as (process, url):
        assert b'"steps":12,' in request(url, "/api/summary")[2]
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)


def test_a_store_that_cannot_be_read_is_refused_alone_and_left_out_among_others(serve, store):
    broken = shutil.copytree(store, store.with_name("broken"))
    for file in (broken / FOLDER).rglob("*"):
        if file.is_file():
            file.write_bytes(b"damaged")
    with pytest.raises(dr.CorruptionError):
        Viewer(broken)
    (warning,) = settled(serve(store.parent), steps=5)["warnings"]
    assert warning.startswith("broken is left out: ")


def test_a_choice_of_unknown_episodes_is_refused_and_an_unknown_key_warns(serve, store):
    with pytest.raises(dr.UsageError, match="no episode 9"):
        Viewer(store, episodes=[0, 9])
    with pytest.warns(UserWarning, match="no episode has the key 'god'"):
        serve(store, where="god=true")


def test_a_store_that_does_not_answer_is_named_as_a_problem(serve, store, monkeypatch):
    monkeypatch.setattr("diskreplay.viewer.watcher._PATIENCE", 0.05)
    viewer, answers = serve(store), threading.Event()
    monkeypatch.setattr(dr.Buffer, "refresh", lambda buffer: answers.wait(60))
    until(lambda: ask(viewer, "summary")["problem"], lambda text: "slow to answer" in text)
    answers.set()
    settled(viewer, problem="")


def test_a_filtered_viewer_lists_the_episodes_that_match_and_follows_tags(path):
    with dr.open(path) as buf:
        for number in range(4):
            buf.add_episode(episode(5 * number, 5), metadata={"good": number != 1})
        buf.flush()
        with Viewer(path, episodes=[0, 1, 2], where="good=true") as viewer:
            settled(viewer, episodes=2)
            assert [row["id"] for row in ask(viewer, "episodes")["rows"]] == ["0", "2"]
            buf.update_episodes([1], {"good": True})
            assert settled(viewer, episodes=3)["steps"] == 15
    assert "no episode 9" in cli("view", path, "--episodes", 9, "--port", 0).stderr
