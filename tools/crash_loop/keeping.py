"""Kill appends and updates. The destination must be whole, and a second run must finish the job."""

import os
import random
import shutil
import signal
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import diskreplay as dr
from diskreplay import health
from diskreplay.curation import appending, copying, regroup
from tests.support import episode, shrink
from tools.crash_loop.loop import KILLS_A_STORE, kill_a_writer
from tools.crash_loop.workload import Broken


def run(root, kills, seed=0, progress=lambda done: None):
    """Returns the kills by command, and by whether it had taken effect."""
    stages, chance = Counter(), random.Random(seed)
    with ExitStack() as stack:
        shrink(lambda name, value: stack.enter_context(mock.patch(name, value)), run_steps=10)
        for first in range(0, kills, KILLS_A_STORE):
            lab = _Lab(f"{root}/lab-{first}", chance)
            for kill in range(first, min(first + KILLS_A_STORE, kills)):
                try:
                    stages[lab.update() if kill % 2 else lab.append()] += 1
                except Broken as error:
                    raise Broken(f"kill {kill}, of {lab.root}: {error}") from error
                progress(kill + 1)
            shutil.rmtree(lab.root, ignore_errors=True)
    return stages


class _Lab:
    """A rig, the master copy of its takes, and a backup. `takes` is what the master must hold."""

    def __init__(self, root, chance):
        self.root, self.chance, self.recorded = root, chance, 0
        self.rig, self.master, self.backup = (f"{root}/{n}" for n in ("rig", "master", "backup"))
        self.takes = self._record(self.rig)
        regroup.merge([self.rig], self.master, None, _ignore)
        with dr.open(self.master, flush_every=None) as buffer:  # So that the copy seals a tail.
            self.takes += self._add_take(buffer)
            copying.copy(self.master, self.backup, _ignore)
        self.backed_up = list(self.takes)

    def append(self):
        before, self.takes = self.takes, self.takes + self._record(self.rig)
        return self._kill(
            "merge --append",
            lambda: appending.append([self.rig], self.master, None, _ignore),
            *(self.master, before, self.takes),
        )

    def update(self):
        with dr.open(self.master, flush_every=None) as buffer:
            for _ in range(self.chance.randint(0, 3)):
                self._edit(buffer)
            if self.chance.random() < 0.5:
                buffer.close()
            before, self.backed_up = self.backed_up, list(self.takes)
            return self._kill(
                "copy --update",
                lambda: copying.update(self.master, self.backup, _ignore),
                *(self.backup, before, self.takes),
            )

    def _record(self, url):
        with dr.open(url, flush_every=None) as buffer:
            return [t for _ in range(self.chance.randint(1, 3)) for t in self._add_take(buffer)]

    def _add_take(self, buffer):
        start, length = self.recorded, self.chance.randint(1, 25)
        self.recorded += length
        buffer.add_episode(episode(start, length))
        buffer.flush()
        return [list(range(start, start + length))]

    def _edit(self, buffer):
        kind = self.chance.choice(["add", "delete", "checkpoint", "compact"])
        if kind == "add":
            self.takes = self.takes + self._add_take(buffer)
        elif kind == "delete" and len(self.takes) > 1:
            at = self.chance.randrange(len(self.takes))
            buffer.delete_episodes(buffer.episodes.ids()[at])
            self.takes = self.takes[:at] + self.takes[at + 1 :]
        elif kind == "checkpoint":
            buffer.checkpoint(self.chance.choice("ab"))
        else:
            buffer.compact()
        buffer.flush()

    def _kill(self, name, command, url, before, after):
        def work(_):
            command()
            os.kill(os.getpid(), signal.SIGKILL)

        mode = SimpleNamespace(longest_fuse=90, workload=lambda *_: SimpleNamespace(run=work))
        kill_a_writer(mode, url, None, self.chance, {})
        if (found := _whole(url)) not in (before, after):
            raise Broken(f"{name} left {found}, which is neither {before} nor {after}")
        command()
        if (finished := _whole(url)) != after:
            raise Broken(f"running {name} again gave {finished}, not {after}")
        return f"{name}, {'after' if found == after else 'before'} it took effect"


def _whole(url):
    if not (report := health.verify(url)).ok:
        raise Broken(f"{url} has faults: {report.faults}")
    with dr.open(url, "r") as buffer:
        return [each["action"].tolist() for each in buffer.episodes]


def _ignore(done, total):
    pass
