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
from tools.crash_loop.workload import Broken, Journal, Workload, settings

KILLS_A_STORE = 20

_CHANGES = {"os.link", "os.rename", "os.remove", "os.mkdir"}
_BUCKET_CHANGES = "create", "create_all", "replace", "replace_all", "delete"
_LONGEST_FUSE = 90
_LONGEST_DELAY = 0.02


def run(root, kills, seed=0, progress=lambda done: None, **options):
    """Returns the kills at each stage and the commits acknowledged, or raises `Broken`."""
    stages, acknowledged, chance = Counter(), 0, random.Random(seed)
    with ExitStack() as stack:
        # Small segments make a few dozen steps seal, fold and compact.
        shrink(lambda name, value: stack.enter_context(mock.patch(name, value)), run_steps=10)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for kinds in 0, 1, 2, 4:
            _warm_up(f"{root}/warm-up-{kinds}", settings(kinds) | options, options)
        for first in range(0, kills, KILLS_A_STORE):
            url, journal = f"{root}/store-{first}", Journal()
            store = settings(seed + first // KILLS_A_STORE)
            for kill in range(first, min(first + KILLS_A_STORE, kills)):
                # A timer commits between any two calls, which only FIFO's can be foreseen for.
                is_timed = store["eviction"] == dr.Fifo() and chance.random() < 0.3
                writing = store | options | {"flush_every": 0.01 if is_timed else None}
                try:
                    _kill_a_writer(url, journal, chance, writing)
                    journal.check(url, **options)
                except Broken as error:
                    raise Broken(f"kill {kill}, in {journal.stage}, of {url}: {error}") from error
                stages[journal.stage] += 1
                progress(kill + 1)
            acknowledged += journal.acknowledged
            shutil.rmtree(url, ignore_errors=True)
    return stages, acknowledged


def _warm_up(url, writing, options):
    """Compile and import here, once, what every child needs."""
    journal = Journal()
    report = lambda kind, content: journal.read(kind, json.loads(json.dumps(content)))  # noqa: E731
    workload = Workload(url, journal, report, 0, flush_every=None, **writing)
    workload.run(12)
    workload.update(), workload.delete(), workload.compact(), workload.close()
    journal.check(url, **options)


def _kill_a_writer(url, journal, chance, options):
    """The fuse burns down by one with each change to the store. Then the writer dies on the spot,
    between two changes, or is killed from outside a moment later, wherever it has got to."""
    fuse = chance.randint(1, chance.choice([8, _LONGEST_FUSE, _LONGEST_FUSE]))
    delay = chance.choice([None, chance.uniform(0, _LONGEST_DELAY)])
    seed, (reading, writing) = chance.getrandbits(32), os.pipe()
    if (child := os.fork()) == 0:
        try:
            _be_writer(url, journal, writing, fuse, delay is None, seed, options)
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


def _be_writer(url, journal, pipe, fuse, dies_on_the_spot, seed, options):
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
    Workload(url, journal, report, seed, **options).run(10**6)


def _before_bucket_changes(call):
    from diskreplay.backends.remote.bucket import BucketBackend

    for name in _BUCKET_CHANGES:

        def change(*arguments, original=getattr(BucketBackend, name), **keywords):  # noqa: B008
            call()
            return original(*arguments, **keywords)

        setattr(BucketBackend, name, change)
