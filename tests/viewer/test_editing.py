"""What the server does with edits, whichever page sends them."""

import errno
import json
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.store.editing import edits
from diskreplay.viewer import Viewer
from tests.s3 import moto_server  # noqa: F401
from tests.support import fingerprint
from tests.viewer.client import ask, command, request

GOOD = {"episode": 0, "text": "good=true"}
STEPS = {"episode": 0, "length": 10, "last_id": 9, "start": 2, "stop": 6}


def takes(path, **options):
    with dr.open(path, **options) as buf:
        for _ in range(2):
            buf.add_episode({"action": np.arange(10.0), "terminated": np.arange(10) == 9})
    return path


@pytest.fixture
def store(tmp_path):
    return takes(tmp_path / "takes")


def post(url, name, expect=200, headers=None, **parameters):
    if headers is None:
        headers = {"X-Secret": parse_qs(urlsplit(url).query)["secret"][0]}
    status, _, body = request(url, f"/edit/{name}", "POST", headers, urlencode(parameters))
    assert status == expect, body
    return json.loads(body)


def contents(store, **options):
    with dr.open(store, "r", **options) as buf:
        return [
            (each.metadata, each.ended, {name: each[name].tolist() for name in buf.schema})
            for each in map(buf.episodes.get, buf.episodes.ids().tolist())
        ]


def checkpoints(store):
    with dr.open(store, "r") as buf:
        return list(buf.checkpoints)


def test_a_change_needs_edit_and_the_secret(serve, store):
    before, plain, viewer = fingerprint(store), serve(store), serve(store, edit=True)
    secret = viewer.url.partition("secret=")[2]
    assert "--edit" in post(plain.url, "tag", 501, {"X-Secret": secret}, **GOOD)["error"]
    for headers in (
        {},
        {"X-Secret": secret[:-1]},
        {"X-Secret": "é"},
        {"X-Secret": secret, "Sec-Fetch-Site": "cross-site"},
    ):
        post(viewer.url, "tag", 403, headers, **GOOD)
    assert request(viewer.url, f"/edit/tag?{urlencode(GOOD)}&secret={secret}")[0] == 404
    assert secret not in json.dumps(ask(viewer, "summary"))
    assert post(viewer.url, "status") == {"obstacle": "", "undo": ""}
    viewer.close()
    assert fingerprint(store) == before


def test_the_command_prints_an_address_that_edits(store):
    with command(store, "--edit") as (_, url):
        post(url, "tag", **GOOD)
    assert contents(store)[0][0] == {"good": True}


def test_only_one_store_as_it_is_now_can_be_edited(store, tmp_path):
    for stores in (tmp_path, tmp_path / "absent", [store, takes(tmp_path / "other")]):
        with pytest.raises(dr.UsageError, match="a single store"):
            Viewer(stores, edit=True)
    with pytest.raises(dr.UsageError, match="checkpoint cannot be edited"):
        Viewer(store, edit=True, checkpoint="raw")


def test_each_kind_of_edit_is_undone_and_one_checkpoint_is_left(serve, store):
    viewer, raw = serve(store, edit=True), contents(store)
    post(viewer.url, "tag", episode=1, text="good=false")
    before = contents(store)
    for name, parameters in [
        ("tag", GOOD),
        ("task", {"episode": 0, "text": "pour"}),
        ("trim", STEPS | {"ended": "terminated"}),
        ("label", STEPS | {"field": "subtask", "text": "grasp"}),
        ("label", STEPS | {"field": "intervention", "text": "true"}),
    ]:
        post(viewer.url, name, **parameters)
        assert contents(store) != before and len(checkpoints(store)) == 2
        assert post(viewer.url, "undo")["undo"] == ""
        assert contents(store) == before and len(checkpoints(store)) == 1
        assert ask(viewer, "episode", id=0)["length"] == 10
    post(viewer.url, "undo", 400)
    post(viewer.url, "tag", **GOOD)
    viewer.close()
    (name,) = checkpoints(store)
    assert name.startswith("before-review-") and contents(store, checkpoint=name) == raw


def test_an_undo_never_discards_what_another_process_wrote(serve, store):
    viewer = serve(store, edit=True)
    post(viewer.url, "trim", **STEPS)
    before = contents(takes(store))
    assert post(viewer.url, "status")["undo"] == ""
    assert "another process" in post(viewer.url, "undo", 400)["error"]
    post(viewer.url, "tag", **GOOD)
    post(viewer.url, "undo")
    assert contents(store) == before and len(before) == 4


@pytest.mark.parametrize("capacity", [None, 100])
def test_an_undo_keeps_what_an_earlier_rewind_kept(serve, tmp_path, capacity):
    with dr.open(store := takes(tmp_path / "takes", capacity=capacity)) as buf:
        buf.checkpoint("raw")
    kept = contents(takes(store))
    dr.open(store, checkpoint="raw").close()
    viewer = serve(store, edit=True)
    post(viewer.url, "tag", **GOOD)
    post(viewer.url, "undo", 400 if capacity else 200)
    (name,) = [name for name in checkpoints(store) if name.startswith("before-rewind")]
    assert contents(store, checkpoint=name) == kept


def test_a_refused_edit_changes_nothing_and_the_last_can_still_be_undone(serve, store):
    viewer, raw = serve(store, edit=True), contents(store)
    post(viewer.url, "label", **STEPS, field="intervention", text="true")
    before = contents(store)
    for name, parameters, status, cause in [
        ("tag", {"episode": 0, "text": "good"}, 400, "KEY=VALUE"),
        ("tag", {"episode": 0, "text": "good!=true"}, 400, "KEY=VALUE"),
        ("tag", {"episode": 7, "text": "good=true"}, 410, "7"),
        ("trim", STEPS | {"length": 12}, 400, "has changed"),
        ("trim", STEPS | {"stop": 11}, 400, "has 10 steps"),
        ("trim", STEPS | {"ended": "truncated"}, 400, "truncated"),
        ("label", STEPS | {"field": "action", "text": "grasp"}, 400, "mutable"),
        ("label", STEPS | {"field": "intervention", "text": "maybe"}, 400, "true or false"),
        ("label", STEPS | {"field": "", "text": "grasp"}, 400, "field"),
    ]:
        assert cause in post(viewer.url, name, status, **parameters)["error"]
        assert contents(store) == before and len(checkpoints(store)) == 2
    post(viewer.url, "undo")
    assert contents(store) == raw


def test_a_label_that_cannot_be_saved_does_not_land_later(serve, store, monkeypatch):
    viewer, update = serve(store, edit=True), edits.update
    post(viewer.url, "label", **STEPS, field="subtask", text="reach")
    before = contents(store)

    def update_and_fail(*arguments, **fields):
        update(*arguments, **fields)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(edits, "update", update_and_fail)
    answer = post(viewer.url, "label", 500, **STEPS, field="subtask", text="grasp")
    viewer.close()
    assert "No space" in answer["error"] and contents(store) == before


def test_a_bucket_is_edited_and_the_edit_undone(serve, moto_server):  # noqa: F811
    options = {"storage_options": moto_server.options}
    raw = contents(store := takes(moto_server.new_url(), **options), **options)
    viewer = serve(store, edit=True, **options)
    post(viewer.url, "trim", **STEPS)
    assert contents(store, **options)[0][2]["action"] == [2, 3, 4, 5]
    post(viewer.url, "undo")
    assert contents(store, **options) == raw


def test_tags_tasks_and_labels_are_cleared(serve, store):
    url = serve(store, edit=True).url
    for name, text in [("tag", "day=2"), ("task", "pour"), ("tag", "day=null"), ("task", "")]:
        post(url, name, episode=0, text=text)
    post(url, "label", **STEPS, field="stage", text="lift")
    post(url, "label", **STEPS | {"start": 4}, field="stage", text="")
    metadata, _, steps = contents(store)[0]
    assert not metadata and steps["stage"] == [""] * 2 + ["lift"] * 2 + [""] * 6


@pytest.mark.parametrize("name", ["ids", "self"])
def test_a_label_may_have_the_name_of_a_parameter_of_update(serve, store, name):
    post(serve(store, edit=True).url, "label", **STEPS, field=name, text="lift")
    assert contents(store)[0][2][name] == [""] * 2 + ["lift"] * 4 + [""] * 4
