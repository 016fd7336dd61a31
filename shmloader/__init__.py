"""Keep a training loop fed: worker processes, shared memory and zero-copy batches."""

from shmloader.buckets import BucketPlan, Buckets
from shmloader.chunks import ChunkWriter, write_chunks
from shmloader.cursor import BatchInfo
from shmloader.errors import ChunkError, ConfigError, LoaderError, LoaderTimeout, SampleError, WorkerError
from shmloader.loader import FieldSpec, Loader
from shmloader.options import Pad, Partition, Ragged, Timeout, WhenStarved
from shmloader.randomness import rng
from shmloader.sources import Source, from_arrays, from_chunks, from_generator, from_sequence, mix
from shmloader.stats import Stats
from shmloader.tuning import Tuning, tune

__version__ = "0.1.0"

__all__ = [
    "BatchInfo",
    "BucketPlan",
    "Buckets",
    "ChunkError",
    "ChunkWriter",
    "ConfigError",
    "FieldSpec",
    "Loader",
    "LoaderError",
    "LoaderTimeout",
    "Pad",
    "Partition",
    "Ragged",
    "SampleError",
    "Source",
    "Stats",
    "Timeout",
    "Tuning",
    "WhenStarved",
    "WorkerError",
    "from_arrays",
    "from_chunks",
    "from_generator",
    "from_sequence",
    "mix",
    "rng",
    "tune",
    "write_chunks",
]
