"""Samples and transforms. A sample is a function of its id, so any delivered row can be checked."""

import io
from functools import cache

import numpy as np

PERIOD = 4099  # A prime, so that payloads do not repeat in step with batches or shards.
CROP = 224
LONGEST = 512

ROWS = np.random.default_rng(0).random((PERIOD, 64), dtype=np.float32)
TEXT = np.random.default_rng(1).integers(1, 50_000, 1 << 16, dtype=np.int32)
LENGTHS = np.random.default_rng(2).lognormal(4.26, 0.7, PERIOD).clip(1, LONGEST).astype(int).tolist()
PICTURE = np.random.default_rng(3).integers(0, 256, (512, 512, 3), dtype=np.uint8)
SIGNAL = np.random.default_rng(4).random(1 << 16, dtype=np.float32)
FIELD_NAMES = [f"field{number}" for number in range(49)]


def row(i):
    return {"id": i, "x": ROWS[i % PERIOD]}


def tokens(i):
    start = i % PERIOD
    return {"id": i, "x": TEXT[start : start + LENGTHS[start]]}


def image(i):
    top, left = i % 283, i % 281
    return {"id": i, "x": PICTURE[top : top + CROP, left : left + CROP].copy()}


def jpeg(i):
    return {"id": i, "x": _photo(i % 7)}


@cache
def _photo(number):
    """Shapes under some grain, at the size of a typical ImageNet file."""
    from PIL import Image

    shapes = np.asarray(Image.fromarray(PICTURE[number : number + 30, :40]).resize((500, 375)))
    file = io.BytesIO()
    Image.fromarray(shapes // 4 * 3 + PICTURE[:375, :500] // 8).save(file, "JPEG", quality=90)
    return file.getvalue()


def decode(sample):
    from PIL import Image

    picture = Image.open(io.BytesIO(sample["x"])).resize((CROP, CROP), Image.Resampling.BILINEAR)
    return {"id": sample["id"], "x": np.asarray(picture)}


def vector(size, i):
    """Fresh memory, as real samples are. A window of views would cost a peer nothing to hold."""
    start = i % PERIOD
    return {"id": i, "x": SIGNAL[start : start + size].copy()}


def vectors(size, ids):
    """Many of `vector` at once."""
    return {"id": ids, "x": np.lib.stride_tricks.sliding_window_view(SIGNAL, size)[ids % PERIOD]}


def ragged(size, i):
    start = i % PERIOD
    return {"id": i, "x": SIGNAL[start : start + 1 + start * 7919 % (2 * size)].copy()}


def compressible(size, i):
    """Four random bits in each value, with no repeats that a long zstd frame could profit from."""
    noise = np.arange(i * size, (i + 1) * size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    noise ^= noise >> 29
    return {"id": i, "x": (noise * noise >> 60).astype(np.float32)}


def fifty_fields(size, i):
    start, width = i % PERIOD, size // 50 + 1
    fields = {name: SIGNAL[at : at + width].copy() for at, name in enumerate(FIELD_NAMES, start)}
    return {"id": i, **fields}


def pair(size, i):
    start = i % PERIOD
    return i, SIGNAL[start : start + size].copy()


def nested(size, i):
    start = i % PERIOD
    audio = {"wave": SIGNAL[start : start + size].copy(), "rate": 16_000}
    return {"id": i, "audio": audio, "target": (i % 10, {"weight": i / 2, "box": SIGNAL[start : start + 4]})}


def string(size, i):
    return {"id": i, "x": str(i).rjust(size + i % size, "-")}


def int_list(size, i):
    start = i % PERIOD
    return {"id": i, "x": TEXT[start : start + size].tolist()}


def double(sample_or_batch):
    return {"id": sample_or_batch["id"], "x": sample_or_batch["x"] * 2}


def slow_double(sample):
    """Holds the GIL for some 100 µs, as a tokenizer written in Python would."""
    sum(number * number for number in range(4000))
    return double(sample)


def three_in_four(sample):
    return sample["id"] % 4 != 0


def collate(samples):
    return {name: np.array([sample[name] for sample in samples]) for name in ("id", "x")}
