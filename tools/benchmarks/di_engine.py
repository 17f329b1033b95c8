"""DI-engine's buffer benchmark, beside DI-engine itself.

Every item is distinct, both sides are timed up to the same stacked and padded tensor, and each
side's draw is checked. DI-engine pins old libraries, so this makes an environment of its own.
"""

import argparse
import itertools
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import diskreplay as dr
from tools.benchmarks import recordings
from tools.benchmarks.timing import duration, print_setting, print_table, take_turns

DRAW, GROUPS = 128, 256
# Its own list of requirements conflicts with torch's. These are the ones that its buffer imports.
REQUIREMENTS = """
    torch gym==0.25.1 gymnasium DI-treetensor DI-toolkit trueskill tensorboardX easydict
    pyyaml tabulate hickle pynng sniffio redis mpire einops scipy matplotlib requests responses
    URLObject flask<=2.0.3 werkzeug<=2.0.3 enum-tools yapf==0.29.0 cloudpickle
"""


def in_own_environment() -> None:
    venv = recordings.ROOT / ".venv-di-engine"
    if not (venv / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        pinned = ["--constraint", recordings.ROOT / "tools" / "constraints.txt"]
        install = [venv / "bin" / "pip", "install", "--quiet", "--no-compile", *pinned]
        subprocess.run([*install, *REQUIREMENTS.split(), "-e", recordings.ROOT], check=True)
        subprocess.run([*install, "--no-deps", "DI-engine==0.5.3"], check=True)
        (venv / "ready").touch()
    python = str(venv / "bin" / "python")
    os.execv(python, [python, "-m", "tools.benchmarks.di_engine", *sys.argv[1:]])


def their_buffer(kind: str, size: int) -> Any:
    from ding.data.buffer import DequeBuffer
    from ding.data.buffer.middleware import PriorityExperienceReplay, clone_object

    buffer = DequeBuffer(size)
    if kind == "cloning":
        buffer.use(clone_object())
    if kind == "priority":
        buffer.use(PriorityExperienceReplay(buffer))
    return buffer


def stacked(records: list[Any]) -> tuple[Any, Any]:
    numbers = torch.tensor([record.data["number"] for record in records])
    return torch.stack([record.data["obs"] for record in records]), numbers


def padded(groups: list[list[Any]]) -> tuple[Any, Any]:
    """One copy of each item, straight into its place."""
    longest = max(map(len, groups))
    obs = torch.empty(len(groups), longest, *groups[0][0].data["obs"].shape)
    numbers = torch.zeros(len(groups), longest, dtype=torch.int64)
    for row, group in enumerate(groups):
        torch.stack([record.data["obs"] for record in group], out=obs[row, : len(group)])
        obs[row, len(group) :] = 0
        numbers[row, : len(group)] = torch.tensor([record.data["number"] for record in group])
    return obs, numbers


def tensors(batch: dr.Batch) -> tuple[Any, Any]:
    return torch.from_numpy(batch["obs"]), torch.from_numpy(batch["number"])


def compare(folder: Path, kind: str, size: int, side: int) -> list[list[str]]:
    """Items are numbered from 1, so that 0 is padding."""
    items = torch.rand(size + 1, side, side, generator=torch.Generator().manual_seed(0))
    items[0] = 0
    theirs, sampler = (
        their_buffer(kind, size),
        dr.Prioritized() if kind == "priority" else dr.Uniform(),
    )
    ours = dr.open(folder / f"{kind}-{size}-{side}", capacity=size, sampler=sampler, seed=0)
    pushes = {
        "diskreplay": lambda n: ours.add(obs=items[n], number=n, group=n % GROUPS),
        "DI-engine": lambda n: theirs.push({"obs": items[n], "number": n}, {"group": n % GROUPS}),
    }
    calls = {k: lambda push=v: [push(n) for n in range(1, size + 1)] for k, v in pushes.items()}
    with ours:
        results = {"push": {k: v / size for k, v in take_turns(calls, 0, rounds=1).items()}}
        ours.flush()
        for work, calls in _draws(ours, theirs, kind).items():
            for obs, numbers in (call() for call in calls.values()):
                assert len(obs) == DRAW and torch.equal(obs, items[numbers])
            results[work] = take_turns(calls, seconds=0.05, rounds=7)
    return [
        [f"{side}x{side}", f"{size:,}", kind, work, *map(duration, (a, b)), f"{a / b:.2f}"]
        for work, (a, b) in ((work, times.values()) for work, times in results.items())
    ]


def _draws(ours: dr.Buffer, theirs: Any, kind: str) -> dict[str, dict[str, Any]]:
    fields = "obs", "number"
    draws = {
        work: {
            "diskreplay": lambda r=replace: tensors(ours.sample(DRAW, replace=r, fields=fields)),
            "DI-engine": lambda r=replace: stacked(theirs.sample(DRAW, replace=r)),
        }
        for work, replace in (("draw", False), ("draw with replacement", True))
    }
    groups = {
        "diskreplay": lambda: tensors(ours.sample_groups(DRAW, "group", fields=fields)),
        "DI-engine": lambda: padded(theirs.sample(DRAW, groupby="group")),
    }
    return draws if kind == "priority" else draws | {"draw groups": groups}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only 1,000 items")
    sizes = [1000] if parser.parse_args().quick else [1000, 10_000]
    if not find_spec("ding"):
        in_own_environment()
    rows = []
    for side, size, kind in itertools.product((32, 128), sizes, ("plain", "cloning", "priority")):
        with recordings.workspace() as folder:
            rows += compare(Path(folder), kind, size, side)
    print_table(["Item", "Items", "Buffer", "Work", "diskreplay", "DI-engine", "Ratio"], rows)
    print_setting("DI-engine", "torch")


if __name__ == "__main__":
    main()
