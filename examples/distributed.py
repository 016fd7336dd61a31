"""Train on several ranks, with data that does not divide evenly among them.

torchrun --nproc-per-node=2 examples/distributed.py
"""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from shmloader.torch import TorchLoader

dist.init_process_group("gloo")
inputs = np.random.default_rng(0).normal(size=(1025, 3)).astype(np.float32)
targets = inputs @ np.array([[2], [-1], [0.5]], np.float32)

model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

# Each sample comes once, and all ranks take equally many steps, so none waits for ever in an all-reduce.
with TorchLoader((inputs, targets), batch_size=32, shuffle=True, partition="auto") as loader:
    for epoch in range(2):
        samples = torch.tensor(0)
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            samples += len(x)
        dist.all_reduce(samples)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {samples} samples over {dist.get_world_size()} ranks, loss {loss:.4f}")
dist.destroy_process_group()
