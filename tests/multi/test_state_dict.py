"""`state_dict` and `load_state_dict`, on every kind of source."""

import copy
import json
import shutil
from contextlib import ExitStack
from itertools import islice

import pytest

import diskreplay as dr
from tests.multi.runs import (
    BUILDS,
    SAMPLERS,
    SETS,
    Peek,
    contents,
    draws,
    opened,
    record,
    through_json,
)
from tests.multi.stores import fill
from tests.stores import crashed_copy

KINDS = BUILDS | SETS


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_loaded_state_goes_on_as_the_saved_source_does(sampler, tmp_path, stack):
    record(tmp_path, SAMPLERS[sampler])
    for kind, build in KINDS.items():
        source = build(*opened(tmp_path, stack, mode="r"))
        draws(source, 5)
        source.view()
        state = through_json(source.state_dict())
        assert len(json.dumps(state)) < 2000
        expected = draws(source), draws(source.view(last=30))
        for other in (build(*opened(tmp_path, stack, mode="r")), source):
            draws(other, 1)
            other.load_state_dict(state)
            assert other.state_dict() == state
            assert (draws(other), draws(other.view(last=30))) == expected, kind


def test_a_writer_commits_the_state_that_it_loads(tmp_path):
    record(tmp_path)
    with dr.open(tmp_path / "online") as buf:
        state, expected = buf.state_dict(), draws(buf)
        buf.flush()
        buf.load_state_dict(state)
    with dr.open(tmp_path / "online") as buf:
        assert draws(buf) == expected


@pytest.mark.parametrize("kind", ["buffer", "view", "set", "view of a set", "nested mix"])
def test_the_draws_of_connectors_resume(kind, tmp_path, stack):
    def build():
        source = KINDS[kind](*(parts := opened(tmp_path, stack, mode="r")))
        (parts[0] if kind == "view" else source).use(Peek())
        return source

    record(tmp_path)
    first, second = build(), build()
    draws(first, 3)
    second.load_state_dict(through_json(first.state_dict()))
    assert draws(second) == draws(first)


@pytest.mark.parametrize("sampler", ["uniform", "epochs", "pooled"])
def test_a_set_that_was_numbered_in_another_order_and_has_moved(sampler, tmp_path, stack):
    def build(many):
        chosen = many.episodes.find("length>15")
        return dr.mix([many, many.view(episodes=chosen)])

    for name in ("zebra", "ant", "moth"):
        fill(tmp_path / "here" / name, 100 * len(name) ** 2, [10, 20], sampler=SAMPLERS[sampler])
        if name == "zebra":
            many = stack.enter_context(dr.open_many(tmp_path / "here", seed=2**100))
    many.refresh()
    draws(source := build(many), 3)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    moved = stack.enter_context(dr.open_many(tmp_path / "there"))
    assert moved.urls[0].endswith("ant") and many.urls[0].endswith("zebra")
    (other := build(moved)).load_state_dict(through_json(source.state_dict()))
    assert draws(other, 30) == draws(source, 30)


def test_a_state_fits_a_set_that_has_grown_and_not_one_that_has_lost_a_store(tmp_path, stack):
    record(tmp_path)
    many = stack.enter_context(dr.open_many(tmp_path / "fleet"))
    state = many.state_dict()
    fill(tmp_path / "fleet/0", 9000, [10])
    many.refresh()
    grown = stack.enter_context(dr.open_many(tmp_path / "fleet"))
    grown.load_state_dict(state)
    assert draws(grown) == draws(many)
    with dr.open_many(tmp_path / "fleet/a") as less, pytest.raises(dr.UsageError, match="lacks"):
        less.load_state_dict(state)


def test_the_state_of_another_source_is_refused_with_the_cause(tmp_path, stack):
    record(tmp_path)
    buf, demos, many = opened(tmp_path, stack)
    passes = stack.enter_context(dr.open(tmp_path / "demos", "r", sampler=dr.Epochs()))
    (connected := dr.mix([demos, buf])).use(Peek())
    for saved, source, cause in [
        (buf, demos, "store="),
        (many, demos, "kind='set'"),
        (demos, passes, "sampler='Uniform'"),
        (buf.view(last=5), buf.view(last=6), "'last': 5"),
        (buf.view(episodes=[0]), buf.view(episodes=[1]), "episodes"),
        (dr.mix([demos, buf], [1, 3]), dr.mix([demos, buf]), r"shares=\[0.25, 0.75\]"),
        (dr.mix([demos, buf]), dr.mix([demos, many]), "in source 1 of the mix"),
        (connected, dr.mix([demos, buf]), "1 connectors"),
    ]:
        state = saved.state_dict()
        draws(source, 1)
        before = source.state_dict()
        with pytest.raises(dr.UsageError, match=f"does not fit.*{cause}"):
            source.load_state_dict(state)
        assert source.state_dict() == before


def routes(value, route=()):
    yield route
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from routes(value[key], (*route, key))


@pytest.mark.parametrize("sampler", ["epochs", "pooled"])
def test_a_malformed_state_is_refused_and_changes_nothing(sampler, tmp_path, stack):
    record(tmp_path, SAMPLERS[sampler])
    source = BUILDS["nested mix"](*opened(tmp_path, stack))
    draws(source, 2)
    state = [source.state_dict()]
    draws(source, 2)
    before = source.state_dict()
    for *route, last in routes(state[0], (0,)):
        for wrong in (-7, 2**130, float("nan"), [[["x"]]]):
            spoilt = part = copy.deepcopy(state)
            for key in route:
                part = part[key]
            part[last] = wrong
            with pytest.raises(dr.UsageError, match="state"):
                source.load_state_dict(spoilt[0])
    assert source.state_dict() == before


@pytest.mark.parametrize("where", ["disk", "bucket"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_state_is_that_of_the_last_batch_taken(sampler, where, tmp_path, stack):
    root = tmp_path if where == "disk" else f"memory://{tmp_path.name}"
    record(root, SAMPLERS[sampler])
    for kind in ("buffer", "view", "set", "nested mix"):
        source, other = (KINDS[kind](*opened(root, stack, mode="r")) for _ in "ab")
        batches, states, taken = source.batches(7), [], []
        for _ in range(12):
            states.append(source.state_dict())
            taken.append(contents(next(batches)))
        batches.close()
        for at, state in enumerate(states[:-1]):
            other.load_state_dict(state)
            assert draws(other, 2) == taken[at : at + 2], (kind, at)


def test_a_running_iterator_follows_a_state_that_is_loaded(tmp_path, stack):
    record(tmp_path)
    source = BUILDS["mix"](*opened(tmp_path, stack))
    states, expected = [], []
    for _ in range(8):
        states.append(source.state_dict())
        expected += draws(source, 1)
    batches = source.batches(7)
    for at in (0, 4, 1):  # After two batches from 0, it has drawn ahead as far as 4.
        source.load_state_dict(states[at])
        assert list(map(contents, islice(batches, 2))) == expected[at : at + 2]
    source.load_state_dict(states[5])
    batches.close()
    assert draws(source, 1) == expected[5:6]


def test_a_state_fits_a_copy_of_the_store(tmp_path):
    record(tmp_path)
    with dr.open(tmp_path / "online") as buf:
        crashed_copy(buf, tmp_path / "copy")
        with dr.open(tmp_path / "copy", "r") as other:
            other.load_state_dict(buf.state_dict())
            assert draws(other) == draws(buf)
