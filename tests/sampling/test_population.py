"""What every population must do, whether it is a store, a view, a set of stores or a mix."""

from itertools import pairwise

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.reading.source import run
from diskreplay.sampling import epochs
from diskreplay.sampling.picker import Picker
from diskreplay.sampling.reading import Reach, Reading
from diskreplay.sampling.state import Pass
from diskreplay.store.population import StorePopulation
from tests.support import episode

# A step's action is 100 times its episode's number, plus its place there.
EPISODES = {"a": {0: 5, 1: 2, 2: 6}, "b": {3: 4, 4: 7}}
DELETED = 202
IN_A = [
    t for t in (100 * e + i for e, n in EPISODES["a"].items() for i in range(n)) if t != DELETED
]
IN_B = [100 * e + i for e, n in EPISODES["b"].items() for i in range(n)]
SOURCES = {
    "store": (lambda a, b, both: a, IN_A),
    "newest": (lambda a, b, both: a.view(last=6), IN_A[-6:]),
    "episodes": (lambda a, b, both: a.view(episodes=[0, 2]), IN_A[:5] + IN_A[7:]),
    "set": (lambda a, b, both: both, IN_A + IN_B),
    "view of a set": (lambda a, b, both: both.view(last=12), IN_A[-6:] + IN_B[-6:]),
    "mix": (lambda a, b, both: dr.mix([a, b]), IN_A + IN_B),
}


@pytest.fixture(params=SOURCES)
def check(request, tmp_path):
    """Runs a test with a population, the places of its steps, and their actions."""
    with dr.open(tmp_path / "a", seed=0) as a, dr.open(tmp_path / "b", seed=0) as b:
        for buf, lengths in zip((a, b), EPISODES.values(), strict=True):
            for number, length in lengths.items():
                steps = episode(100 * number, length)
                buf.extend(steps, priority=steps["action"] % 100 + 1)
        a.delete(a.ids()[a.get(a.ids())["action"] == DELETED])
        a.flush(), b.flush()
        make, actions = SOURCES[request.param]
        source = make(a, b, dr.open_many(tmp_path, seed=0))
        ids = source.ids()
        yield lambda test: run(source, lambda p: test(p, p.find(ids), np.array(actions)))


def actions_at(population, places):
    return population.read(places, Reading(fields=("action",)))["action"]


def test_it_holds_its_steps_and_no_others(check):
    def test(population, places, actions):
        assert population.size == len(actions)
        assert actions_at(population, places).tolist() == actions.tolist()
        others = np.setdiff1d(np.arange(-2, 40), population.gather(StorePopulation.ids))
        assert (population.find(others) == -1).all()

    check(test)


@pytest.mark.parametrize("ahead", [0, 1, 3])
def test_eligible_steps_are_those_whose_window_is_whole(check, ahead):
    def test(population, places, actions):
        everywhere, reach = set(IN_A + IN_B), Reach(0, ahead, full=True)
        whole = np.array([set(range(t, t + ahead + 1)) <= everywhere for t in actions])
        assert population.is_whole(places, reach).tolist() == whole.tolist()
        assert population.eligible(reach).tolist() == places[whole].tolist()
        runs = actions_at(population, population.walk(places[whole], reach))
        assert runs.tolist() == (actions[whole][:, None] + np.arange(ahead + 1)).tolist()

    check(test)


@pytest.mark.parametrize("is_prioritized", [False, True])
def test_accepted_proposals_come_in_true_proportion(check, is_prioritized):
    def test(population, places, actions):
        masses, propose = population.masses(dr.Prioritized(alpha=1, eps=0))
        picker = Picker(population, 40_000, Reach(), True)
        assert masses.leaves(places).tolist() == (actions % 100 + 1).tolist()
        assert picker.fill_by_rejection(propose if is_prioritized else population.proposer())
        shares = actions % 100 + 1.0 if is_prioritized else np.ones(len(actions))
        due = 40_000 * shares / shares.sum()
        counts = (picker.picked[:, None] == places).sum(axis=0)
        assert counts.sum() == 40_000 and (abs(counts - due) < 4.5 * np.sqrt(due)).all()

    check(test)


def test_without_replacement_a_picker_takes_each_step_once(check):
    def test(population, places, actions):
        picker = Picker(population, len(places), Reach(), False)
        assert picker.offer(np.array([-1, places[2], places[2], places[0]])) == 4
        picker.fill_from(places, np.ones(len(places)))
        assert picker.picked[:2].tolist() == [places[2], places[0]]
        assert sorted(picker.picked) == places.tolist()

    check(test)


def test_ranks_list_every_step_once_however_they_are_divided(check):
    def test(population, places, actions):
        edges = [0, 2**61, 2**62, 2**63 - 1]
        ceiling = epochs._begin(population, None).ceiling
        parts = [epochs._ranked(population, Pass(7, ceiling, lo), hi) for lo, hi in pairwise(edges)]
        assert (
            sorted(np.concatenate(parts, axis=1)[1])
            == population.gather(StorePopulation.ids).tolist()
        )

    check(test)


def test_episodes_are_those_with_a_step_here(check):
    def test(population, places, actions):
        records = population.gather(StorePopulation.episode_records)
        ids = population.gather(StorePopulation.episode_ids)
        episodes = population.episodes(records, StorePopulation.read_episode)
        assert [each["action"][0] // 100 for each in episodes] == np.unique(actions // 100).tolist()
        assert [each.id for each in episodes] == ids.tolist()
        assert population.translate(ids, StorePopulation.find_episodes).tolist() == records.tolist()
        assert [each.gaps.tolist() for each in episodes if len(each.gaps)] == [[2]]
        whole = population.gather(lambda part: part.episode_records(whole=True))
        for each in population.episodes(whole, StorePopulation.read_episode):
            assert np.isin(population.find(each.ids), places).all()

    check(test)
