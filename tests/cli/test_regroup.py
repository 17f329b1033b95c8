from fractions import Fraction

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.curation import regroup
from diskreplay.curation.selection import Selection
from tests.cli.contents import episodes_of, plain
from tests.support import episode, fingerprint


def listed(url):
    return list(episodes_of(url).values())


def test_merged_stores_split_again_into_disjoint_parts_that_cover_them(run, tmp_path):
    a, b, both, x, y = (tmp_path / name for name in ("a", "b", "both", "x", "y"))
    with dr.open(a) as buffer:
        buffer.add_episode(episode(0, 3)), buffer.add_episode(episode(3, 2, "cut"))
    with dr.open(b) as buffer:  # Its first step would continue the other's last.
        for k in range(3):
            buffer.extend(episode(5 + 10 * k, 4, "truncated"), priority=np.arange(4) * 5)
    assert run("merge", a, b, both).lines[0].startswith(f"Wrote {both}: 5 episodes, 17 steps")
    assert listed(both) == listed(a) + listed(b)
    assert run("split", both, x, y, "--fractions", "60/40").status == 0
    assert (len(listed(x)), len(listed(y))) == (3, 2)
    assert sorted(listed(x) + listed(y), key=lambda each: each["steps"]["action"]) == listed(both)


def test_declarations_nesting_and_varying_fields_survive(run, path, monkeypatch):
    monkeypatch.setattr("diskreplay.store.scan.BLOCK_BYTES", 700)
    schema = {
        "obs/points": dr.Field((None, 2), "int16", compression=None),
        "reward": dr.Field((), "float64", compression="blosc"),
        "value": dr.Field((), "float16", mutable=True),
    }
    with dr.open(path, schema=schema, sampler=dr.Epochs()) as buffer:
        for k in range(3):
            obs = {"points": [np.full((t, 2), k) for t in range(8)], "pair": (range(8), ["é"] * 8)}
            buffer.add_episode({"obs": obs, "reward": [0.1] * 7}, metadata=[k, None])
        buffer.update(buffer.ids(), value=np.arange(21))
        fields = buffer.schema
    merged = path.with_name("merged")
    assert run("merge", path, merged).status == 0
    assert listed(merged) == listed(path)
    with dr.open(merged, "r") as buffer:
        assert (buffer.schema, buffer.sampler) == (fields, dr.Epochs())


def windows(url):
    """For each step, by its unique action: its window's values, or None where it has no window."""
    found = {}
    with dr.open(url, "r") as buffer:
        ids = buffer.ids()
        for step_id, action in zip(ids, buffer.get(ids)["action"].tolist(), strict=True):
            for name, options in {"back": {"stack": 2}, "ahead": {"n_step": 2}}.items():
                try:
                    batch = buffer.get([step_id], **options)
                    found[action, name] = plain(batch), batch.discounts.tolist()
                except KeyError:
                    found[action, name] = None
    return found


@pytest.mark.parametrize("has_next_obs", [True, False])
@pytest.mark.parametrize("block", [3, 1000])
def test_lost_steps_stay_gaps_that_no_window_crosses(run, path, monkeypatch, block, has_next_obs):
    monkeypatch.setattr("diskreplay.store.scan.MAX_BLOCK_STEPS", block)
    random = np.random.default_rng(block)
    with dr.open(path, capacity=140) as buffer:
        for t in range(50):
            steps = {"action": 3 * t + np.arange(3), "reward": random.random(3), "obs": [t] * 3}
            steps |= {flag: random.random(3) < 0.08 for flag in ("terminated", "truncated")}
            buffer.add_batch(
                steps | ({"next_obs": [t + 1] * 3} if has_next_obs else {}), autoreset="disabled"
            )
            if random.random() < 0.1:
                buffer.end_episode(0, metadata={"t": t})
        buffer.delete(random.choice(buffer.ids(), 45))
    merged = path.with_name("merged")
    assert run("merge", path, merged).status == 0
    assert listed(merged) == listed(path)
    assert windows(merged) == (expected := windows(path))
    assert 40 < list(expected.values()).count(None) < len(expected) - 40


def test_an_open_episode_is_cut_where_its_stream_goes_on(run, tmp_path):
    for name, start in (("a", 0), ("b", 3)):
        with dr.open(tmp_path / "runs" / name) as buffer:
            buffer.extend(episode(start, 3, "open"))
    dr.open(tmp_path / "runs/0-empty").close()
    assert run("merge", tmp_path / "runs", tmp_path / "all").status == 0
    assert [each["ended"] for each in listed(tmp_path / "all")] == ["cut", "open"]


@pytest.mark.parametrize("change", [{"action": [0.5]}, {"action": [[1]]}, {"extra": [1]}])
def test_stores_of_other_fields_are_not_merged(run, store, change):
    with dr.open(other := store.with_name("other")) as buffer:
        buffer.add_episode(episode(0, 1) | change)
    assert run("merge", store, other, store.with_name("all")).refused(repr(next(iter(change))))
    assert sorted(store.parent.iterdir()) == [other, store]


@pytest.mark.parametrize(
    ("fractions", "sizes"),
    [("90/10", [12, 1]), (".5,0.25,.25", [7, 3, 3]), ("998/1/1", [11, 1, 1]), (None, [7, 6])],
)
def test_parts_get_their_shares_and_none_is_empty(run, store, fractions, sizes):
    files, parts = fingerprint(store), [f"{store}-{n}" for n in range(len(sizes))]
    assert run("split", store, *parts, *["--fractions", fractions] * bool(fractions)).status == 0
    assert [len(listed(part)) for part in parts] == sizes
    dealt = [each for part in parts for each in listed(part)]
    assert sorted(dealt, key=lambda each: each["metadata"]["k"]) == listed(store)
    assert fingerprint(store) == files


def test_the_seed_decides_the_split(run, store):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run("split", store, f"{store}-{name}", f"{store}-{name}-rest", "--seed", seed)
    assert listed(f"{store}-a") == listed(f"{store}-b") != listed(f"{store}-c")


def test_a_wrong_split_makes_nothing(run, store):
    a, b = store.with_name("a"), store.with_name("b")
    for fractions in ("90", "1/2/3", "1/0", "a/b", "-1/2", "nan/1"):
        assert run("split", store, a, b, f"--fractions={fractions}").status == 2
    assert run("split", store, a).status == 2
    assert run("split", store, a, a).refused("twice")
    assert run("split", store, a, a / "inner").refused("inside")
    assert run("split", store, *(f"{a}{n}" for n in range(14))).refused("the store has 13")
    assert list(store.parent.iterdir()) == [store]


def test_an_interrupt_in_the_last_part_takes_back_the_first(store):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        regroup.split(
            str(store), [f"{store}-a", f"{store}-b"], Selection(), [Fraction(1)] * 2, 0, interrupt
        )
    assert list(store.parent.iterdir()) == [store]


def test_steps_that_a_writer_takes_away_fail_a_merge(path, tiny, monkeypatch):
    def turn_over(done, total):
        buffer.add_episode(episode(1000, 100))
        buffer.flush()

    monkeypatch.setattr("diskreplay.store.scan.MAX_BLOCK_STEPS", 10)
    with dr.open(path, capacity=100, flush_every=None) as buffer:
        buffer.add_episode(episode(0, 100))
        buffer.flush()
        with pytest.raises(dr.UsageError, match="removed steps"):
            regroup.merge([str(path)], f"{path}-all", None, turn_over)
    assert list(path.parent.iterdir()) == [path]


def test_next_obs_is_derived_for_fields_that_were_given_as_paths(run, path):
    with dr.open(path) as buffer:
        buffer.add_episode({"obs/x": [1, 2, 3], "obs/y/z": [4, 5, 6], "action": [7, 8, 9]})
    new = path.with_name("new")
    assert run("rewrite", path, new, "--derive-next-obs").status == 0
    with dr.open(new, "r") as buffer:
        steps = buffer.get(buffer.ids())
    assert (steps["next_obs/x"].tolist(), steps["next_obs/y/z"].tolist()) == ([2, 3], [5, 6])
