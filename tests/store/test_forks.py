"""A child that is forked while another thread is inside a call inherits no lock that it needs."""

import pytest

import diskreplay as dr
from tests.support import episode, python

# `fork_during` forks while a thread is at `pause`. That goes on after the fork, or once the fork
# has begun to wait for it.
PRELUDE = """
import faulthandler, os, sys, threading, time
import diskreplay as dr

path, parent = sys.argv[1], os.getpid()
paused, resumed, sleep = threading.Event(), threading.Event(), time.sleep

def pause():
    if os.getpid() == parent and not paused.is_set():
        paused.set()
        resumed.wait()

def pausing(function):
    return lambda *given, **named: (function(*given, **named), pause())[0]

def fork(work):
    if (pid := os.fork()) == 0:
        faulthandler.dump_traceback_later(100, exit=True)
        work()
        os._exit(0)
    return pid

def fork_during(work, in_child=None):
    (thread := threading.Thread(target=work)).start()
    while not paused.wait(0.01):
        assert thread.is_alive()
    time.sleep = lambda seconds: (resumed.set(), sleep(seconds))
    pid = fork(in_child or work)
    time.sleep = sleep
    resumed.set()
    thread.join()
    return pid

def succeeds(pid):
    assert os.waitpid(pid, 0)[1] == 0

def read():
    assert len(dr.open(path, "r").sample(4).ids) == 4
"""

IMPORTING = """
class Slow:
    def find_spec(self, name, *rest):
        if name == sys.argv[2]:
            spec = next(filter(None, (f.find_spec(name, *rest) for f in sys.meta_path[1:])))
            spec.loader.exec_module = pausing(spec.loader.exec_module)
            return spec

sys.meta_path.insert(0, Slow())
succeeds(fork_during(read))
"""

COMPUTING_A_PROPERTY = """
from diskreplay.storage.array import ArraySpec
ArraySpec.row_bytes.func = pausing(ArraySpec.row_bytes.func)
succeeds(fork_during(read))
"""

FINDING_THE_TEMPORARY_FOLDER = """
import tempfile
tempfile.tempdir, tempfile._get_default_tempdir = None, pausing(tempfile._get_default_tempdir)
succeeds(fork_during(tempfile.gettempdir))  # A reader's working files go there.
"""

HOLDING_THE_WRITERS_LOCK = """
import fcntl
from diskreplay.backends.local import LocalBackend
backend, (until_told, tell), (until_ready, ready) = LocalBackend(path), os.pipe(), os.pipe()
fcntl.flock = pausing(fcntl.flock)
linger = lambda: (os.close(tell), os.write(ready, b"1"), os.read(until_told, 1))
pid = fork_during(getattr(backend, sys.argv[2]), linger)
os.read(until_ready, 1)
backend.abandon()  # As when the parent is killed.
dr.open(path).close()
os.close(tell)
succeeds(pid)
"""

SERVING = """
from tests.support import episode

def act():
    with dr.connect(f"{path}.sock") as client:
        client.extend(episode(0, 20))

def work():
    read()
    act()

with dr.open(path) as buffer, buffer.serve(f"{path}.sock"):
    (thread := threading.Thread(target=work)).start()
    children = []
    while not children or (thread.is_alive() and len(children) < 8):
        children.append(fork(work))
        sleep(0.005)
    thread.join()
    for pid in children:
        succeeds(pid)
    assert len(buffer) == 20 * (len(children) + 2)
"""


@pytest.fixture
def run(path):
    with dr.open(path, compression={"*obs": "blosc"}) as buffer:
        buffer.extend(episode(0, 20))
    return lambda code, *arguments: python(PRELUDE + code, path, *arguments)


@pytest.mark.parametrize("module", ["diskreplay.store.store", "numcodecs.blosc"])
def test_a_fork_waits_for_the_imports_of_a_first_call(run, module):
    run(IMPORTING, module)


def test_a_child_can_compute_what_its_parent_was_computing(run):
    run(COMPUTING_A_PROPERTY)


def test_a_child_can_find_the_temporary_folder(run):
    run(FINDING_THE_TEMPORARY_FOLDER)


@pytest.mark.parametrize("call", ["lock", "writer"])
def test_a_child_does_not_keep_the_next_writer_out(run, call):
    run(HOLDING_THE_WRITERS_LOCK, call)


def test_children_forked_while_a_learner_serves_can_read_and_act(run):
    run(SERVING)
