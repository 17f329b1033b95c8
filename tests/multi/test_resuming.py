"""Views and mixes that are built again go on from a writer's commit, with no further call."""

import gc
import pickle
import shutil
import signal
import threading
import time
from contextlib import ExitStack
from itertools import islice

import pytest

import diskreplay as dr
from diskreplay.sampling import keeper
from tests.multi.runs import BUILDS, SAMPLERS, Peek, contents, draws, opened, record
from tests.stores import commits, crashed_copy, forge, in_child
from tests.support import episode


@pytest.fixture(autouse=True)
def no_collector():
    """Whether a view is alive must not depend on when the collector runs."""
    gc.disable()
    yield
    gc.enable()


def assert_resumes(root, build, before=draws, after=draws):
    """After a checkpoint, two more runs in turn draw what the first went on to."""
    with ExitStack() as stack:
        parts = opened(root, stack)
        before(built := build(*parts))
        parts[0].checkpoint("latest")
        expected = after(built)
    for _ in range(2):
        with ExitStack() as stack:
            parts = opened(root, stack, checkpoint="latest")
            parts[0].checkpoint("latest")  # What is yet to be claimed must survive this,
            built = build(*parts)
            parts[0].checkpoint("latest")  # and what has been, this.
            assert after(built) == expected


def saved_views(path):
    found = []
    shutil.copy(commits(path)[-1], copy := path.parent / "commit")
    forge(copy, lambda header, blobs: found.extend(header.get("views", [])))
    return found


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("kind", BUILDS)
def test_a_source_resumes_and_so_do_the_views_that_come_later(kind, sampler, tmp_path):
    record(tmp_path, SAMPLERS[sampler])
    assert_resumes(
        tmp_path,
        lambda *parts: (BUILDS[kind](*parts), parts[0]),
        lambda built: (draws(built[0], 5), built[0].view(last=9).sample(1)),
        lambda built: [draws(each) for one in built for each in (one, one.view(last=20))],
    )


def test_equal_views_resume_in_order_and_each_state_is_claimed_once(tmp_path):
    record(tmp_path)
    assert_resumes(
        tmp_path,
        lambda buf, *_: (buf, buf.view(last=50), buf.view(last=50), buf.view(last=50, seed=1)),
        lambda built: [draws(view, count) for count, view in enumerate(built)],
        lambda built: [draws(view) for view in (*built, built[0].view(last=50))],
    )


def test_a_reader_that_is_shared_and_drawn_from_alone_resumes_once(tmp_path):
    def after(built):
        buf, demos, mixed, recent = built
        return draws(mixed), draws(dr.mix([buf, demos], [1, 2])), draws(demos), draws(recent)

    record(tmp_path)
    assert_resumes(
        tmp_path,
        lambda buf, demos, _: (buf, demos, dr.mix([demos, buf]), demos.view(last=20)),
        lambda built: [draws(each, 3) for each in built[::-1]],
        after,
    )


@pytest.mark.parametrize("kind", ["mix", "nested mix"])
def test_the_readers_of_connectors_resume(kind, tmp_path):
    def build(buf, demos, many):
        many.use(Peek())
        demos.use(Peek())
        (mixed := BUILDS[kind](buf, demos, many)).use(Peek())
        mixed.use(lambda batch: batch)
        return mixed, buf

    record(tmp_path)
    after = lambda built: (draws(built[0]), draws(built[1].view(last=9)))  # noqa: E731
    assert_resumes(tmp_path, build, lambda built: draws(built[0]), after)


@pytest.mark.parametrize("kind", [kind for kind in BUILDS if kind != "buffer"])
def test_a_source_that_a_loop_makes_anew_resumes_and_is_saved_once(kind, tmp_path):
    def run(rounds, **options):
        with ExitStack() as stack:
            parts, found = opened(tmp_path, stack, **options), []
            for round_ in range(rounds):
                source = BUILDS[kind](*parts)
                found.append(draws(source, 2))
                if round_ == rounds - 4:
                    parts[0].checkpoint("latest")
                    assert len(saved_views(tmp_path / "online")) <= 8
            return found

    record(tmp_path)
    expected = run(40)[-3:]
    assert (resumed := run(4, checkpoint="latest"))[:3] == expected
    assert run(3, checkpoint="latest") == resumed[1:]


def test_a_loops_view_is_finished_though_its_draws_take_varying_random_numbers(tmp_path):
    def round_(view):
        return [contents(view.sample(1, n_step=3)) for _ in range(10)]

    with dr.open(tmp_path / "online", seed=0) as buf:
        buf.extend(episode(0, 30))
        buf.delete(buf.ids()[5::6])  # Some windows are rejected.
        expected = []
        for number in range(8):
            expected.append(round_(view := buf.view()))
            buf.checkpoint(str(number))
        assert len(view) == 25
    for number in range(1, 7):
        with dr.open(tmp_path / "online", checkpoint=str(number)) as buf:
            assert round_(buf.view()) == expected[number + 1]


def test_a_view_that_is_made_for_each_epoch_resumes_in_the_middle_of_one(tmp_path):
    record(tmp_path)
    with dr.open(tmp_path / "online") as buf:
        for count in (6, 6, 2):
            draws(view := buf.view(last=40), count)
        buf.checkpoint("latest")
        expected = draws(view, 4), draws(buf.view(last=40), 6)
    with dr.open(tmp_path / "online", checkpoint="latest") as buf:
        assert (draws(buf.view(last=40), 4), draws(buf.view(last=40), 6)) == expected


def test_a_mix_resumes_on_a_plain_reopening_though_its_readers_closed_first(tmp_path):
    record(tmp_path)
    with ExitStack() as stack:
        mixed = BUILDS["nested mix"](*opened(tmp_path, stack))
        draws(mixed, 3)
        state = mixed.state_dict()
    with ExitStack() as stack:
        assert BUILDS["nested mix"](*opened(tmp_path, stack)).state_dict() == state


def test_a_mix_of_two_writers_follows_the_one_that_was_rewound(tmp_path):
    record(tmp_path)
    with dr.open(tmp_path / "demos") as a, dr.open(tmp_path / "online") as b:
        draws(mixed := dr.mix([a, b], [0.7, 0.3]), 3)
        b.checkpoint("latest")
        expected = [(mixed.sample(7)["action"] < 1000).sum() for _ in range(15)]
    with dr.open(tmp_path / "demos") as a, dr.open(tmp_path / "online", checkpoint="latest") as b:
        mixed = dr.mix([a, b], [0.7, 0.3])
        assert [(mixed.sample(7)["action"] < 1000).sum() for _ in range(15)] == expected


def test_a_set_that_has_lost_a_store_starts_afresh_with_a_warning(tmp_path):
    record(tmp_path)
    with ExitStack() as stack:
        draws(mixed := dr.mix(opened(tmp_path, stack)))
    shutil.rmtree(tmp_path / "fleet/b")
    with ExitStack() as stack, pytest.warns(UserWarning, match="afresh.*lacks"):
        mixed = dr.mix(opened(tmp_path, stack))
        assert mixed.sample(9)["action"].max() < 3000


def test_the_timer_commits_a_draw_that_gave_the_writer_no_row_beside_a_busy_reader(tmp_path):
    """The reader's lock is held throughout the commit."""
    record(tmp_path)
    with ExitStack() as stack:
        buf, demos, _ = opened(tmp_path, stack, flush_every=0.01)
        mixed, is_armed, newest = dr.mix([demos, buf], [1, 0]), threading.Event(), []

        def wait_for_a_commit(batch):
            deadline = time.monotonic() + 30
            while is_armed.is_set() and commits(tmp_path / "online")[-1] == newest[0]:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return batch

        demos.use(wait_for_a_commit)
        buf.flush()
        newest.append(commits(tmp_path / "online")[-1])
        mixed.sample(4)
        is_armed.set()
        demos.sample(1)
        assert len(saved_views(tmp_path / "online")) == 2


def test_a_checkpoint_from_a_signal_handler_falls_between_two_draws(tmp_path):
    def interrupt(batch):
        signal.raise_signal(signal.SIGUSR1)
        return batch

    record(tmp_path)
    with ExitStack() as stack:
        buf, demos, _ = parts = opened(tmp_path, stack)
        before = signal.signal(signal.SIGUSR1, lambda *_: buf.checkpoint("latest"))
        stack.callback(signal.signal, signal.SIGUSR1, before)
        demos.use(interrupt)
        draws(mixed := BUILDS["nested mix"](*parts), 3)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        expected = draws(mixed)
    with ExitStack() as stack:
        parts = opened(tmp_path, stack, checkpoint="latest")
        assert draws(BUILDS["nested mix"](*parts)) == expected


@pytest.mark.parametrize("where", ["disk", "bucket"])
@pytest.mark.parametrize("kind", ["buffer", "view", "mix", "nested mix"])
def test_a_checkpoint_resumes_from_the_last_batch_taken(kind, where, tmp_path):
    def take(batches, count=9):
        found = list(map(contents, islice(batches, count)))
        time.sleep(0.02)  # The thread gets ahead.
        return found

    root = tmp_path if where == "disk" else f"memory://{tmp_path.name}"
    record(root, SAMPLERS["prioritized" if where == "disk" else "epochs"])
    assert_resumes(root, lambda *parts: BUILDS[kind](*parts).batches(7), take, take)


def test_a_reader_of_a_checkpoint_draws_the_writers_next_batch(tmp_path):
    record(tmp_path, SAMPLERS["prioritized"])
    with ExitStack() as stack:
        buf, *_ = parts = opened(tmp_path, stack)
        draws(mixed := BUILDS["mix"](*parts), 3)
        buf.checkpoint("spike", metadata=mixed.state_dict())
        alone = draws(buf)
        mixed.load_state_dict(buf.checkpoints["spike"])
        together = draws(mixed)
        parts = opened(tmp_path, stack, mode="r", checkpoint="spike")
        assert draws(parts[0]) == alone
        (again := BUILDS["mix"](*parts)).load_state_dict(parts[0].checkpoints["spike"])
        assert draws(again) == together


def test_copies_neither_claim_nor_change_a_saved_state(tmp_path):
    record(tmp_path)
    with ExitStack() as stack:
        mixed = BUILDS["view of a mix"](*opened(tmp_path, stack))
        state = mixed.state_dict()

        def use_copy(copy=mixed):
            assert copy.state_dict() != state and len(draws(copy.view(last=30))) == 12
            copy.load_state_dict(state)
            assert copy.state_dict() == state

        use_copy(pickle.loads(pickle.dumps(mixed)))
        assert in_child(use_copy) == 0 and mixed.state_dict() == state


def test_only_the_oldest_of_very_many_views_are_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(keeper, "MOST_SAVED", 5)
    record(tmp_path)
    assert_resumes(
        tmp_path,
        lambda buf, *_: [buf.view(last=last) for last in range(10, 20)],
        lambda views: [draws(view, 1) for view in views],
        lambda views: [draws(view) for view in views[:5]],
    )
    assert len(saved_views(tmp_path / "online")) <= 5


FORGERIES = {
    "not a list": lambda views: {"key": "a"},
    "no key": lambda views: [{}],
    "count": lambda views: [views[0] | {"delivered": -1}],
    "generator": lambda views: views[0]["state"]["draws"].update(generator=2**64) or views,
    "owed": lambda views: views[1]["state"].update(owed=[1e300, 0]) or views,
    "numbers": lambda views: views[1]["state"].update(numbers=[[0, 0, 1], [1, 0, 1]]) or views,
    "sources": lambda views: views[1]["state"].update(owed=[0, 0, 0]) or views,
    "kind": lambda views: [views[0] | {"state": views[1]["state"]}],
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forged_state_is_damage(name, tmp_path):
    def change(header, blobs):
        header["views"] = FORGERIES[name](header["views"])

    record(tmp_path)
    with dr.open(tmp_path / "demos", "r") as demos:
        with dr.open(tmp_path / "online") as buf:
            draws(mixed := dr.mix([demos, buf]))
            mixed.flush()
            crashed_copy(buf, tmp_path / "forged")
        forge(commits(tmp_path / "forged")[-1], change)
        with (
            pytest.raises(dr.CorruptionError, match="damaged"),
            dr.open(tmp_path / "forged") as buf,
        ):
            dr.mix([demos, buf])
