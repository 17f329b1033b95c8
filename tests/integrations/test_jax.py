"""Batches as pytrees, and JAX's arrays as input."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode, need

pytestmark = pytest.mark.slow  # JAX takes seconds to load.


@pytest.fixture
def jax():
    return need("jax")


@pytest.fixture
def stores(tmp_path):
    with dr.open(tmp_path / "a") as first, dr.open(tmp_path / "b") as second:
        first.extend(episode(0, 10) | {"task": ["go"] * 10})
        second.extend(episode(100, 10) | {"task": ["go"] * 10})
        yield first, second


def test_a_batch_passes_through_jit_once_and_its_ids_come_back_whole(jax, stores):
    both, traces = dr.mix(stores), []

    @jax.jit
    def learn(batch):
        traces.append(batch.burn_in)
        errors = (batch["reward"] * batch.mask)[:, batch.burn_in] * batch.weights
        return batch, batch.start_ids, errors

    for _ in range(10):
        drawn = both.sample_sequences(32, 1, burn_in=2)
        batch, ids, errors = learn(drawn.to_jax(jax.devices()[0]))
        assert both.update_priorities(ids, errors) == 32
    assert traces == [2] and "task" not in batch and isinstance(batch["obs"], jax.Array)
    assert (np.asarray(batch.ids) == drawn.ids).all() and drawn.ids.min() == -1
    assert (np.asarray(batch.episode_ids) == drawn.episode_ids).all()
    assert stores[1].priorities(stores[1].ids()).tolist() == list(range(100, 110))
    half = jax.tree.map(lambda leaf: leaf[16:], both.sample(32, n_step=2).to_jax())
    assert (both.get(half.ids)["action"] == half["action"]).all() and half.discounts.shape == (16,)


def test_ids_that_jax_has_narrowed_are_refused(jax, stores):
    both = dr.mix(stores)
    narrowed = jax.numpy.asarray(both.sample(8).ids)
    for call in (lambda ids: both.update_priorities(ids, 5.0), both.get, both.priorities):
        for ids in (narrowed, list(narrowed)):
            with pytest.raises(dr.UsageError, match=r"int32, which cannot hold the id \d{16}"):
                call(ids)
    first = stores[0]
    assert first.update_priorities(jax.numpy.asarray(first.ids()), 2.0) == 10


def test_narrow_ids_are_refused_once_a_rewind_has_made_ids_large(path):
    schema = {"score": dr.Field((), "float32", mutable=True)}
    with dr.open(path, schema=schema) as buf:
        buf.checkpoint("start")
        buf.extend(episode(0, 3))
    with dr.open(path, checkpoint="start") as buf:
        ids = buf.extend(episode(0, 3)).astype(np.int32)
        for call in (buf.delete, buf.view().get, lambda ids: buf.update(ids, score=1)):
            with pytest.raises(dr.UsageError, match="cut short"):
                call(ids)


def test_a_field_that_jax_would_wrap_around_is_refused(jax):
    with pytest.raises(dr.UsageError, match=f"'obs/key' holds {2**40}"):
        dr.Batch({"obs": {"key": np.array([1, 2**40])}}).to_jax()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_small_floats_are_stored_exactly(jax, path, dtype):
    values = jax.numpy.array([[0.1, -3.3], [7.7, 1e-2]], dtype)
    with dr.open(path) as buf, buf.serve() as server:
        for row in (values[0], np.asarray(values[1])):
            buf.add(obs=row, reward=row[0])
        buf.add_rollout({"obs": values[:, None], "reward": values[:, :1]})
        with dr.connect(server.address) as out:
            out.add(obs=values[0], reward=values[0, 0])
            out.extend({"obs": values[1:], "reward": values[1:, 0]})
        stored = buf.get(buf.ids())["obs"]
    assert stored.dtype == np.float32 and stored.tolist() == values.tolist() * 3
