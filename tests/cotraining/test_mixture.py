"""`Mixture` on small robots, whose values tell which step they are from."""

import json
import pickle

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import CountCuriosity
from diskreplay.cotraining import Mixture, Part
from tests.support import need


def robot(path, width, fps=10, camera=(16, 32, 3), lengths=(12, 8), **more):
    """Element e of step t's state is t * (e + 1), and its action is t squared, plus e."""
    with dr.open(path) as buffer:
        buffer.update_metadata({"fps": fps})
        for steps in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]):
            t, e = steps[:, None].astype(float), np.arange(width)
            eye = np.stack([np.full(camera, 100 + step, np.uint8) for step in steps])
            fields = {"obs": {"state": t * (e + 1), "eye": eye}, "action": t**2 + e, "t": steps}
            buffer.add_episode(fields | {name: [value] * len(t) for name, value in more.items()})
    return path


@pytest.fixture
def pair(tmp_path):
    need("PIL")
    big = robot(tmp_path / "big", 3, 25, prompt="lift", still=np.float32([0.1, 7]))
    return big, robot(tmp_path / "small", 2, 5, camera=(1, 32, 16))


def test_shares_are_exact_and_default_to_the_sizes(pair):
    short = dr.open(pair[1], "r").view(episodes=[0]).view(last=5)
    for shares, expected in (((None, None), 8), ((3, 2), 6), ((9, None), 9)):
        parts = [
            Part(source, share=share)
            for source, share in zip((pair[0], short), shares, strict=True)
        ]
        with Mixture(parts, fields=["t"], seed=0) as mixture:
            rows = np.array([mixture.sample(10)["part"] for _ in range(10)])
        assert ((rows == 0).sum(axis=1) == expected).all() and len(np.unique(rows, axis=0)) > 1


def test_each_part_reads_the_step_nearest_in_time(pair):
    mixture = Mixture(map(Part, pair), fields=["t"], offsets={"t": [-1, 0, 1, 2, 3]}, fps=10)
    batch = mixture.sample(60)
    shifts = np.array([[-3, 0, 2, 5, 7], [-1, 0, 0, 1, 1]])[batch["part"]]
    now = batch["t"][:, 1:2]
    expected = np.clip(now + shifts, np.where(now < 12, 0, 12), np.where(now < 12, 11, 19))
    assert np.array_equal(batch["t"], expected)
    assert np.array_equal(batch.valid["t"], expected == now + shifts)


def test_pictures_keep_their_shape_and_what_is_missing_is_blank(pair):
    parts = Part(pair[0], rename={"prompt": "task"}), Part(pair[1])
    batch = Mixture(parts, image_size=(8, 8), width=4, offsets={"still": [0, 1]}, fps=5).sample(8)
    for row, is_small in enumerate(batch["part"]):
        expected = np.zeros((8, 8, 3), np.uint8)
        expected[np.s_[:, 2:6] if is_small else np.s_[2:6]] = 100 + batch["t"][row]
        assert np.array_equal(batch["obs/eye"][row], expected)
        assert batch["task"][row] == ("" if is_small else "lift")
        assert batch["present/task"][row] != is_small
        assert batch["present/action"][row].tolist() == [True, True, not is_small, False]
        assert batch["still"][row].any() == batch.valid["still"][row].any() != is_small
    assert batch["action"].dtype == np.float32 and not batch["action"][:, 3].any()


def test_a_tag_corrects_the_task_or_gives_one(pair):
    for store in pair:
        with dr.open(store) as buffer:
            buffer.update_episodes([1], {"task": "stack"})
    parts = Part(pair[0], rename={"prompt": "task"}), Part(pair[1])
    batch = Mixture(parts, fields=["task", "t"], seed=0).sample(40)
    expected = np.where(batch["t"] >= 12, "stack", np.where(batch["part"], "", "lift"))
    assert batch["task"].tolist() == expected.tolist()
    assert np.array_equal(batch["present/task"], expected != "")
    assert set(Mixture([Part(pair[1])], fields=["task"]).sample(40)["task"]) == {"", "stack"}


@pytest.mark.parametrize("normalize", [None, "quantile", "standard"])
def test_prepare_gives_what_training_saw_and_restore_undoes_it(pair, normalize):
    relative = {"action": ("obs/state", [True, False, True])}
    parts = Part(pair[0], relative=relative, rename={"obs/eye": "obs/base"}), Part(pair[1])
    options = {"offsets": {"action": [0, 1]}, "fps": 25, "normalize": normalize, "width": 5}
    mixture = Mixture(parts, image_size=(8, 8), seed=0, **options)
    batch = mixture.sample(12)
    rows = batch["part"] == 0
    with dr.open(pair[0], "r") as store:
        raw = store.get(batch["t"][rows], offsets={"action": [0, 1]})
    seen = mixture.prepare(0, raw)
    for name in ("obs/state", "obs/base", "obs/eye", "action", "present/action", "part"):
        assert np.array_equal(seen[name], batch[name][rows])
    actions = mixture.restore(0, "action", seen["action"], seen["obs/state"])
    np.testing.assert_allclose(actions, raw["action"], atol=1e-4)
    one = mixture.prepare(0, {"obs/state": raw["obs/state"][0]})
    assert "action" not in one and one["obs/eye"].shape == (8, 8, 3)
    assert np.array_equal(
        mixture.restore(0, "action", seen["action"][0], one["obs/state"]), actions[0]
    )
    if normalize:
        assert not seen["still"].any()
    else:
        subtracted = raw["obs/state"][:, None] * [1, 0, 1]
        assert np.array_equal(seen["action"][..., :3], raw["action"] - subtracted)
    with pytest.raises(dr.UsageError, match=r"part 0: .*needs the prepared 'obs/state'"):
        mixture.restore(0, "action", seen["action"])
    with pytest.raises(dr.UsageError, match=r"part 1: field 'obs/state' was recorded"):
        mixture.prepare(1, raw)


@pytest.mark.parametrize("history", [[-1, 0], [-2, 0, 1]])
@pytest.mark.parametrize("chunk", [{"action": [0, 1]}, {}])
def test_a_state_with_offsets_is_the_reference_at_offset_0(path, history, chunk):
    offsets, fields = {"obs/state": history} | chunk, ["obs/state", "action"]
    part = Part(robot(path, 2), relative={"action": "obs/state"})
    mixture = Mixture([part], fields=[*fields, "t"], offsets=offsets, normalize="standard", seed=0)
    batch = mixture.sample(2)
    with dr.open(path, "r") as store:
        raw = store.get(batch["t"], offsets=offsets, fields=fields)
    assert np.array_equal(mixture.prepare(0, raw)["action"], batch["action"])
    for rows in (np.s_[:], 0):
        states = batch["obs/state"][rows]
        for state in (states, states[..., history.index(0), :]):
            actions = mixture.restore(0, "action", batch["action"][rows], state)
            np.testing.assert_allclose(actions, raw["action"][rows], atol=1e-4)


def test_a_reference_whose_drawn_step_is_in_doubt_is_refused(path):
    part = Part(robot(path, 2), relative={"action": "obs/state"})
    offsets = {"action": [0, 1, 2], "obs/state": [-2, -1]}
    mixture = Mixture([part], fields=offsets, offsets=offsets)
    for rows, message in ((3, "lack 0"), (2, "may be a batch or its offsets")):
        with pytest.raises(dr.UsageError, match=message):
            mixture.restore(0, "action", np.zeros((rows, 2)), np.zeros((2, 2)))


def test_restored_integers_do_not_wrap(path):
    robot(path, 1, pwm=np.uint8([0, 0, 0]), grip=np.zeros(3, bool), ticks=np.int64([0, 0, 0]))
    mixture = Mixture([Part(path)], fields=["pwm", "grip", "ticks"])
    assert mixture.restore(0, "pwm", [-0.7, 6.6, 256]).tolist() == [0, 7, 255]
    assert mixture.restore(0, "grip", [-0.7, 0.2, 0.9]).tolist() == [False, False, True]
    assert np.sign(mixture.restore(0, "ticks", [-1e30, 0, 1e30])).tolist() == [-1, 0, 1]


def test_prepare_keeps_swapped_names_apart_and_spreads_one_task(pair):
    swapped = {"action": "obs/state", "obs/state": "action", "prompt": "task"}
    parts = [Part(pair[0], rename=swapped), Part(pair[1])]
    mixture = Mixture(parts, fields=["action", "obs/state", "task"])
    assert "action" not in mixture.prepare(0, {"action": [1, 2, 3]})
    for part, width in enumerate((3, 2)):
        seen = mixture.prepare(part, {"action": np.ones((4, width)), "task": "lift"})
        assert seen["task"].tolist() == ["lift"] * 4 and seen["part"].tolist() == [part] * 4


def test_a_tag_that_changes_later_reaches_the_next_batch(path):
    with dr.open(robot(path, 1)) as buffer:
        mixture = Mixture([Part(buffer)], fields=["task"], seed=0)
        assert set(mixture.sample(20)["task"]) == {""}
        buffer.update_episodes([0, 1], {"task": "stack"})
        assert set(mixture.sample(20)["task"]) == {"stack"}


def test_statistics_leave_out_an_episode_that_goes_while_they_are_measured(path, monkeypatch):
    with dr.open(robot(path, 1)) as buffer:
        mixture, listed = Mixture([Part(buffer)], fields=["action"]), type(buffer.episodes).ids

        def ids_then_delete(episodes):
            ids = listed(episodes)
            buffer.delete(np.arange(12))
            return ids

        monkeypatch.setattr(type(buffer.episodes), "ids", ids_then_delete)
        found = mixture.statistics[0]["action"]
    assert (found["count"], found["min"]) == ([8], [12**2])


def test_a_gap_ends_a_chunk_in_samples_and_statistics(path):
    with dr.open(robot(path, 1, lengths=[6])) as buffer:
        buffer.delete([3])
    mixture = Mixture([Part(path)], fields=["action", "t"], offsets={"action": [0, 1, 2]}, seed=0)
    batch = mixture.sample(30)
    steps = np.minimum(batch["t"][:, None] + [0, 1, 2], np.where(batch["t"] < 3, 2, 5)[:, None])
    assert np.array_equal(batch["action"][..., 0], steps**2)
    assert np.array_equal(batch.valid["action"], steps == batch["t"][:, None] + [0, 1, 2])
    real = np.array([0, 1, 2, 1, 2, 2, 4, 5, 5]) ** 2
    assert mixture.statistics[0]["action"]["mean"] == pytest.approx([real.mean()])


def test_statistics_of_many_blocks_are_exact_and_leave_out_nan(path):
    values = np.random.default_rng(0).standard_cauchy((60_000, 3)).astype(np.float32)
    values[:, 1], values[:, 2], values[::7, 0] = np.arange(60_000), values[:, 2] > 300, np.nan
    with dr.open(path) as buffer:
        for episode in np.split(values, 12):
            buffer.add_episode({"x": episode})
    mixture = Mixture([Part(path)], normalize="quantile")
    found, wide = mixture.statistics[0]["x"], values.astype(float)
    np.testing.assert_allclose([found["q01"], found["q99"]], np.nanquantile(wide, [0.01, 0.99], 0))
    np.testing.assert_allclose(found["std"], np.nanstd(wide, axis=0))
    rare = mixture.prepare(0, {"x": [0, 0, 1]})["x"]
    assert mixture.restore(0, "x", rare)[2] == 1


def test_statistics_and_state_carry_over_to_a_copy(pair):
    options = {"fields": ["action"], "normalize": "standard"}
    first = Mixture(map(Part, pair), seed=0, **options)
    first.sample(7)
    state, statistics = json.loads(json.dumps([first.state_dict(), first.statistics]))
    second = Mixture(map(Part, pair), seed=0, statistics=statistics, **options)
    second.load_state_dict(state)
    assert np.array_equal(first.sample(9)["action"], second.sample(9)["action"])
    statistics[0]["action"]["mean"] = [-1e6] * 3
    shifted = Mixture(map(Part, pair), statistics=statistics, **options)
    batch = pickle.loads(pickle.dumps(shifted)).sample(8)
    assert np.array_equal(batch["action"][:, 0] > 100, batch["part"] == 0)


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        ({"rename": {"obs/ear": "x"}}, {}, "part 1: there is no field 'obs/ear'"),
        ({"rename": {"t": "action"}}, {}, "part 1: fields .* would both be 'action'"),
        ({"rename": {"t": "prompt"}}, {"fields": ["prompt"]}, "part 1: field 'prompt' is a number"),
        ({"rename": {"t": "part"}}, {"fields": ["part"]}, "rename field 'part'"),
        ({"relative": {"action": "state"}}, {}, "part 1: relative names 'state'"),
        ({"relative": {"action": ("obs/state", [1])}}, {}, "part 1: the mask of field 'action'"),
        ({"share": -1}, {}, "shares"),
        ({}, {"fields": ["actions"]}, "no part has a field 'actions'"),
        ({}, {"offsets": {"t": [0]}}, "no part has a field 't'"),
        ({}, {"offsets": {"action": [0, 1]}}, r"rates \[5, 25\], so offsets need fps="),
        ({}, {"fields": ["obs"]}, "part 1: field 'obs/eye' is 32x16"),
        ({}, {"width": 2}, "part 0: field 'action' has 3 elements"),
        ({}, {"normalize": "quantile", "statistics": [{}, {}]}, "part 0: .* field 'action'"),
    ],
)
def test_a_mistake_is_refused_at_once_with_the_part_and_the_field(pair, part, options, message):
    with pytest.raises((dr.UsageError, dr.SchemaError), match=message):
        Mixture([Part(pair[0]), Part(pair[1], **part)], **{"fields": ["action"]} | options)


def test_what_a_source_lacks_or_cannot_keep_is_refused(pair):
    with pytest.raises(
        dr.UsageError, match=r"part 0: field 'action' has 3 .* 'still', which has 2"
    ):
        Mixture([Part(pair[0], relative={"action": "still"})])
    with dr.open(pair[1]) as buffer:
        buffer.update_metadata({"fps": None})
        with pytest.raises(dr.UsageError, match="part 1: its metadata has no fps"):
            Mixture([Part(pair[0]), Part(buffer)], fields=["t"], fps=10)
        buffer.use(CountCuriosity(field="obs/state"))
        with pytest.raises(dr.UsageError, match="part 0: its source has connectors"):
            Mixture([Part(buffer)])


def test_views_and_sets_of_one_store_stay_apart_and_ranks_share_one_sequence(pair, tmp_path):
    torch = need("torch")
    from diskreplay.integrations.torch import IterableReplayDataset

    many = dr.open_many([pair[1], robot(tmp_path / "other", 2, 5, camera=(1, 32, 16))])
    parts = Part(many.view(where="t=0")), Part(many.view(where="t=12")), Part(pair[0])
    mixture = Mixture(parts, fields=["t", "action"], offsets={"action": [0, 1]}, fps=5)

    def batch(size, workers=0, **options):
        data = IterableReplayDataset(mixture, size, seed=1, **options)
        return list(torch.utils.data.DataLoader(data, None, num_workers=workers))[-1]

    whole = batch(12, batches=3)
    halves = [batch(6, rank, rank=rank, world_size=2, start=24, batches=1) for rank in (0, 1)]
    assert torch.equal(torch.cat([half["action"] for half in halves]), whole["action"])
    assert (whole["t"][whole["part"] == 0] < 12).all() and (
        whole["t"][whole["part"] == 1] >= 12
    ).all()
    assert torch.equal(whole["action"][:, 0, 0], whole["t"].float() ** 2)


def test_priorities_reach_the_part_that_a_step_is_from(pair):
    with dr.open(pair[1], sampler=dr.Prioritized(alpha=1)) as buffer:
        mixture = Mixture([Part(pair[0]), Part(buffer)], fields=["t"], seed=0)
        batch = mixture.sample(2)
        row = batch["part"] == 1
        assert mixture.update_priorities(batch.ids[row], [1e9]) == 1
        assert buffer.priorities(batch["t"][row]) == 1e9
        later = mixture.sample(20)
        assert (later["t"][later["part"] == 1] == batch["t"][row]).all()
