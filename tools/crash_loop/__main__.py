"""python -m tools.crash_loop --kills N [--real-limits | --keeping] [--url URL | --server S]"""

import argparse
import os
import sys
import tempfile
import uuid
from contextlib import ExitStack

from tests.support import stay_on_loopback
from tools.crash_loop import keeping
from tools.crash_loop.loop import run
from tools.crash_loop.workload import Broken


def main():
    parser = argparse.ArgumentParser(description="Kill a writer many times, and check its store.")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--real-limits", action="store_true", help="use millions of steps")
    work.add_argument("--keeping", action="store_true", help="kill appends and updates of copies")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--url", help="a folder or bucket prefix to work under (default: temporary)")
    place.add_argument("--server", choices=["moto", "seaweed"], help="start this S3 server")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder, options = stack.enter_context(tempfile.TemporaryDirectory()), {}
        root = f"{arguments.url or folder}/{uuid.uuid4().hex[:8]}"
        if arguments.server:
            from tests import s3

            stay_on_loopback(os.environ)
            server = stack.enter_context(getattr(s3, arguments.server)())
            root, options = server.new_url(), {"storage_options": server.options}
            os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        if "://" in root:
            options["cache_dir"] = folder
        try:
            plan = root, arguments.kills, arguments.seed, _show
            if arguments.keeping:
                stages, verdict = (
                    keeping.run(*plan),
                    "each left whole, and finished by a second run",
                )
            else:
                stages, commits = run(*plan, arguments.real_limits, **options)
                verdict = f"{commits} acknowledged commits, no step lost, no wrong byte"
        except Broken as error:
            sys.exit(f"\nFAILED at {error}")
    print("| Killed in | Kills |\n|---|---:|")
    for stage, count in stages.most_common():
        print(f"| `{stage}` | {count} |")
    print(f"\n{stages.total()} kills, {verdict}")


def _show(done):
    if done % 20 == 0:
        print(f"{done} kills", file=sys.stderr, flush=True)


main()
