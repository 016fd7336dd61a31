"""Survive a kill in mid-epoch, and end with the same weights as an unbroken run.

python examples/resume.py run.pt --kill-at 70
python examples/resume.py run.pt
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shmloader as sl
from shmloader.torch import TorchLoader

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--kill-at", type=int, metavar="STEP", help="send this process SIGKILL after that step")
args = parser.parse_args()


def read(shard):
    for point in np.random.default_rng(shard).normal(size=(400, 2)).astype(np.float32):
        yield point, int(point[0] * point[1] > 0)


def jitter(sample):
    return sample[0] + sl.rng().normal(0, 0.05, 2).astype(np.float32), sample[1]


def save():
    states = {name: part.state_dict() for name, part in parts.items()}
    torch.save({"step": step, **states}, partial := args.checkpoint.with_suffix(".partial"))
    partial.replace(args.checkpoint)  # so that a kill never leaves half a checkpoint


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
loader = TorchLoader(sl.from_generator(read, shards=4).map(jitter), batch_size=32, shuffle=True)
parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0

if args.checkpoint.exists():
    saved = torch.load(args.checkpoint)
    step = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    print(f"resuming after step {step}")

with loader:
    for _ in range(loader.epoch, 3):
        for points, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(points), labels).backward()
            optimizer.step()
            step += 1
            if step % 20 == 0:
                save()
            if step == args.kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    save()
print(f"finished after step {step}")
