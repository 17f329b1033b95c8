"""The programs in docs/examples, at a small size."""

import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time

import pytest

import diskreplay as dr
from tests.support import ROOT, need, need_installed

EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def learners():
    need("gymnasium")
    need("torch")


def figure(output, label):
    return float(re.search(rf"{label}\W+([\d.]+)", output)[1])


@pytest.mark.slow
def test_dqn_ends_with_the_same_weights_when_it_is_killed(run, learners, tmp_path):
    size = "--steps", "3500"
    command = [sys.executable, EXAMPLES / "dqn.py", tmp_path / "killed", *size]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("checkpoint") for line in process.stdout)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = run("dqn.py", tmp_path / "killed", *size)
    unbroken = run("dqn.py", tmp_path / "unbroken", *size)
    assert 1000 <= figure(resumed, "starting at step") < 3500
    assert resumed.splitlines()[-1].startswith("weights: ")
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
    assert figure(unbroken, "mean return") > 60  # Random play gets 22.


@pytest.mark.slow
def test_rlpd_ends_with_the_same_weights_however_often_it_is_killed(run, tmp_path):
    command = [sys.executable, EXAMPLES / "rlpd.py", tmp_path / "killed", "--episodes=100000"]
    pauses, starts, saved = random.Random(0), [], None
    for number in [signal.SIGKILL, signal.SIGTERM] * 5:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            starts.append(figure(process.stdout.readline(), "starting at episode"))
            time.sleep(pauses.uniform(0, 0.3))
            process.send_signal(number)
            output = process.stdout.read()
        assert saved in (None, starts[-1])  # SIGTERM loses no episode.
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
        saved = int(output.split()[-1]) if number == signal.SIGTERM else None
    size = "--episodes", saved + 30
    resumed = run("rlpd.py", tmp_path / "killed", *size)
    unbroken = run("rlpd.py", tmp_path / "unbroken", *size)
    assert figure(resumed, "starting at episode") == saved and len(set(starts)) >= 5
    assert resumed.splitlines()[-1].startswith("weights: ")
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
    assert figure(unbroken, "return") == 1  # Random play almost never arrives.


@pytest.mark.slow
def test_curiosity_covers_more_of_mountain_car(run):
    need("gymnasium")
    output = run("curiosity.py", "--steps", 4000, "--seeds", 1)
    assert min(figure(output, "Euclidean"), figure(output, "count")) > figure(output, "none") > 0


@pytest.mark.slow
def test_cloned_action_chunks_balance_the_pole(run, learners):
    output = run("action_chunks.py", "--steps", 4000, "--updates", 400)
    assert figure(output, "before") < 50 and figure(output, "after") > 300


def test_the_recurrent_agent_learns_to_recall_the_cue(run, learners):
    output = run("recurrent.py", "--steps", 1600)
    assert figure(output, "before") < 0.7 and figure(output, "after") > 0.9


def test_completions_improve_within_their_groups(run):
    assert figure(run("completions.py", "--rounds", 20), "mean score") > 0.8


@pytest.mark.slow
def test_two_ranks_of_grpo_use_each_group_once_when_they_are_killed(tmp_path):
    need_installed("torch")
    command = [sys.executable, EXAMPLES / "grpo.py", tmp_path, "--versions"]
    options = {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "100000"], start_new_session=True, **options) as job:
        assert job.stdout.readline() == "checkpoint at version 10\n"
        with dr.connect(tmp_path / "queue") as onlooker:
            while onlooker.stats()["sampled"] % (10 * 64) == 0:  # Until some uses are at risk.
                pass
            onlooker.flush()
        os.killpg(job.pid, signal.SIGKILL)
        job.stdout.read()  # It ends once both ranks have gone.
    with dr.open(tmp_path / "queue", "r") as buf:
        saved = buf.checkpoints["latest"]["version"]
    output = subprocess.run([*command, str(saved + 90)], check=True, **options).stdout
    assert figure(output, "from version") == saved and figure(output, "right token") > 0.8
    with dr.open(tmp_path / "queue") as buf:
        stats = buf.stats()
    used_up = round(stats["uses_at_eviction"] * stats["evicted"])  # The others have expired.
    assert stats["sampled"] == used_up == (saved + 90) * 64


@pytest.mark.slow
def test_r2d2_goes_on_after_its_learner_and_an_actor_are_killed(learners, tmp_path):
    command = [sys.executable, EXAMPLES / "r2d2.py", tmp_path, "--updates=600", "--goal=501"]
    processes, output = {}, ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            output += line
            processes.update(re.findall(r"(.*) has process id (\d+)", line))
            for update, victim in ((200, "learner"), (400, "actor 0.25")):
                if line.startswith(f"update {update}:"):
                    os.kill(int(processes[victim]), signal.SIGKILL)
    assert process.returncode == 0 and output.count("has process id") == 5
    assert re.search(r"starting at update 2[05]0 with \d+ steps", output)
    assert max(map(float, re.findall(r"steps, return ([\d.]+)", output))) > 40  # Random gets 22.
    with dr.open(tmp_path / "replay", "r") as buf:
        assert len(set(buf.episodes.table()["stream"])) == 3
