"""Priorities at the ends of the range of floats are drawn in proportion, or refused."""

import numpy as np
import pytest

import diskreplay as dr

SHARES = np.array([4.0, 2.0, 1.0])


def fill(path, priorities, **settings):
    buf = dr.open(path, sampler=dr.Prioritized(**{"alpha": 1, "eps": 0} | settings), seed=0)
    buf.extend({"x": np.arange(len(priorities)).repeat(10)}, priority=np.repeat(priorities, 10))
    return buf


def assert_in_proportion(source, masses):
    drawn = source.sample(40_000)["x"]
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), masses / masses.sum(), atol=0.01)


@pytest.mark.parametrize(("scale", "alpha"), [(1e297, 1), (1e307, 0.5), (1e-307, 1), (1e-150, 2)])
def test_priorities_near_the_limits_are_drawn_in_proportion(path, scale, alpha):
    with fill(path, SHARES * scale, alpha=alpha) as buf:
        assert_in_proportion(buf, SHARES**alpha)


@pytest.mark.parametrize(
    ("scale", "alpha", "message"),
    [
        (1e307, 1, r"4e\+307 .* over 1e\+298; lower it"),
        (1e200, 2, r"4e\+200 .* over 1e\+298; lower it"),
        (1e-200, 2, r"4e-200 .* but not 0; raise it"),
        (5e-324, 1, r"4.94066e-324 .* but not 0; raise it"),
    ],
)
def test_a_draw_out_of_proportion_is_refused_until_the_priorities_change(
    path, scale, alpha, message
):
    with fill(path, SHARES * scale, alpha=alpha) as buf:
        for draw in (buf.sample, buf.view(last=5).sample, lambda n: buf.sample_sequences(n, 2)):
            with pytest.raises(dr.UsageError, match=message):
                draw(4)
    with dr.open(path) as buf:
        with pytest.raises(dr.UsageError, match=message):
            buf.sample(4)
        assert buf.priorities(buf.ids()).tolist() == np.repeat(SHARES * scale, 10).tolist()
        buf.update_priorities(buf.ids(), SHARES.repeat(10))
        with fill(path.with_name("plain"), SHARES, alpha=alpha) as plain:
            assert buf.sample(100).ids.tolist() == plain.sample(100).ids.tolist()
        assert buf.priorities([buf.add(x=0)]).tolist() == [4]
        assert buf.sample(4).size == 4


def test_a_smaller_alpha_or_removing_the_step_also_helps(path):
    fill(path, [1e300, 1.0]).close()
    with dr.open(path, "r", sampler=dr.Prioritized(alpha=0.001, eps=0), seed=0) as reader:
        assert_in_proportion(reader, np.array([10**0.3, 1]))
    with dr.open(path) as buf:
        with pytest.raises(dr.UsageError, match="smaller alpha"):
            buf.sample(1)
        buf.delete(buf.ids()[:10])
        assert set(buf.sample(50)["x"]) == {1}


def test_a_set_of_stores_is_drawn_in_proportion_or_refused(tmp_path):
    for x, share in enumerate(SHARES):
        with dr.open(tmp_path / str(x)) as buf:
            buf.extend({"x": [x] * 1000}, priority=share * 2e297)
    with dr.open_many(f"{tmp_path}/*", sampler=dr.Prioritized(alpha=1), seed=0) as many:
        assert_in_proportion(many, SHARES)
        many.update_priorities(many.ids()[-1:], 1e300)
        with pytest.raises(dr.UsageError, match=r"1e\+300"):
            many.sample(1)
        many.update_priorities(many.ids()[-1:], 2e297)
        assert_in_proportion(many, SHARES)


@pytest.mark.parametrize("as_set", [False, True])
def test_weights_are_right_where_the_ratio_of_priorities_underflows(path, as_set):
    with fill(path, [1e200, 1e-300], beta=0.01) as buf:
        buf.flush()
        source = dr.open_many([path], sampler=buf.sampler) if as_set else buf
        np.testing.assert_allclose(source.sample(8).weights, 1e-5, rtol=1e-6)
        source.close()
