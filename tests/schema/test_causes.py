"""A refused value is refused for its true cause."""

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import ActionQueue, CountCuriosity

MASKED = np.ma.array([1, 2], mask=[False, True])


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("value", "blamed"),
    [
        ([1, None], "None"),
        ([1, "two"], "'two'"),
        ([1, 2**70], str(2**70)),
        ([1, {"a": 2}], "{'a': 2}"),
        ([[1, 2], [3, None]], "None"),
        ([np.zeros(2), None], "None"),
        (np.array([1, None]), "None"),
    ],
)
def test_the_element_that_is_no_number_is_blamed(path, value, blamed, is_first):
    with dr.open(path, schema={"r": dr.Field((None,), int)}) as buf:
        for _ in range(0 if is_first else 2):
            buf.add(v=[1, 2], r=[1])
        for name in ("v", "r"):
            with pytest.raises(dr.SchemaError) as refusal:
                buf.add({"v": [1, 2], "r": [1], name: value})
            assert str(refusal.value).startswith(f"field {name!r} holds {blamed}, where")


def test_the_bad_one_among_many_ids_is_blamed(path):
    with dr.open(path) as buf, pytest.raises(dr.UsageError, match=r"values: 2\.5$"):
        buf.delete([*range(100), 2.5])


@pytest.fixture
def buf(path):
    schema = {"r": dr.Field((None,), int), "m": dr.Field((), int, mutable=True)}
    with dr.open(path, schema=schema) as buf:
        for _ in range(2):
            buf.add(step())
        yield buf


def step(**changes):
    return {"v": np.array([1, 2]), "s": 1, "r": [1]} | changes


def steps(**changes):
    return {name: [value] * 2 for name, value in step().items()} | changes


CALLS = {
    "array": lambda buf: buf.add(step(v=MASKED)),
    "scalar": lambda buf: buf.add(step(s=np.ma.masked)),
    "in a list": lambda buf: buf.add(step(v=list(MASKED))),
    "ragged": lambda buf: buf.add(step(r=MASKED)),
    "column": lambda buf: buf.extend(steps(s=MASKED)),
    "objects": lambda buf: buf.extend(steps(s=MASKED.astype(object))),
    "rows": lambda buf: buf.extend(steps(v=[np.array([1, 2]), MASKED])),
    "ragged rows": lambda buf: buf.add_episode(steps(r=np.ma.stack([MASKED] * 2))),
    "mask": lambda buf: buf.add_batch(steps(), mask=MASKED > 0),
    "streams": lambda buf: buf.add_batch(steps(), streams=MASKED),
    "stream": lambda buf: buf.add(step(), stream=np.ma.array(3, mask=True)),
    "priority": lambda buf: buf.add(step(), priority=np.ma.masked),
    "priorities": lambda buf: buf.update_priorities([0, 1], MASKED),
    "ids": lambda buf: buf.delete(MASKED - 1),
    "ids in a list": lambda buf: buf.get([0, np.ma.masked]),
    "update": lambda buf: buf.update([0, 1], m=MASKED),
    "annotate": lambda buf: buf.annotate("m", lambda episode: MASKED),
    "connector": lambda buf: CountCuriosity()({"obs": MASKED}),
    "plan": lambda buf: ActionQueue(lambda obs: MASKED[None], 1)(np.zeros(1)),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_masked_array_is_refused_wherever_an_array_is_taken(buf, call):
    with pytest.raises(dr.UsageError, match="masked"):
        CALLS[call](buf)
    assert buf.get(buf.ids())["m"].tolist() == [0, 0]
    assert buf.priorities(buf.ids()).tolist() == [1, 1]


@pytest.mark.parametrize("values", [MASKED, MASKED.astype(str), list(MASKED.astype(str))])
def test_a_masked_array_is_refused_in_the_first_steps_and_as_text(path, values):
    with dr.open(path) as buf, pytest.raises(dr.SchemaError, match="'v': a masked array"):
        buf.extend({"v": values})


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_a_dict_as_a_flag_is_called_a_dict(path, flag):
    with dr.open(path) as buf:
        for _ in ("as the first step", "as a later one"):
            with pytest.raises(dr.SchemaError, match=f"'{flag}'.* not a dict .* '{flag}/agent'"):
                buf.add({"x": {"y": 1}, flag: {"agent": True}})
            buf.add({"x": {"y": 1}, flag: False})
        with pytest.raises(dr.SchemaError, match="'x' is a dict or tuple with 'x/y', not one"):
            buf.add({"x": 1, flag: False})
