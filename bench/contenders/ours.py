"""shmloader, with default options apart from those that the workload names."""

from contextlib import contextmanager
from itertools import chain, repeat

import numpy as np

import shmloader as sl
from bench import storage
from bench.workload import SHARDS, WORKERS, Sequence


class Batches(chain):
    """Epoch after epoch, at no cost for each batch. It has the `loader` for its statistics."""


@contextmanager
def batches(workload, endless):
    with make_loader(workload) as loader:
        stream = Batches.from_iterable(
            repeat(loader) if endless else repeat(loader, workload.epochs_per_pass)
        )
        stream.loader = loader
        yield stream


def make_loader(workload):
    if workload.tensors:
        from shmloader.torch import TorchLoader

        return TorchLoader(_source(workload), **_options(workload))
    return sl.Loader(_source(workload), **_options(workload))


def _source(workload):
    match workload.storage:
        case "generator" | "batched":
            source = sl.from_generator(workload.generator(), SHARDS, batched=workload.storage == "batched")
        case "mix":
            halves = range(SHARDS // 2), range(SHARDS // 2, SHARDS)
            source = sl.mix([sl.from_generator(workload.generator(), list(half)) for half in halves])
        case "sequence":
            order = (
                np.random.default_rng(0).permutation(workload.count).tolist() if workload.sampler else None
            )
            source = sl.from_sequence(Sequence(workload.sample, workload.count), sampler=order)
        case "arrays":
            columns = storage.columns(workload)
            source = sl.from_arrays(
                {name: column[: workload.count].copy() for name, column in columns.items()}
            )
        case "chunks" | "zstd":
            source = sl.from_chunks(storage.chunk_folder(workload))
    if workload.filter:
        source = source.filter(workload.filter)
    return source.map(workload.map) if workload.map else source


def _options(workload):
    plain = "batch_size", "shuffle", "collate", "map_batch", "reuse", "ordered"
    options = {name: getattr(workload, name) for name in plain}
    if workload.bucketed:
        options["buckets"] = sl.Buckets("x", edges=workload.edges, max_tokens=workload.max_tokens)
    elif workload.pad:
        options["pad"] = {"x": sl.Ragged if workload.pad == "list" else sl.Pad(mask="mask")}
    if workload.ranks > 1:
        options["partition"] = (0, workload.ranks)
    if workload.epochs_per_pass > 1:
        options["batches_per_epoch"] = workload.count // workload.batch_size // workload.epochs_per_pass
    return {"num_workers": WORKERS, **options}
