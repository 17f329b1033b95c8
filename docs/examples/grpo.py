"""GRPO on two ranks that share one queue. Kill it at any moment, and run it again to resume.

python docs/examples/grpo.py runs/grpo

The model is a table of logits that learns to count down from its prompt to 0.
"""

import argparse
import os
import sys
import tempfile
import uuid
from pathlib import Path

import torch
import torch.distributed as dist

import diskreplay as dr

RANKS, PROMPTS, GROUP, GROUPS_A_RANK = 2, 4, 8, 4
SAVE_EVERY, MOST_LAG = 10, 20
SCHEMA = {"tokens": dr.Field((None,), "int64"), "logps": dr.Field((None,), "float32")}


def generate(queue, logits, version):
    """Add one group, in one call, under a key that no other attempt at its prompt has."""
    prompt = torch.randint(PROMPTS, ()).item()
    policy = torch.distributions.Categorical(logits=logits[prompt, : prompt + 1].detach())
    tokens = policy.sample((GROUP,))
    rewards = (tokens == torch.arange(prompt, -1, -1)).float().mean(dim=1)
    shared = {"group": uuid.uuid4().hex, "prompt": prompt, "version": version, "terminated": True}
    steps = {"tokens": list(tokens.numpy()), "logps": list(policy.log_prob(tokens).numpy())}
    queue.extend(steps | {"reward": rewards} | {k: [v] * GROUP for k, v in shared.items()})


def loss_of(logits, groups):
    rewards = groups["reward"]
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    (tokens, offsets), (old_logps, _) = groups.packed("tokens"), groups.packed("logps")
    rows = torch.repeat_interleave(offsets.diff())  # The completion that each token is in.
    places = torch.arange(len(tokens)) - offsets[rows]
    logps = logits.log_softmax(-1)[groups["prompt"].flatten()[rows], places, tokens]
    ratios, gains = (logps - old_logps).exp(), advantages.flatten()[rows]
    return -torch.minimum(ratios * gains, ratios.clamp(0.8, 1.2) * gains).mean()


def save(buf, folder, logits, version):
    """The model goes to a new file, which the checkpoint then names."""
    with (folder / f"model-{version}.pt").open("wb") as file:
        torch.save(logits.detach(), file)
        file.flush()
        os.fsync(file.fileno())
    buf.checkpoint("latest", metadata={"version": version})
    (folder / f"model-{version - SAVE_EVERY}.pt").unlink(missing_ok=True)
    print(f"checkpoint at version {version}", flush=True)


def train(queue, rank, folder, versions):
    start = [queue.checkpoints.get("latest", {"version": 0})["version"] if rank == 0 else None]
    dist.broadcast_object_list(start)
    logits = torch.zeros(PROMPTS, PROMPTS, PROMPTS)  # By prompt, place and token.
    if start[0]:
        logits = torch.load(folder / f"model-{start[0]}.pt")
    optimizer = torch.optim.SGD([logits.requires_grad_()], lr=4.0)
    for version in range(start[0], versions):
        for _ in range(GROUPS_A_RANK):
            generate(queue, logits, version)
        groups = queue.sample_groups(GROUPS_A_RANK, by="group", size=GROUP, order="oldest")
        optimizer.zero_grad()
        (loss_of(logits, groups.to_torch()) / RANKS).backward()
        dist.all_reduce(logits.grad)
        optimizer.step()
        if (version + 1) % SAVE_EVERY == 0:
            dist.barrier()  # Every rank has trained on all that it has sampled.
            if rank == 0:
                queue.expire("version", below=version - MOST_LAG, by="group")
                save(queue, folder, logits, version + 1)
            dist.barrier()  # No rank samples again before the checkpoint.
    if rank == 0:
        chances = logits.detach().softmax(-1)
        right = [chances[p, at, p - at] for p in range(PROMPTS) for at in range(p + 1)]
        print(f"from version {start[0]}, chance of a right token: {sum(right) / len(right):.2f}")


def run_rank(rank, rendezvous, folder, versions):
    torch.set_num_threads(1)
    torch.seed()
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    if rank == 0:  # A plain reopening brings back the groups that no saved model has trained on.
        queue = dr.open(folder / "queue", schema=SCHEMA, max_uses=1, acknowledge="checkpoint")
        with queue, queue.serve():
            train(queue, rank, folder, versions)
            dist.barrier()  # The other rank has left.
    else:
        with dr.connect(folder / "queue") as queue:
            train(queue, rank, folder, versions)
        dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--versions", type=int, default=100)
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as temporary:  # If one rank dies, `spawn` ends the other.
        arguments = f"file://{temporary}/ranks", args.folder, args.versions
        torch.multiprocessing.spawn(run_rank, arguments, nprocs=RANKS)


if __name__ == "__main__":
    main()
