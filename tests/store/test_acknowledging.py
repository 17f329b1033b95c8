"""Under `acknowledge="checkpoint"`, a use lasts only once a checkpoint follows it."""

import json
import re
from collections import Counter
from copy import deepcopy
from itertools import count

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from tests.stores import commits, crashed_copy, die_at_change, flip, forge, in_child
from tests.support import cli, python

SCHEMA = {"tokens": dr.Field((None,), "int32")}


def queue(path, **options):
    options = {"max_uses": 1, "flush_every": None, "seed": 0} | options
    return dr.open(path, acknowledge="checkpoint", schema=SCHEMA, **options)


def add(buffer, numbers):
    """Groups of four, which are also episodes."""
    numbers = np.array(numbers)
    steps = {"number": numbers, "group": numbers // 4, "terminated": numbers % 4 == 3}
    steps["tokens"] = [np.full(number % 5, number) for number in numbers]
    return buffer.extend(steps, priority=numbers + 1.0)


def numbers_in(source):
    return source.get(source.ids())["number"].tolist() if len(source) else []


def take(buffer, groups):
    return buffer.sample_groups(groups, "group", size=4, order="oldest")["number"].ravel().tolist()


def header_of(file):
    content = file.read_bytes()
    return json.loads(content[44 : 44 + int.from_bytes(content[8:12], "little")])


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_reopening_brings_back_what_no_checkpoint_followed(ending, path, tmp_path, tiny):
    with queue(path) as buffer:
        ids = add(buffer, range(40))
        assert take(buffer, 2) == list(range(8))
        buffer.checkpoint("saved")
        ids = np.append(ids, add(buffer, range(40, 60)))
        assert take(buffer, 10) == list(range(8, 48))
        assert numbers_in(buffer) == list(range(48, 60))
        assert (buffer.stats()["steps"], buffer.stats()["episodes"]) == (12, 3)
        assert len(buffer.episodes) == 3
        with pytest.raises(KeyError):
            buffer.get(ids[20:21])
        buffer.compact()
        buffer.flush()
        path = crashed_copy(buffer, tmp_path / "killed") if ending == "kill" else path
    assert health.verify(path).ok
    with dr.open(path) as buffer:
        assert (buffer.acknowledge, buffer.stats()["sampled"]) == ("checkpoint", 8)
        assert buffer.ids().tolist() == ids[8:].tolist()
        assert buffer.priorities(ids[8:]).tolist() == list(range(9, 61))
        episodes = [episode["number"].tolist() for episode in buffer.episodes]
        assert episodes == np.arange(8, 60).reshape(-1, 4).tolist()
        assert buffer.get(ids[9:10], offsets={"number": [-1, 1]})["number"].tolist() == [[8, 10]]
        assert take(buffer, 13) == list(range(8, 60))
        buffer.checkpoint("saved")
    with dr.open(path) as buffer:
        assert len(buffer) == 0
    assert not list(path.glob("number/c.*"))


class Model:
    """Each step's uses, now and as of the last checkpoint."""

    def __init__(self, most):
        self.most, self.uses, self.lasting, self.ids = most, {}, {}, {}

    def held(self):
        return [number for number, uses in self.uses.items() if uses < self.most]

    def groups(self):
        groups = {}
        for number in self.held():
            groups.setdefault(number // 4, []).append(number)
        return groups

    def use(self, numbers):
        for number in np.ravel(numbers).tolist():
            self.uses[number] += 1
            assert self.uses[number] <= self.most

    def remove(self, numbers):
        return len([self.uses.pop(number) for number in numbers if number in self.uses])

    def checkpoint(self):
        self.uses = {number: self.uses[number] for number in self.held()}
        self.lasting = dict(self.uses)

    def reopen(self):
        self.uses = {number: self.lasting.get(number, 0) for number in self.uses}


def draw_at_random(random, buffer, recent, model):
    held, groups, n = model.held(), model.groups(), int(random.integers(1, 4))
    whole = [members for members in groups.values() if len(members) == 4]
    kind = random.choice(["steps", "view", "oldest", "groups", "sequences", "episodes"])
    if kind == "steps" and len(held) >= 3 * n:
        model.use(buffer.sample(3 * n)["number"])
    elif kind == "view" and len(held) >= n:
        drawn = recent.sample(n)["number"]
        assert set(drawn) <= set(held[-9:])
        model.use(drawn)
    elif kind == "oldest" and len(whole) >= n:
        assert take(buffer, n) == np.ravel(whole[:n]).tolist()
        model.use(whole[:n])
    elif kind == "oldest":
        with pytest.raises(dr.NotEnoughData):
            take(buffer, n)
    elif kind == "groups" and len(groups) >= n:
        batch = buffer.sample_groups(n, "group")
        for row, mask in zip(batch["number"], batch.mask, strict=True):
            assert row[mask].tolist() == groups[row[0] // 4]
        model.use(batch["number"][batch.mask])
    elif kind == "sequences" and whole:
        model.use(buffer.sample_sequences(1, 2)["number"])
    elif kind == "episodes" and whole:
        (episode,) = buffer.sample_episodes(1)
        assert episode["number"].tolist() in whole
        model.use(episode["number"])


def edit_at_random(random, buffer, model, added):
    if random.random() < 0.5:
        doomed = np.unique(random.integers(max(added - 40, 0), added, 3)).tolist()
        assert buffer.delete([model.ids[number] for number in doomed]) == model.remove(doomed)
    else:
        limit = added - int(random.integers(30, 90))
        stale = [n for group in model.groups().values() if group[0] < limit for n in group]
        assert buffer.expire("number", below=limit, by="group") == model.remove(stale)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize(
    ("most", "sampler", "index"),
    [
        (1, dr.Uniform(), "tiny"),
        (1, dr.Epochs(), "unpaged"),
        (2, dr.Prioritized(), "tiny"),
        (3, dr.Uniform(), "unpaged"),
    ],
)
def test_any_calls_give_what_a_naive_model_does(most, sampler, index, seed, tmp_path, request):
    request.getfixturevalue(index)
    random, model, added = np.random.default_rng(seed), Model(most), 0
    buffer = queue(path := tmp_path / "store", max_uses=most, sampler=sampler)
    buffer.checkpoint("saved")
    saved, recent, reader = deepcopy(model), buffer.view(last=9), dr.open(path, "r")
    for turn in range(400):
        choice = random.random()
        if choice < 0.25 or not added:
            numbers = range(added, added := added + 4 * int(random.integers(1, 5)))
            model.ids |= dict(zip(numbers, add(buffer, numbers).tolist(), strict=True))
            model.uses |= dict.fromkeys(numbers, 0)
        elif choice < 0.78:
            draw_at_random(random, buffer, recent, model)
        elif choice < 0.84:
            edit_at_random(random, buffer, model, added)
        elif choice < 0.91:
            buffer.compact() if choice < 0.86 else None
            buffer.flush()
            reader.refresh()
            assert numbers_in(reader) == list(model.uses)
        elif choice < 0.95:
            buffer.checkpoint("saved")
            model.checkpoint()
            saved = deepcopy(model)
        else:
            buffer.flush()
            path = crashed_copy(buffer, tmp_path / str(turn)) if choice < 0.97 else path
            buffer.close()
            reader.close()
            is_rewound = choice > 0.99
            buffer = dr.open(path, flush_every=None, checkpoint="saved" if is_rewound else None)
            model.uses = dict(saved.uses) if is_rewound else model.uses
            model.reopen()
            recent, reader = buffer.view(last=9), dr.open(path, "r")
        assert buffer.ids().tolist() == [model.ids[number] for number in model.held()]
    assert numbers_in(buffer) == model.held()
    buffer.close()
    reader.close()
    assert health.verify(path).ok


@pytest.mark.slow
@pytest.mark.parametrize("most", [1, 3])
def test_a_kill_anywhere_in_a_checkpoint_leaves_its_uses_with_it(most, tmp_path, tiny):
    def train(path, change):
        buffer = queue(path, max_uses=most)
        add(buffer, range(40))
        take(buffer, 1)
        buffer.checkpoint("saved", metadata=1)
        take(buffer, 6)
        die_at_change(change)
        buffer.checkpoint("saved", metadata=2)

    outcomes = set()
    for change in count(1):
        code = in_child(lambda: train(tmp_path / str(change), change))  # noqa: B023
        with dr.open(tmp_path / str(change)) as buffer:
            outcomes.add(stage := buffer.checkpoints["saved"])
            second = range(4, 28) if most == 1 else range(24)
            uses = Counter([*range(4), *second] if stage == 2 else range(4))
            while len(buffer):
                uses.update(take(buffer, 1))
        assert uses == dict.fromkeys(range(40), most)
        if code == 0:
            break
        assert code == -9
    assert outcomes == {1, 2}


@pytest.mark.slow
def test_through_kills_the_saved_model_trains_on_each_flushed_group_once(tmp_path):
    code = "import sys; from tools.kill_queue import run; print(run(sys.argv[1], 16, 0))"
    job, generators, trained, flushed = map(int, re.findall(r"\d+", python(code, tmp_path)))
    assert job > 3 and generators > 3 and trained >= flushed > 20


def test_a_failed_checkpoint_acknowledges_nothing(path, monkeypatch):
    def refuse(*arguments):
        raise dr.StorageError("the disk is away")

    buffer = queue(path)
    add(buffer, range(8))
    buffer.flush()
    take(buffer, 1)
    with monkeypatch.context() as patch:
        patch.setattr("diskreplay.storage.log.Log.publish", refuse)
        with pytest.raises(dr.StorageError, match="the disk is away"):
            buffer.checkpoint("saved")
    for call in (buffer.flush, buffer.close):
        with pytest.raises(dr.StorageError, match="reopen the store"):
            call()
    with dr.open(path) as buffer:
        assert (numbers_in(buffer), buffer.checkpoints) == (list(range(8)), {})


def test_expire_leaves_used_steps_to_come_back_and_deleting_does_not(path):
    with queue(path) as buffer:
        ids = add(buffer, range(16))
        take(buffer, 2)
        assert buffer.expire("number", below=10, by="group") == 4
        assert buffer.delete(ids[:4]) == 4
    with dr.open(path) as buffer:
        assert numbers_in(buffer) == [4, 5, 6, 7, 12, 13, 14, 15]
        assert buffer.expire("number", below=5) == 1
        take(buffer, 1)
        buffer.clear()
    with dr.open(path) as buffer:
        assert len(buffer) == 0


def test_steps_come_back_with_the_fields_that_were_added_meanwhile(path, tiny):
    with queue(path) as buffer:
        add(buffer, range(40))
        take(buffer, 5)
        buffer.add_field("twice", dr.Field((), "int64"), fill=lambda each: 2 * each["number"])
        buffer.annotate("thrice", lambda each: 3 * each["number"])
    with dr.open(path) as buffer:
        batch = buffer.get(buffer.ids())
        assert batch["twice"].tolist() == list(range(0, 80, 2))
        assert batch["thrice"].tolist() == list(range(0, 120, 3))


def test_a_rate_limit_owes_the_draws_that_were_taken_back(path):
    limit = dr.RateLimit(samples_per_insert=1, min_size=0, slack=8, timeout=0)
    with queue(path, limit=limit) as buffer:
        for start in range(0, 40, 8):
            add(buffer, range(start, start + 8))
            take(buffer, 2)
    with dr.open(path, limit=limit) as buffer:
        with pytest.raises(TimeoutError):
            add(buffer, range(40, 44))
        assert [number for _ in range(10) for number in take(buffer, 1)] == list(range(40))
        add(buffer, range(40, 44))


def test_only_delivered_batches_are_acknowledged(path):
    with queue(path) as buffer:
        add(buffer, range(40))
        batches = buffer.batches(4, prefetch=3)
        trained = next(batches)["number"].tolist()
        buffer.checkpoint("saved")
        next(batches)
        batches.close()
    with dr.open(path) as buffer:
        assert sorted(trained + numbers_in(buffer)) == list(range(40))


def test_a_mix_of_its_views_uses_each_step_once(path):
    with queue(path) as buffer:
        add(buffer, range(24))
        mix = dr.mix([buffer, buffer.view(last=100)], [1, 1])
        drawn = [mix.sample(8)["number"] for _ in range(3)]
        assert sorted(np.ravel(drawn)) == list(range(24)) and len(mix) == 0
    with dr.open(path) as buffer:
        assert len(buffer) == 24


def test_a_rewind_to_a_kept_state_takes_back_its_uses(path):
    with queue(path) as buffer:
        add(buffer, range(8))
        buffer.checkpoint("saved")
        add(buffer, range(8, 16))
        take(buffer, 3)
    with dr.open(path, checkpoint="saved") as buffer:
        assert numbers_in(buffer) == list(range(8))
    with dr.open(path, checkpoint="before-rewind") as buffer:
        assert take(buffer, 4) == list(range(16))


@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized(), dr.Epochs()])
def test_a_rewound_queue_draws_what_the_unbroken_one_did(sampler, path, tiny):
    def draws(buffer):
        calls = [lambda: buffer.sample(5), lambda: buffer.sample_groups(2, "group", size=2)]
        return [call().ids.tolist() for call in calls * 4]

    with queue(path, max_uses=2, sampler=sampler) as buffer:
        add(buffer, range(120))
        draws(buffer)
        buffer.checkpoint("saved")
        unbroken = draws(buffer)
    with dr.open(path, checkpoint="saved") as buffer:
        assert draws(buffer) == unbroken


def test_a_copy_brings_back_the_same_steps(path, tmp_path, tiny):
    with queue(path) as buffer:
        add(buffer, range(40))
        take(buffer, 2)
        buffer.checkpoint("saved")
        take(buffer, 3)
    assert cli("copy", path, tmp_path / "copy").returncode == 0
    assert "1 use, acknowledged by checkpoints" in cli("info", tmp_path / "copy").stdout
    with dr.open(tmp_path / "copy") as buffer:
        assert take(buffer, 8) == list(range(8, 40))


@pytest.mark.parametrize("damage", ["shard", "commit", "every commit"])
def test_a_repair_leaves_every_unacknowledged_step_to_be_drawn(damage, path, unpaged):
    with queue(path) as buffer:
        add(buffer, range(60))
        buffer.flush()
        for _ in range(3):
            take(buffer, 2)
            buffer.flush()
    if damage == "shard":
        flip(sorted(path.glob("number/c.*"))[-1], -1)
    else:
        for file in commits(path)[-3:-2] if damage == "commit" else commits(path):
            flip(file, 50)
    assert not health.repair(path, confirm=lambda report: True).ok
    assert health.verify(path).ok and header_of(commits(path)[-1])["format"] == 3
    with dr.open(path) as buffer:
        held = numbers_in(buffer)
        assert held[:24] == list(range(24)) and buffer.acknowledge == "checkpoint"
        assert sorted(buffer.sample(len(held))["number"]) == held


@pytest.mark.parametrize("entry", [[], [3, -1], [1.5], [2**63], "text", 7])
def test_forged_uses_are_damage(entry, path):
    with queue(path) as buffer:
        add(buffer, range(8))
    blob = {"ledger/unacknowledged": json.dumps({"0": entry}).encode()}
    forge(commits(path)[-1], lambda header, blobs: blobs.update(blob))
    with pytest.raises(dr.CorruptionError):
        dr.open(path)


def test_a_commit_holds_only_the_uses_since_the_last(path):
    with queue(path) as buffer:
        buffer.extend({"number": np.arange(20_000), "tokens": [[1]] * 20_000})
        buffer.sample(10_000)
        buffer.flush()
        buffer.sample(4)
        buffer.flush()
        sizes = [entry[2] for entry in header_of(commits(path)[-1])["blobs"].values()]
    assert sum(sizes) < 200


def test_only_a_store_that_has_used_it_is_of_version_3(path):
    def version(**options):
        dr.open(path, **options).close()
        return header_of(commits(path)[-1])["format"]

    with dr.open(path, max_uses=1, acknowledge="sample") as buffer:
        buffer.add(number=0)
        buffer.checkpoint("plain")
    assert version() == 2 and "acknowledge" not in header_of(commits(path)[-1])["config"]
    assert version(acknowledge="checkpoint") == 3
    # Its checkpoints may keep commits of that version.
    assert version(acknowledge="sample") == version(checkpoint="plain") == 3


@pytest.mark.parametrize("change", [{"acknowledge": "sample"}, {"max_uses": 2}])
def test_reopening_with_other_settings_still_brings_steps_back(change, path):
    with queue(path) as buffer:
        add(buffer, range(8))
        take(buffer, 2)
    with dr.open(path, **change) as buffer:
        assert take(buffer, 2) == list(range(8))
    with dr.open(path) as buffer:
        assert len(buffer) == (8 if "max_uses" in change else 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_uses": None}, "needs max_uses"),
        ({"capacity": 10}, "cannot have capacity=10"),
        ({"max_bytes": "1MB"}, "cannot have max_bytes="),
        ({"capacity": 10, "eviction": dr.Reservoir()}, "cannot have eviction=Reservoir"),
    ],
)
def test_what_would_lose_steps_is_refused_by_name(options, cause, path):
    with pytest.raises(dr.UsageError, match=cause):
        queue(path, **options)
    assert not path.exists()
    dr.open(path, **{"max_uses": 1} | options).close()
    with pytest.raises(dr.UsageError, match=cause):
        dr.open(path, acknowledge="checkpoint")


def test_a_queue_cannot_be_given_a_capacity_or_an_unknown_moment(path):
    with pytest.raises(dr.UsageError, match=r"acknowledge must be .*'checkpoint'"):
        dr.open(path, max_uses=1, acknowledge="flush")
    with queue(path) as buffer:
        add(buffer, range(8))
        with pytest.raises(dr.UsageError, match="cannot have capacity=4"):
            buffer.resize(4)
        assert (len(buffer), buffer.capacity) == (8, None)
