"""The rows of the speed table that use pictures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from tests.support import disk_use
from tools.benchmarks import peers, recordings
from tools.benchmarks.peers import BATCH
from tools.benchmarks.recordings import ENDURO, PACMAN, SEAQUEST, Steps
from tools.benchmarks.results import Race, Remark, Result
from tools.benchmarks.timing import drop_page_cache, heap_bytes, take_turns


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
        with dr.open(recordings.recompressed(store, folder / "delta", "delta"), "r") as delta:
            racing = calls | {"diskreplay": lambda: delta.sample(BATCH, stack=4).to_torch()}
            _check_stacks(steps, racing)
            times = take_turns(racing, seconds=0.4)
            for peer, most in ("Stable-Baselines3", 0.7), ("cpprb", 1.2):
                yield Race("Atari batch, `delta`", times, peer, most, racing["diskreplay"])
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


def delta_sizes(folder: Path, count: int) -> Iterator[Result]:
    pacman = recordings.recording(PACMAN, count)
    size, plain = (
        disk_use(recordings.recompressed(pacman, folder / "pacman", "delta")),
        disk_use(pacman),
    )
    cells = f"{size / count:.0f} B", f"zstd {plain / count:.0f} B", f"{size / plain:.2f}", "190 B"
    yield Remark("Bytes a step, Ms. Pac-Man, `delta`", *cells, size <= 190 * count)
    count //= 5
    with dr.open(folder / "noise") as noise:
        noise.extend({"obs": np.random.default_rng(0).integers(0, 256, (count, 84, 84), np.uint8)})
    for name, store in ("Enduro", recordings.recording(ENDURO, count)), ("noise", folder / "noise"):
        size, plain = (
            disk_use(recordings.recompressed(store, folder / f"{name}-{codec}", codec)) / count
            for codec in ("delta", "zstd")
        )
        cells = f"{size:,.0f} B", f"zstd {plain:,.0f} B", f"{size / plain:.2f}", "1.1"
        yield Remark(f"Bytes a step, {name}, `delta`", *cells, size <= 1.1 * plain)


def many_streams(folder: Path, count: int) -> Iterator[Result]:
    """Each stream plays on from its own place in the recording."""
    steps, total = recordings.read_with_zarr(recordings.recording(SEAQUEST, count)), count * 5 // 2
    sizes, heaps = {}, {}
    for streams in 16, 4096:
        firsts, before, heaps[streams] = np.arange(streams) * (count // streams), heap_bytes(), 0
        with dr.open(store := folder / str(streams)) as buf:
            for time in range(total // streams):
                rows = (firsts + time) % count
                buf.add_batch({name: v[rows] for name, v in steps.items()}, autoreset="disabled")
                if time % (4096 // streams) == 0:
                    heaps[streams] = max(heaps[streams], heap_bytes() - before)
            assert np.array_equal(buf.get(buf.ids()[-streams:])["obs"], steps["obs"][rows])
            added = len(buf)
        sizes[streams] = disk_use(store) / added
    ratio = sizes[4096] / sizes[16]
    cells = f"{sizes[4096]:.0f} B", f"16 streams {sizes[16]:.0f} B", f"{ratio:.2f}", "1.5"
    yield Remark("Bytes a step, Seaquest from 4,096 streams", *cells, ratio <= 1.5)
    cells = f"{heaps[4096] / 1e6:.0f} MB", f"16 streams {heaps[16] / 1e6:.0f} MB", "", "512 MB"
    yield Remark("Heap, Seaquest from 4,096 streams", *cells, heaps[4096] <= 512e6)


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
