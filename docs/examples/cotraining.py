"""Behaviour cloning on three robots at once, on any number of ranks. Run it again to resume.

The folder has the stores gr00t, g1 and bridge, as docs/cotraining.md imports them.

    torchrun --standalone --nproc-per-node 2 cotraining.py robots --steps 1000
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from diskreplay.cotraining import Mixture, Part
from diskreplay.integrations.torch import IterableReplayDataset

BATCH, CHUNK, WIDTH = 8, 16, 48
BASE, RELATIVE = "obs/images/base", {"action": "obs/state"}


def mixture_of(folder, statistics):
    return Mixture(
        [
            Part(
                folder / "gr00t", share=2, rename={"obs/images/ego_view": BASE}, relative=RELATIVE
            ),
            Part(folder / "g1", share=1, rename={"obs/images/cam_high": BASE}, relative=RELATIVE),
            Part(folder / "bridge", share=1, rename={"obs/image_0": BASE}, fps=5),
        ],
        fields=[BASE, "obs/state", "action"],
        offsets={"action": range(CHUNK)},
        fps=10,
        width=WIDTH,
        image_size=(32, 32),
        normalize="quantile",
        statistics=statistics,
    )


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(512 + WIDTH, 64), nn.ReLU())
        self.out = nn.Linear(64, CHUNK * WIDTH)

    def forward(self, picture, state):
        seen = self.eye(picture.permute(0, 3, 1, 2) / 255)
        return self.out(self.head(torch.cat([seen, state], 1))).view(-1, CHUNK, WIDTH)


def loss_of(policy, batch):
    """Padding, in width or past an episode's end, teaches nothing."""
    is_real = batch.valid["action"][:, :, None] & batch["present/action"][:, None]
    errors = (policy(batch[BASE], batch["obs/state"]) - batch["action"]) ** 2 * is_real
    return (errors.sum((1, 2)) / is_real.sum((1, 2))).mean()


def main(folder, save, steps):
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    policy, saved = Policy(), torch.load(save) if save.exists() else {"step": 0, "statistics": None}
    if saved["step"]:
        policy.load_state_dict(saved["policy"])
    model = nn.parallel.DistributedDataParallel(policy) if ranks > 1 else policy
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    mixture = mixture_of(folder, saved["statistics"])
    data = IterableReplayDataset(mixture, BATCH // ranks, seed=0, start=saved["step"] * BATCH)
    batches = DataLoader(data, batch_size=None)
    for step, batch in zip(range(saved["step"] + 1, steps + 1), batches, strict=False):
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        optimizer.step()
        if rank == 0 and (step % 100 == 0 or step == steps):
            state = {"step": step, "policy": policy.state_dict(), "statistics": mixture.statistics}
            torch.save(state, unfinished := save.with_suffix(".partial"))
            unfinished.replace(save)
            print(f"step {step}: loss {loss.item():.4f}")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--save", type=Path, default=Path("policy.pt"))
    parser.add_argument("--steps", type=int, default=1000)
    main(**vars(parser.parse_args()))
