"""Fork a writer from a warm process, kill it, check the store, and go on with the same store."""

import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import diskreplay as dr
from tests.support import shrink
from tools.crash_loop import large
from tools.crash_loop.workload import Broken, Journal, Workload, settings

KILLS_A_STORE = 20

_CHANGES = {"os.link", "os.rename", "os.remove", "os.mkdir"}
_BUCKET_CHANGES = "create", "create_all", "replace", "replace_all", "delete"
_LONGEST_DELAY = 0.02


def run(root, kills, seed=0, progress=lambda done: None, real_limits=False, **options):
    """Returns the kills at each stage and the commits acknowledged, or raises `Broken`."""
    stages, acknowledged, chance = Counter(), 0, random.Random(seed)
    mode = _RealLimits if real_limits else _TinyLimits
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        mode.prepare(stack, root, options)
        for first in range(0, kills, KILLS_A_STORE):
            url, store = f"{root}/store-{first}", mode.settings(seed + first // KILLS_A_STORE)
            journal = mode.journal(store)
            for kill in range(first, min(first + KILLS_A_STORE, kills)):
                writing = store | options | {"flush_every": mode.flush_every(store, chance)}
                try:
                    kill_a_writer(mode, url, journal, chance, writing)
                    journal.check(url, **options)
                except Broken as error:
                    raise Broken(f"kill {kill}, in {journal.stage}, of {url}: {error}") from error
                stages[journal.stage] += 1
                progress(kill + 1)
            acknowledged += journal.acknowledged
            shutil.rmtree(url, ignore_errors=True)
    return stages, acknowledged


class _TinyLimits:
    """Small segments make a few dozen steps seal, fold and compact."""

    workload, settings, longest_fuse = Workload, settings, 90

    def prepare(stack, root, options):
        shrink(lambda name, value: stack.enter_context(mock.patch(name, value)), run_steps=10)
        for kinds in 0, 1, 2, 4:
            _warm_up(f"{root}/warm-up-{kinds}", settings(kinds) | options, options)

    def journal(store):
        return Journal()

    def flush_every(store, chance):
        """A timer commits between any two calls, which only FIFO's can be foreseen for."""
        return 0.01 if store["eviction"] == dr.Fifo() and chance.random() < 0.3 else None


class _RealLimits:
    workload, settings, longest_fuse = large.Workload, large.settings, 500

    def prepare(stack, root, options):
        journal, url = large.Journal(100_000), f"{root}/warm-up"
        workload = large.Workload(url, journal, journal.read, 0, **large.settings(1), **options)
        workload.run(30)
        workload.buffer.close()
        journal.check(url, **options)

    def journal(store):
        return large.Journal(store["capacity"])

    def flush_every(store, chance):
        return chance.choice([None, 0.01, 0.1])


def _warm_up(url, writing, options):
    """Import here, once, what every child needs."""
    journal = Journal()
    report = lambda kind, content: journal.read(kind, json.loads(json.dumps(content)))  # noqa: E731
    workload = Workload(url, journal, report, 0, flush_every=None, **writing)
    workload.run(12)
    workload.update(), workload.delete(), workload.compact(), workload.close()
    journal.check(url, **options)


def kill_a_writer(mode, url, journal, chance, options):
    """The fuse burns down by one with each change to the store. Then the writer dies on the spot,
    between two changes, or is killed from outside a moment later, wherever it has got to."""
    fuse = chance.randint(1, chance.choice([8, mode.longest_fuse, mode.longest_fuse]))
    delay = chance.choice([None, chance.uniform(0, _LONGEST_DELAY)])
    seed, (reading, writing) = chance.getrandbits(32), os.pipe()
    if (child := os.fork()) == 0:
        try:
            report = _reporter(url, writing, fuse, delay is None)
            mode.workload(url, journal, report, seed, **options).run(10**6)
        except BaseException:
            os.write(writing, json.dumps(["error", traceback.format_exc()]).encode() + b"\n")
        finally:
            os._exit(1)
    os.close(writing)
    try:
        with open(reading, "rb") as lines:
            for line in lines:
                kind, content = json.loads(line) if line.endswith(b"\n") else ("torn", None)
                if kind == "error":
                    raise Broken(f"the writer failed:\n{content}")
                if kind == "kill me":
                    time.sleep(delay)
                    os.kill(child, signal.SIGKILL)
                elif kind != "torn":
                    journal.read(kind, content)
    finally:
        os.kill(child, signal.SIGKILL)
        status = os.waitpid(child, 0)[1]
    if os.waitstatus_to_exitcode(status) != -signal.SIGKILL:
        raise Broken(f"the writer died by itself, with status {os.waitstatus_to_exitcode(status)}")


def _reporter(url, pipe, fuse, dies_on_the_spot):
    """Light the fuse, and give the function through which the writer reports."""
    speaking = threading.Lock()

    def report(kind, content):
        with speaking:
            os.write(pipe, json.dumps([kind, content]).encode() + b"\n")

    def burn():
        nonlocal fuse
        fuse -= 1
        if fuse == 0 and dies_on_the_spot:
            os.kill(os.getpid(), signal.SIGKILL)
        elif fuse == 0:
            report("kill me", None)

    if "://" in url:
        _before_bucket_changes(burn)
    else:
        sys.addaudithook(lambda event, arguments: event in _CHANGES and burn())
    return report


def _before_bucket_changes(call):
    from diskreplay.backends.remote.bucket import BucketBackend

    for name in _BUCKET_CHANGES:

        def change(*arguments, original=getattr(BucketBackend, name), **keywords):  # noqa: B008
            call()
            return original(*arguments, **keywords)

        setattr(BucketBackend, name, change)
