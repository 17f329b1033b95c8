import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import StateBuffer
from tests.support import need

spaces = need("gymnasium").spaces

NESTED = spaces.Dict(
    move=spaces.Box(-1, 1, (2,)),
    tool=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
)


def test_environment_zero_and_agent_zero_start_from_zeros():
    memory, data = StateBuffer(spaces.Discrete(3), initial_state=[np.ones(2)]), {"obs": 5}
    step = memory(data, env_id=0, agent_id=0)
    np.testing.assert_equal(
        step, {**data, "t": 0, "env_id": 0, "prev_action": 0, "state": [[1, 1]]}
    )
    assert data == {"obs": 5}


def test_each_agent_of_each_environment_has_its_own_history():
    memory = StateBuffer(spaces.Discrete(100), initial_state=-1)
    agents = [(0, 0), (0, "keeper"), (1, 0), ("0", 0)]
    for t in range(3):
        for number, (env, agent) in enumerate(agents):
            step = memory({}, env, agent)
            last = 10 * t + number
            assert (step["t"], step["env_id"]) == (t, env)
            assert (step["prev_action"], step["state"]) == ((last, -last) if t else (0, -1))
            memory.record(last + 10, -last - 10, env, agent)
    memory.reset(np.int64(0))
    assert [memory({}, *agent)["t"] for agent in agents] == [0, 0, 3, 3]


def test_an_unseen_environment_can_be_reset():
    memory = StateBuffer(spaces.Discrete(2))
    memory.reset(7)
    assert memory({}, 7)["t"] == 0


def test_nested_actions_keep_the_fields_of_the_space_so_steps_can_be_stored(path):
    memory = StateBuffer(NESTED, initial_state=(np.zeros(2), np.zeros(1)))
    with dr.open(path) as buf:
        buf.add(memory({"obs": 0}, 0))
        memory.record({"tool": [2, [1, 0]], "move": [0.5, -1]}, (np.ones(2), np.ones(1)), 0)
        buf.add(memory(dr.Batch({"obs": 1}), 0))
        stored = buf.get(buf.ids())
    expected = {"move": [[0, 0], [0.5, -1]], "tool": ([0, 2], [[0, 0], [1, 0]])}
    np.testing.assert_equal(stored["prev_action"], expected)
    assert stored["prev_action/move"].dtype == np.float32
    assert stored["state"][1].tolist() == [[0], [1]]


def test_nothing_is_shared_with_the_caller():
    initial, action, state = np.zeros(1), np.ones(1, np.float32), np.ones(1)
    memory = StateBuffer(spaces.Box(-9, 9, (1,)), initial)
    first = memory({}, 0)
    memory.record(action, state, 0)
    for array in (initial, action, state, first["prev_action"], first["state"]):
        array += 5
    found = [(step["prev_action"], step["state"]) for step in (memory({}, 0), memory({}, 1))]
    assert found == [(1, 1), (0, 0)]


def test_a_tensor_state_stays_a_tensor_without_its_graph():
    torch = need("torch")
    memory = StateBuffer(spaces.Discrete(2))
    memory.record(torch.tensor(1), [torch.ones(2, requires_grad=True) * 3], 0)
    (state,) = memory({}, 0)["state"]
    assert state.tolist() == [3, 3] and not state.requires_grad


def test_a_restored_buffer_goes_on_mid_episode():
    memory, restored = StateBuffer(NESTED), StateBuffer(NESTED)
    memory({}, "a", 1)
    memory.record({"move": [1, 1], "tool": (1, [0, 1])}, {"h": np.arange(2)}, "a", 1)
    restored.load_state_dict(memory.state_dict())
    np.testing.assert_equal(restored({}, "a", 1), memory({}, "a", 1))
    with pytest.raises(dr.UsageError, match="action"):
        StateBuffer(spaces.Discrete(2)).load_state_dict(memory.state_dict())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"move": [0, 0]}, "action must have the parts"),
        ({"move": [0, 0], "tool": 1}, "action/tool must have the parts"),
        ({"move": [[0, 0]], "tool": (0, [0, 0])}, "action/move must have shape"),
        ({"move": [0, 0], "tool": (0.5, [0, 0])}, "action/tool/0 must be int64"),
    ],
)
def test_an_action_outside_the_space_is_refused_and_not_kept(action, message):
    memory = StateBuffer(NESTED, initial_state=0)
    with pytest.raises(dr.UsageError, match=message):
        memory.record(action, 1, 0)
    assert memory({}, 0)["state"] == 0


def test_other_misuse_is_refused_by_name(path):
    memory = StateBuffer(spaces.Discrete(2))
    with pytest.raises(dr.UsageError, match="env_id"):
        memory({}, None)
    with pytest.raises(dr.UsageError, match="mapping"):
        memory(np.zeros(2), 0)
    with pytest.raises(dr.UsageError, match="no fixed shape"):
        StateBuffer(spaces.Text(5))
    with dr.open(path) as buf, pytest.raises(dr.UsageError, match="not in use"):
        buf.use(memory)
