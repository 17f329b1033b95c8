"""A power cut, simulated by dropping the writes and folder entries that were not synced."""

import os
import random
import shutil
import stat
import threading
from copy import deepcopy

import pytest

import diskreplay as dr
from diskreplay.backends import local
from diskreplay.view import store_of
from tests.stores import SCHEMA, add_rounds, ticks_in
from tools.crash_loop.workload import Broken, Journal, Workload, settings


class Disk:
    """Knows what a folder's tree is sure to hold. A sync covers one file, or one folder's names."""

    def __init__(self, root, monkeypatch):
        self.before_sync = lambda: None
        self._root = root
        self._names, self._contents = {}, {}
        self._pinned = {}  # An open file keeps its inode number from being used again.
        self._lock = threading.RLock()
        monkeypatch.setattr(os, "fsync", self._sync)

    def after_power_cut(self, survives):
        """Files by path. `survives()` decides the fate of each change that was not synced."""
        with self._lock:
            return dict(self._walk(self._root, survives))

    def close(self):
        for descriptor in self._pinned.values():
            os.close(descriptor)

    def _sync(self, descriptor):
        with self._lock:
            self.before_sync()
            about = os.fstat(descriptor)
            if stat.S_ISDIR(about.st_mode):
                self._names[about.st_ino] = self._entries(descriptor)
                return
            self._entries(self._root / "store" / "_log")
            self._contents[about.st_ino] = os.pread(self._pinned[about.st_ino], about.st_size, 0)

    def _entries(self, folder):
        found = {}
        for name in os.listdir(folder):
            where = (name, folder) if isinstance(folder, int) else (folder / name, None)
            try:
                descriptor = os.open(where[0], os.O_RDONLY, dir_fd=where[1])
            except FileNotFoundError:
                continue
            about = os.fstat(descriptor)
            if self._pinned.setdefault(about.st_ino, descriptor) != descriptor:
                os.close(descriptor)
            found[name] = about.st_ino, stat.S_ISDIR(about.st_mode)
        return found

    def _walk(self, folder, survives):
        synced, now = self._names.get(folder.stat().st_ino, {}), self._entries(folder)
        for name in sorted(synced.keys() | now.keys()):
            inode, is_folder = (now if survives() else synced).get(name, (None, False))
            if is_folder:
                yield from self._walk(folder / name, survives)
            elif inode:
                yield (folder / name).relative_to(self._root), self._contents.get(inode, b"")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    disk = Disk(tmp_path / "disk", monkeypatch)
    yield disk
    disk.close()


def restored(files, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / "store"


def cut_the_power_throughout(disk, tmp_path, seed, calls):
    journal, cuts, chance = Journal(), [], random.Random(seed)

    def cut():
        share = chance.choice([0, 0, 0.5])
        cuts.append((deepcopy(journal), disk.after_power_cut(lambda: chance.random() < share)))

    def report(kind, content):
        with disk._lock:
            journal.read(kind, deepcopy(content))
            if kind == "committed":
                cut()

    disk.before_sync = lambda: chance.random() < 0.15 and cut()
    options = settings(seed) | {"flush_every": None}
    workload = Workload(tmp_path / "disk" / "store", journal, report, seed, **options)
    workload.run(calls)
    workload.close()
    for known, files in cuts:
        known.check(restored(files, tmp_path / "after"))
    return len(cuts)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_power_cut_loses_no_acknowledged_step(seed, disk, tmp_path, tiny):
    assert cut_the_power_throughout(disk, tmp_path, seed, calls=25) > 30


def test_the_simulation_catches_a_folder_that_is_not_synced(disk, tmp_path, tiny, monkeypatch):
    sync = local._sync_folder
    monkeypatch.setattr(local, "_sync_folder", lambda path: path.endswith("tick") or sync(path))
    with pytest.raises(Broken, match=r"tick/c\.\d+"):
        cut_the_power_throughout(disk, tmp_path, seed=0, calls=10)


def test_recovery_syncs_a_killed_writers_commit_before_it_deletes_older_ones(
    disk, tmp_path, tiny, monkeypatch
):
    path, sync = tmp_path / "disk" / "store", local._sync_folder
    buffer = dr.open(path, schema=SCHEMA, flush_every=None)
    add_rounds(buffer, 0, 5)
    buffer.flush()

    def die(folder):
        if folder.endswith("commits"):
            raise SystemExit
        sync(folder)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(local, "_sync_folder", die)
        patch.setattr("diskreplay.store.writing.committer.FOLD_WHILE_OPEN", (0, 0))
        buffer.delete([0])
        buffer.flush()
    store_of(buffer).close(commit=False)
    with dr.open(path) as recovered:
        is_left = {file.relative_to(path.parent) for file in path.rglob("*")}.__contains__
        files = disk.after_power_cut(lambda: False)
        only_deletions_survive = {name: files[name] for name in filter(is_left, files)}
        assert len(recovered) == 14
    assert len(ticks_in(restored(only_deletions_survive, tmp_path / "after"))) == 14
