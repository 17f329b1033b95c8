"""A program that samples in a parent, then in workers started every way, then in the parent."""

import gc
import multiprocessing
import os
import sys

import diskreplay as dr
from tests.backends.steps import actions, check
from tests.support import episode


def work(buffer, results):
    results.put(check(buffer.sample(32)).ids.tolist())


def main(url):
    with dr.open(url) as buffer:
        buffer.extend(episode(0, 500))
    with dr.open(url) as buffer:
        draws = [check(buffer.sample(32)).ids.tolist()]
        for method in "fork", "spawn", "forkserver":
            context = multiprocessing.get_context(method)
            results = context.Queue()
            worker = context.Process(target=work, args=(buffer, results))
            worker.start()
            draws.append(results.get(timeout=120))
            worker.join()
            assert worker.exitcode == 0
        if os.fork() == 0:  # Unlike a worker, this child runs the interpreter's whole shutdown.
            check(buffer.sample(32))
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
        try:
            dr.open(url)
        except dr.LockedError:
            buffer.extend(episode(500, 10))
    assert actions(dr.open(url, "r")) == list(range(510))
    print(len(set(map(tuple, draws))), "different draws")


if __name__ == "__main__":
    main(sys.argv[1])
