"""The rows of the speed table that use pictures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.support import disk_use
from tools.benchmarks import peers, recordings
from tools.benchmarks.peers import BATCH
from tools.benchmarks.recordings import PACMAN, SEAQUEST, Steps
from tools.benchmarks.results import Race, Remark, Result
from tools.benchmarks.timing import drop_page_cache, duration, take_turns

CAMERA_DATASETS = {
    "BridgeData V2 cameras": "rlds-bridge/bridge_dataset/1.0.0",
    "GR00T ego camera": "lerobot-v2-gr00t",
}


def atari_batches(folder: Path, count: int) -> Iterator[Result]:
    store = recordings.recording(PACMAN, count)
    steps = peers.numbered(recordings.read_with_zarr(store))
    sb3, cpprb, torchrl = _filled_peers(steps, folder / "torchrl")
    with dr.open(store, "r", cache="16MB", seed=0) as buf:
        calls = {
            "diskreplay": lambda: buf.sample(BATCH, stack=4).to_torch(),
            "Stable-Baselines3": lambda: sb3.sample(BATCH),
            "cpprb": lambda: cpprb.sample(BATCH),
            "TorchRL": torchrl.sample,
        }
        _check_stacks(steps, calls)
        times, ours = take_turns(calls, seconds=0.4), calls["diskreplay"]
        yield Race("Atari batch", times, "Stable-Baselines3", 1.5, ours)
        yield Race("Atari batch", times, "cpprb", None, ours)
        yield Race("Atari batch, page cache warm", times, "TorchRL", 1 / 2.5, ours)
        on_disk = {name: calls[name] for name in ("diskreplay", "TorchRL")}
        times = take_turns(on_disk, before=lambda: list(map(drop_page_cache, (store, folder))))
        yield Race("Atari batch, page cache cold", times, "TorchRL", 1 / 10, ours)


def atari_sizes(folder: Path, count: int) -> Iterator[Result]:
    for name, game, most in (("Seaquest", SEAQUEST, 300), ("Ms. Pac-Man", PACMAN, 350)):
        size = disk_use(recordings.recording(game, count)) / count
        stock = 2 * 4 * 84 * 84
        cells = f"{size:.0f} B", f"Stable-Baselines3 {stock:,} B", f"1/{stock / size:.0f}"
        yield Remark(f"Bytes a step, {name}", *cells, f"{most} B", size <= most)


def cameras(folder: Path, count: int) -> Iterator[Result]:
    """Real camera images, where the datasets are at hand."""
    for label, name in CAMERA_DATASETS.items():
        source, store = recordings.ROOT.parent / "shared" / "data" / name, folder / label
        if source.exists():
            import_dataset(source, store)
            yield from _camera_rows(label, store)


def _camera_rows(label: str, store: Path) -> Iterator[Result]:
    with dr.open(store, "r", cache="16MB", seed=0) as buf:
        names = [name for name, field in buf.schema.items() if len(field.shape) == 3]
        everything, batch = buf.get(buf.ids(), fields=names), buf.sample(BATCH, fields=names)
        arrays, random = [everything[name] for name in names], np.random.default_rng(0)
        assert (batch[names[0]] == arrays[0][np.searchsorted(buf.ids(), batch.ids)]).all()
        calls = {
            "diskreplay": lambda: buf.sample(BATCH, fields=names),
            "NumPy in RAM": lambda: [a[random.integers(len(a), size=BATCH)] for a in arrays],
        }
        times = take_turns(calls, rounds=5)
        raw, size = sum(array[0].nbytes for array in arrays), disk_use(store) / len(buf)
    cells = f"{size:,.0f} B", f"raw {raw:,} B", f"{size / raw:.2f}"
    yield Remark(f"Bytes a step, {label}", *cells)
    ours, theirs = times.values()
    cells = duration(ours), f"NumPy in RAM {duration(theirs)}", f"{ours / theirs:.2f}"
    yield Remark(f"Batch of {label}", *cells)


def _filled_peers(steps: Steps, folder: Path) -> tuple[Any, Any, Any]:
    """cpprb stores each frame once, which needs the stack as the last axis."""
    count = len(steps["obs"])
    episodes = np.split(np.arange(count), np.unique(recordings.episode_starts(steps))[1:])
    sb3 = cpprb = None
    torchrl = peers.torchrl_buffer(folder, count)
    for chosen in episodes:
        part = {name: values[chosen] for name, values in steps.items()}
        part["obs"], part["next_obs"] = recordings.stacks(steps, chosen)
        last = part | {name: np.moveaxis(part[name], 1, -1) for name in ("obs", "next_obs")}
        sb3 = sb3 or peers.sb3_buffer(part, count + 1)
        cpprb = cpprb or peers.cpprb_buffer(last, count, next_of="obs", stack_compress="obs")
        peers.sb3_extend(sb3, part)
        torchrl.extend(peers.tensordict(part))
        cpprb.add(**last)
        cpprb.on_episode_end()
    return sb3, cpprb, torchrl


def _check_stacks(steps: Steps, calls: dict[str, Any]) -> None:
    ours, sb3, cpprb, torchrl = (call() for call in calls.values())
    for chosen, *drawn in (
        (ours.ids, ours["obs"], ours["next_obs"]),
        (sb3.rewards, sb3.observations, sb3.next_observations),
        (cpprb["reward"], *(np.moveaxis(cpprb[name], -1, 1) for name in ("obs", "next_obs"))),
        (torchrl["reward"], torchrl["obs"], torchrl["next_obs"]),
    ):
        assert np.array_equal(drawn, recordings.stacks(steps, peers.numbers_in(chosen)))
