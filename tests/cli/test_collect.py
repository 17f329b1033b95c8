import signal
import subprocess
import sys

import pytest

import diskreplay as dr
from tests.support import need

need("gymnasium")

POLICIES = """
import itertools
calls = itertools.count()

def right(obs):
    return 1

def faulty(obs):
    return 0 // (next(calls) < 30)

def talking(obs):
    if next(calls) == 50:
        print("under way", flush=True)
    return 0
"""


@pytest.fixture
def policies(tmp_path, monkeypatch):
    (tmp_path / "my_policies.py").write_text(POLICIES)
    monkeypatch.chdir(tmp_path)
    yield "my_policies"
    sys.modules.pop("my_policies", None)


def test_a_second_run_appends_within_the_capacity(run, path, policies):
    options = "--steps", 70, "--envs", 3, "--seed", 0
    first = run("collect", "CartPole-v1", path, *options, "--capacity", 100)
    assert first.lines == [f"Added 70 steps of CartPole-v1 to {path}"]
    assert run("collect", "CartPole-v1", path, *options, "--policy", f"{policies}:right").lines
    with dr.open(path, "r") as buffer:
        actions = buffer.get(buffer.ids())["action"]
    assert len(actions) == 100 and actions[30:].all() and not actions[:30].all()


def test_a_failing_policy_is_one_message_and_loses_no_step(run, path, policies):
    outcome = run("collect", "CartPole-v1", path, "--steps", 99, "--policy", f"{policies}:faulty")
    assert outcome.status == 1 and "Added 30 steps" in outcome.out
    assert "my_policies.py, line 9, with ZeroDivisionError" in outcome.err
    assert run("info", path, "--json").json["steps"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_was_collected(run, path, policies, number):
    command = [sys.executable, "-m", "diskreplay", "collect", "CartPole-v1", path]
    command += ["--steps", "100000000", "--policy", f"{policies}:talking"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            assert job.stdout.readline() == "under way\n"
            job.send_signal(number)
            out, err = job.communicate(timeout=120)
        finally:
            job.kill()
    steps = run("info", path, "--json").json["steps"]
    assert (job.returncode, err) == (130, "")
    assert steps > 50 and f"Added {steps:,} steps" in out


def test_bad_arguments_create_no_store(run, path):
    assert run("collect", "CartPol-v1", path, "--steps", 5).refused("CartPole")
    for wrong in ("", "--steps 0", "--steps 5 --envs 0", "--steps 5 --address auto"):
        assert run("collect", "CartPole-v1", path, *wrong.split()).status == 2
    assert not path.exists()
