"""Stable-Baselines3 on its own replay buffer and on ours: speed and memory, or SAC's returns.

Each contestant lives in a process of its own, so that its memory is its own. They take turns.
"""

import argparse
import hashlib
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

# Random steps that fill the buffer, turns, and training steps in a turn.
SIZES = {"DQN, Ms. Pac-Man": (15_000, 8, 320), "SAC, Pendulum": (15_000, 8, 200)}
QUICK_SIZE = 400, 2, 40
BUFFERS = ("stock", "diskreplay")

model = None


def buffer_options(buffer, folder):
    from diskreplay.integrations.sb3 import DiskReplayBuffer

    ours = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": {"path": folder}}
    return {} if buffer == "stock" else ours


def build(task, buffer, folder, fill):
    """Make this process's model, and fill its buffer. Both buffers get the same steps."""
    import ale_py
    import gymnasium
    import torch
    from stable_baselines3 import DQN, SAC
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    global model
    torch.set_num_threads(1)
    options = {"buffer_size": 100_000, "learning_starts": fill, "seed": 0, "device": "cpu"}
    options |= buffer_options(buffer, folder)
    if task.startswith("DQN"):
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        gymnasium.register_envs(ale_py)
        env = VecFrameStack(make_atari_env("MsPacmanNoFrameskip-v4", seed=0), 4)
        model = DQN("CnnPolicy", env, **options)
    else:
        model = SAC("MlpPolicy", "Pendulum-v1", **options)
    model.learn(fill)


def digest(*values):
    return hashlib.sha256(b"".join(value.tobytes() for value in values)).digest()


def held():
    stock = model.replay_buffer
    columns = stock.observations, stock.actions, stock.next_observations, stock.rewards
    return {digest(*(column[row] for column in columns)) for row in range(stock.size())}


def sampled():
    found = set()
    for _ in range(30):
        batch = model.replay_buffer.sample(32)
        columns = batch.observations, batch.actions, batch.next_observations, batch.rewards
        found |= {digest(*(column[row].numpy() for column in columns)) for row in range(32)}
    return found


def turn(steps):
    start, cpu = time.perf_counter(), time.process_time()
    model.learn(steps, reset_num_timesteps=False)
    return time.perf_counter() - start, time.process_time() - cpu


def finish(folder):
    """The process's peak memory, and the bytes on disk."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if hasattr(model.replay_buffer, "close"):
        model.replay_buffer.close()
    disk = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    return peak * (1 if sys.platform == "darwin" else 1024), disk


def race(task, fill, turns, steps):
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in BUFFERS}

        def ask(buffer, *call):
            return pools[buffer].submit(*call).result()

        for job in [pools[name].submit(build, task, name, root / name, fill) for name in BUFFERS]:
            job.result()
        if not ask("diskreplay", sampled) <= ask("stock", held):
            raise SystemExit(f"{task}: a sampled transition is not in the stock buffer")
        times = {name: [] for name in BUFFERS}
        for number in range(-1, turns):  # The first turn warms up.
            for name in BUFFERS[:: 1 if number % 2 else -1]:
                taken = ask(name, turn, steps)
                times[name] += [taken] * (number >= 0)
        stock_seconds = sum(wall for wall, _ in times["stock"])
        for name in BUFFERS:
            (wall, cpu), total = map(sum, zip(*times[name], strict=True)), turns * steps
            peak, disk = ask(name, finish, root / name)
            print(
                f"| {task} | {name} | {fill + total + steps:,} | {total / wall:.1f} "
                f"| {stock_seconds / wall:.1%} | {1000 * cpu / total:.2f} "
                f"| {peak / 1e6:,.0f} | {disk / 1e6:.1f} |"
            )


def sac_return(buffer, seed, steps):
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        options = {"learning_rate": 1e-3, "batch_size": 128, "seed": seed, "device": "cpu"}
        options |= {"policy_kwargs": {"net_arch": [64, 64]}, **buffer_options(buffer, folder)}
        sac = SAC("MlpPolicy", "Pendulum-v1", **options).learn(steps)
        if buffer != "stock":
            sac.replay_buffer.close()
    return evaluate_policy(sac, make_vec_env("Pendulum-v1", 20, seed=1000), 20)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a size that only tries the script")
    parser.add_argument("--returns", action="store_true", help="SAC's returns over 3 seeds")
    arguments = parser.parse_args()
    if arguments.returns:
        print("| Buffer | Seed 0 | Seed 1 | Seed 2 | Mean |\n|---|--:|--:|--:|--:|")
        for name in BUFFERS:
            returns = [sac_return(name, s, 200 if arguments.quick else 8000) for s in range(3)]
            cells = [f"{value:.0f}" for value in (*returns, statistics.mean(returns))]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    else:
        print("| Task | Buffer | Steps held | Steps/s | Of stock | CPU ms a step ", end="")
        print("| Peak RAM, MB | Disk, MB |\n|---|---|--:|--:|--:|--:|--:|--:|")
        for task, size in SIZES.items():
            race(task, *(QUICK_SIZE if arguments.quick else size))
    packages = "stable-baselines3", "torch", "gymnasium", "ale-py"
    print("\n" + ", ".join(f"{name} {version(name)}" for name in packages))


if __name__ == "__main__":
    main()
