import copy
from fractions import Fraction

import pytest

import diskreplay as dr
from tests.support import need

torch = need("torch")
Policy = need("diskreplay.integrations.torch").Policy


class Ramp(Policy):
    def __init__(self, n_action_steps=2, horizon=4):
        super().__init__(n_action_steps)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.ramp = torch.nn.Parameter(torch.arange(float(horizon)))

    def select_action(self, obs):
        return self.gain * obs[:, None] + self.ramp

    def update(self, buffer, step):
        with torch.no_grad():
            self.gain += step


def test_calling_plays_plans_and_reset_drops_them():
    policy = Ramp()
    first = policy(torch.tensor([10.0, 20.0]))
    assert first.tolist() == [10, 20] and not first.requires_grad
    policy.reset(torch.tensor([False, True]))
    played = [policy(torch.tensor([x, x])).tolist() for x in (50.0, 70.0)]
    assert played == [[11, 50], [70, 51]]


def test_without_action_steps_every_call_selects():
    policy = Ramp(None, horizon=1)
    policy.reset()
    assert [policy(torch.tensor([x])).tolist() for x in (1.0, 5.0)] == [[[1]], [[5]]]


def test_a_copy_plans_with_its_own_weights():
    policy = Ramp()
    target = copy.deepcopy(policy)
    policy.update(None, 2)
    assert (policy(torch.ones(1)).item(), target(torch.ones(1)).item()) == (3, 1)


def test_saving_keeps_the_weights_and_loading_drops_the_plans(tmp_path):
    trained, fresh = Ramp(), Ramp()
    trained.update(None, 2)
    for policy in (trained, fresh):
        policy(torch.zeros(1))
    trained.save(tmp_path / "new" / "policy.pt")
    fresh.load(tmp_path / "new" / "policy.pt")
    assert fresh(torch.tensor([5.0])).item() == 15
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["policy.pt"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: torch.save({"gain": torch.zeros(1), "ramp": torch.ones(9)}, file), "ramp"),
        (lambda file: torch.save({"gain": torch.zeros(1)}, file), "ramp"),
        (lambda file: torch.save({"gain": Fraction(1, 2)}, file), "more than weights"),
        (lambda file: torch.save([1], file), "list"),
        (lambda file: file.write_bytes(b""), "damaged"),
    ],
)
def test_a_file_that_does_not_fit_changes_no_weight(tmp_path, write, message):
    policy = Ramp()
    write(tmp_path / "file")
    with pytest.raises(dr.UsageError, match=message):
        policy.load(tmp_path / "file")
    assert policy.gain.item() == 1
