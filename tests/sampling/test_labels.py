"""Mutable text, and views of the steps that have a label."""

import shutil

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay import health
from diskreplay.cotraining import Mixture, Part
from tests.support import disk_use

LABEL = dr.Field((), str, mutable=True)


def version_of(path):
    return zarr.open_group(path, mode="r").attrs["diskreplay"]["format"]


@pytest.fixture
def buf(path):
    """Three episodes of ten steps, of which 2 to 4, 8, 9 and 15 are a grasp."""
    with dr.open(path, seed=0) as buf:
        for t in np.arange(30).reshape(3, 10):
            steps = {"t": t, "force": np.float32(t / 10), "is_odd": t % 2 == 1}
            buf.add_episode(steps, metadata={"good": bool(t[0] != 10)})
        buf.add_field("subtask", LABEL, fill="")
        buf.update([2, 3, 4, 8, 9, 15], subtask="grasp")
        yield buf


def test_text_is_set_for_all_or_each_and_kept_by_checkpoints(buf, path):
    buf.checkpoint("before")
    odd = ["<b>\0 é \ud800", "x" * 100_000]
    assert buf.update([[0, 1], [2, 99]], subtask=[odd, ["", "gone"]]) == 3
    buf.add(t=30, force=0.0, is_odd=False)
    buf.add(t=31, force=0.0, is_odd=True, subtask="new")
    buf.add(t=32, force=0.0, is_odd=False)
    buf.compact()
    buf.close()
    with dr.open(path, "r") as now, dr.open(path, "r", checkpoint="before") as before:
        assert now.get([0, 1, 2, 3, 30, 31, 32])["subtask"].tolist() == [
            *odd,
            "",
            "grasp",
            "",
            "new",
            "",
        ]
        assert before.get([1], offsets={"subtask": [0, 1]})["subtask"].tolist() == [["", "grasp"]]
        padded = now.sample_sequences(20, 12, pad=True)
        assert set(padded["subtask"][~padded.mask]) == {""}
        assert now.episodes.find("subtask~b>").tolist() == [0]
    assert health.verify(path).ok and version_of(path) == 3
    with pytest.raises(KeyError):  # It would show codes.
        zarr.open_group(path, mode="r")["subtask"]


@pytest.mark.parametrize("value", [5, None, b"x", ["a", 1], ["a"] * 3])
def test_what_is_not_text_is_refused_and_changes_nothing(buf, value):
    with pytest.raises(dr.SchemaError, match="subtask"):
        buf.update([2, 3], subtask=value)
    assert buf.get([2, 3])["subtask"].tolist() == ["grasp"] * 2


def test_text_can_be_filled_annotated_renamed_and_grouped(buf):
    buf.delete([1])
    buf.add_field("stage", LABEL, fill="raw")
    buf.annotate("half", lambda episode: np.where(episode["t"] % 10 < 5, "early", "late"))
    buf.rename_field("subtask", "skill")
    buf.add(t=30, force=0.0, is_odd=False)
    batch = buf.get([0, 4, 29, 30])
    assert batch["stage"].tolist() == ["raw"] * 4 and batch["skill"][1] == "grasp"
    assert batch["half"].tolist() == ["early", "early", "late", ""]
    assert sorted(buf.sample_groups(2, "skill").mask.sum(axis=1)) == [6, 24]


def test_texts_that_no_step_has_do_not_pile_up(path):
    with dr.open(path, capacity=100, schema={"note": LABEL}) as buf:
        for start in range(0, 40_000, 500):
            notes = [np.random.default_rng(t).bytes(50).hex() for t in range(start, start + 500)]
            buf.extend({"t": np.arange(start, start + 500), "note": notes})
        assert buf.get(buf.ids())["note"].tolist() == notes[-100:]
    assert disk_use(path) < 40_000 * 50 // 2


def test_a_repair_without_the_commits_says_that_labels_are_lost(path):
    with dr.open(path, schema={"subtask": LABEL}) as buf:
        buf.extend({"t": [0, 1], "subtask": ["grasp", "lift"]})
    for file in (path / "_log").glob("commits/*"):
        file.unlink()
    report = health.repair(path, confirm=lambda _: True)
    with dr.open(path, "r") as repaired:
        assert set(repaired.get(repaired.ids())["subtask"]) == {""}
    assert any("'subtask'" in note and "lost" in note for note in report.notes)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("subtask=grasp", [2, 3, 4, 8, 9, 15]),
        (["subtask~ras", "is_odd=true"], [3, 9, 15]),
        ("force=0.3", [3]),
        (["force>=2.7", "t!=28"], [27, 29]),
        (["t<1e30", "t<2", "is_odd!=maybe"], [0, 1]),
        ("t=word", []),
    ],
)
def test_a_view_has_the_steps_that_meet_its_conditions(buf, steps, expected):
    assert buf.view(steps=steps).ids().tolist() == expected


def test_it_follows_adds_updates_and_deletes_and_combines_with_other_choices(buf, path, tmp_path):
    buf.flush()
    shutil.copytree(path, tmp_path / "other")
    reader, many = dr.open(path, "r"), dr.open_many([path, tmp_path / "other"])
    sources = buf, reader, many, dr.mix([buf, reader])
    views = [each.view(steps="subtask=grasp", where="good=true") for each in sources]
    newest = buf.view(steps="subtask=grasp", last=2)
    assert [len(view) for view in views] == [5, 5, 10, 10]
    buf.update([2, 20], subtask=["", "grasp"])
    buf.delete([8])
    buf.add_episode(
        {"t": [30, 31], "force": [0, 0], "is_odd": [0, 1], "subtask": ["grasp", ""]},
        metadata={"good": True},
    )
    buf.flush()
    reader.refresh(), many.refresh()
    drawn = [set(view.sample(300)["t"].tolist()) for view in views]
    assert drawn[0] == drawn[1] == drawn[3] == drawn[2] - {2, 8} == {3, 4, 9, 20, 30}
    assert newest.ids().tolist() == [20, 30]
    buf.add_field("subtask", dr.Field((), str), fill=lambda e: ["grasp"] * e.size, replace=True)
    assert len(views[0]) == 21


def test_windows_reach_other_steps_and_episodes_are_cut_to_runs(buf):
    view = buf.view(steps="subtask=grasp")
    runs = view.sample_sequences(100, 3)["t"]
    assert set(map(tuple, runs.tolist())) == {(2, 3, 4), (3, 4, 5), (4, 5, 6), (15, 16, 17)}
    assert [(e["t"].tolist(), e.gaps.tolist()) for e in view.episodes] == [
        ([2, 3, 4, 8, 9], [3]),
        ([15], []),
    ]
    with pytest.raises(dr.UsageError, match="steps="):
        view.sample_episodes(1)
    with pytest.raises(dr.UsageError, match="'good' is not one; there are: t, force"):
        buf.view(steps="good=true")
    buf.add_field("x", dr.Field((1,), float), fill=lambda episode: episode["t"][:, None])
    pooled = Mixture([Part(view)], fields=["x"], offsets={"x": [0, 1]}).statistics[0]["x"]
    assert pooled["mean"] == pytest.approx([np.mean([2, 3, 3, 4, 4, 5, 8, 9, 9, 15, 16])])


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(alpha=1, eps=0), dr.Epochs()])
def test_one_step_in_a_thousand_keeps_the_samplers_proportions(path, sampler):
    t = np.arange(200_000)
    with dr.open(path, sampler=sampler, seed=0, schema={"flag": dr.Field((), bool, True)}) as buf:
        buf.extend({"t": t, "flag": t % 1000 == 0}, priority=1 + t // 1000 % 4)
        view = buf.view(steps="flag=true")
        view.sample(200)
        buf.update(t[::1000], flag=False)
        buf.update(t[7::1000], flag=True)
        drawn = view.sample(20_000)["t"]
    assert (drawn % 1000 == 7).all()
    expected = [0.1, 0.2, 0.3, 0.4] if isinstance(sampler, dr.Prioritized) else [0.25] * 4
    assert np.bincount(drawn // 1000 % 4) / 20_000 == pytest.approx(expected, abs=0.012)
    if isinstance(sampler, dr.Epochs):
        assert (np.bincount(drawn // 1000) == 100).all()


@pytest.mark.parametrize("pool", [None, 1000])
@pytest.mark.parametrize("choice", [{"steps": "good=1"}, {"where": "kept=1"}, {"last": 30}])
def test_a_pass_resumes_exactly_after_older_steps_have_joined_its_view(path, choice, pool):
    schema = {"good": dr.Field((), int, mutable=True)}
    with dr.open(path, schema=schema, sampler=dr.Epochs(pool), seed=0) as buffer:
        t = np.arange(60)
        buffer.extend({"t": t, "good": t % 2, "terminated": t % 10 == 9})
        buffer.update_episodes([0, 2, 5], {"kept": 1})
        view = buffer.view(**choice)
        view.sample(5)
        buffer.update(t, good=1)
        buffer.update_episodes([1, 3], {"kept": 1})
        buffer.delete(t[50:])
        buffer.checkpoint("now")
        unbroken = [view.sample(5)["t"].tolist() for _ in range(12)]
    with dr.open(path, checkpoint="now") as buffer:
        view = buffer.view(**choice)
        assert [view.sample(5)["t"].tolist() for _ in range(12)] == unbroken


@pytest.mark.parametrize("pool", [None, 1000])
@pytest.mark.parametrize("choice", [{"steps": "good=1"}, {"where": "kept=1"}, {"last": 30}])
def test_a_sets_pass_resumes_exactly_after_older_steps_have_joined_its_view(path, choice, pool):
    schema, t = {"good": dr.Field((), int, mutable=True)}, np.arange(60)
    with dr.open(path, schema=schema, sampler=dr.Epochs(pool)) as buffer:
        buffer.extend({"t": t, "good": t % 2, "terminated": t % 10 == 9})
        buffer.update_episodes([0, 2, 5], {"kept": 1})
        with dr.open_many(path, seed=0, refresh_every=0) as many:
            view = many.view(**choice)
            view.sample(5)
            buffer.update(t, good=1)
            buffer.delete(t[50:])
            buffer.update_episodes([1, 3], {"kept": 1})
            state = view.state_dict()
            unbroken = [view.sample(5)["t"].tolist() for _ in range(12)]
    with dr.open_many(path, seed=0) as many:
        view = many.view(**choice)
        view.load_state_dict(state)
        assert [view.sample(5)["t"].tolist() for _ in range(12)] == unbroken
