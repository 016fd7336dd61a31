"""Train a small convolutional network on chunk files that are sorted by label.

python examples/image_classifier.py
"""

import tempfile

import numpy as np
import torch
from torch import nn

import shmloader as sl
from shmloader.torch import TorchLoader

CLASSES = 6


def draw_images(per_class, seed):
    """Stand-ins for your data: noisy stripes whose angle is the label, one class after another."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:20, :20]
    for label in range(CLASSES):
        angle = np.pi * label / CLASSES
        for _ in range(per_class):
            stripes = np.sin(x * np.cos(angle) + y * np.sin(angle) + rng.uniform(0, 2 * np.pi))
            pixels = 128 + 40 * stripes + rng.normal(0, 40, stripes.shape)
            yield {"image": pixels.clip(0, 255).astype(np.uint8), "label": label}


def random_crop(sample):
    top, left = sl.rng().integers(5, size=2)
    return {**sample, "image": sample["image"][top : top + 16, left : left + 16]}


def normalize(batch):
    return {**batch, "image": (batch["image"][:, None].astype(np.float32) - 128) / 50}


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layers = nn.Conv2d(1, 16, 5), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES)
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with tempfile.TemporaryDirectory() as folder:
    sl.write_chunks(draw_images(1000, seed=0), folder, file_bytes=200_000, chunk_bytes=50_000)
    source = sl.from_chunks(folder).map(random_crop)
    with TorchLoader(source, batch_size=32, shuffle=True, map_batch=normalize, device=device) as loader:
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()

with TorchLoader(draw_images(100, seed=1), batch_size=100, map_batch=normalize, device=device) as loader:
    right = torch.cat([model(batch["image"]).argmax(1) == batch["label"] for batch in loader])
print(f"accuracy on {len(right)} new images: {right.float().mean():.3f}")
