import json

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import connectors
from diskreplay.connectors import ActionQueue, StateBuffer, from_config, register, to_config
from tests.support import need


@register
class Repeat:
    def __init__(self, times, offset=0):
        self.times, self.offset = times, offset

    def __call__(self, obs):
        return np.repeat(obs[:, None], self.times, axis=1) + self.offset


def rebuilt(connector):
    return from_config(json.loads(json.dumps(connector.to_config(), allow_nan=False)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("EuclideanCuriosity", {"coeff": 0.5, "memory": 7, "field": "obs/x"}),
        ("CountCuriosity", {"coeff": 2.0, "bin_size": [1.0, 0.5], "field": "state"}),
        ("NormalizeObservations", {"clip": None, "eps": 0.1, "field": "obs", "frozen": True}),
        ("HindsightGoals", {"strategy": "final", "probability": 0.3, "seed": 4, "desired": "g"}),
    ],
)
def test_built_in_connectors_are_rebuilt_from_json(name, options):
    connector = getattr(connectors, name)(**options)
    again = rebuilt(connector)
    assert type(again) is type(connector) and to_config(again) == to_config(connector)
    assert {key: getattr(again, key) for key in options} == options


def test_a_config_holds_settings_and_no_state():
    curiosity = connectors.CountCuriosity(coeff=2)
    curiosity.observe({"obs": np.zeros(3)})
    assert rebuilt(curiosity)({"obs": np.zeros(1)})["intrinsic_reward"].tolist() == [2]


def test_a_state_buffer_is_rebuilt_with_its_space_and_initial_state():
    spaces = need("gymnasium").spaces
    space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(x=spaces.Box(0, 1, (2,)))])
    step = rebuilt(StateBuffer(space, (np.ones(2, np.float16),)))({}, 0)
    np.testing.assert_equal(step["prev_action"], (0, {"x": [0, 0]}))
    assert step["prev_action"][1]["x"].dtype == np.float32
    assert step["state"][0].tolist() == [1, 1] and step["state"][0].dtype == np.float16


def test_registered_classes_nest_and_may_hold_arrays():
    queue = rebuilt(ActionQueue(Repeat(2, offset=np.array([0, 5])), 2))
    assert [queue(np.array([1])).item() for _ in range(3)] == [1, 6, 1]


@pytest.mark.parametrize("value", [(1, 2), {1: "a"}, {"$value": 3}, [None, {"a": 1.5}], b"x"])
def test_options_come_back_as_they_were(value):
    assert rebuilt(Repeat(value)).times == value


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "collections.Counter"}, "is registered"),
        ({"type": "Repeat", "options": {"times": 1, "speed": 2}}, "speed"),
        ({"type": "Repeat"}, "times"),
        ({"type": "Repeat", "options": [1]}, "do not fit"),
        ({"type": "Repeat", "times": 1}, "keys"),
        ({"type": "Repeat", "options": {"times": {"$value": ["array", 1]}}}, "damaged"),
        ({"type": "EuclideanCuriosity", "options": {"memory": -1}}, "memory"),
        ("Repeat", "keys"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(dr.UsageError, match=message):
        from_config(config)


def test_what_could_not_be_rebuilt_has_no_config():
    class Unregistered(connectors.CountCuriosity):
        pass

    @register
    class Forgetful:
        def __init__(self, size):
            pass

    for connector, message in [
        (Unregistered(), "register"),
        (Forgetful(1), "'size' in an attribute"),
        (ActionQueue(lambda obs: obs, 1), "option 'policy'"),
    ]:
        with pytest.raises(dr.UsageError, match=message):
            connector.to_config()


def test_a_name_cannot_be_taken_from_another_class():
    with pytest.raises(dr.UsageError, match="already registered"):
        register(type("EuclideanCuriosity", (), {}))
