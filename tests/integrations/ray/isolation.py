"""Ray asks cloud metadata addresses as it starts, so it only starts where loopback is all there is.

    python -m tests.integrations.ray.isolation COMMAND ...

runs any command that way.
"""

import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import ROOT, missing, stay_on_loopback

OPTIONS = "-q", "-rs", "-p", "no:cacheprovider"

_INSIDE = "DISKREPLAY_TESTS_ISOLATED"
_SECONDS = 900


def isolated(test):
    """Run a test in a pytest of its own, inside a new network namespace."""

    @functools.wraps(test)
    def outer(*arguments, **fixtures):
        if os.environ.get(_INSIDE):
            _require_only_loopback()
            return test(*arguments, **fixtures)
        node = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        report(*run([sys.executable, "-m", "pytest", *OPTIONS, node, "--slow"]))
        return None

    return pytest.mark.slow(outer)


def report(status, output):
    """Pass, skip or fail, as the inner pytest's one test did."""
    if status == 0 and (skipped := re.search(r"^SKIPPED \[1\] \S+ (.*)", output, re.MULTILINE)):
        pytest.skip(skipped[1])
    assert status == 0 and "1 passed" in output, output


@contextmanager
def cluster():
    """A local Ray, inside an isolated test. Gives its address."""
    import ray

    _require_only_loopback()
    started = ray.init(address="local", num_cpus=2, include_dashboard=False, resources={"TPU": 0})
    try:
        yield started.address_info["gcs_address"]
    finally:
        ray.shutdown()


def run(command):
    """The exit status and output of a command. Whatever it leaves running is ended."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    try:
        subprocess.run([*unshare, "ip", "link", "set", "lo", "up"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        missing("a network namespace (unshare and ip)")
    # Short, as Ray puts sockets there.
    with tempfile.TemporaryDirectory(prefix="ray") as home, tempfile.TemporaryFile() as log:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environ = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "RAY_"))}
        stay_on_loopback(environ)
        environ.pop("DISKREPLAY_SEAWEED_URL", None)  # It is outside the namespace.
        environ |= {_INSIDE: "1", "HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT)}
        environ["RAY_OVERRIDE_RESOURCES"] = '{"TPU": 0}'
        script = 'ip link set lo up && exec "$@"'
        process = subprocess.Popen(
            [*unshare, "sh", "-c", script, "sh", *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=environ,
            start_new_session=True,
        )
        try:
            process.wait(_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return process.wait(), log.read().decode(errors="replace")


def _require_only_loopback():
    listing = subprocess.run(["ip", "-o", "address"], capture_output=True, text=True, check=True)
    assert {line.split()[1] for line in listing.stdout.splitlines()} == {"lo"}


if __name__ == "__main__":
    status, output = run(sys.argv[1:])
    print(output)
    sys.exit(status)
