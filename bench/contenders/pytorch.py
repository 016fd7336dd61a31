"""PyTorch's DataLoader, as its documentation shows it and tuned."""

from contextlib import nullcontext
from itertools import chain, repeat

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_convert, get_worker_info

from bench import by_hand, storage
from bench.contenders import queue_depth
from bench.workload import WORKERS


def documented(workload, endless):
    """A dataset of single samples, which the DataLoader collates into tensors."""
    options = {"num_workers": WORKERS, "collate_fn": _pad if workload.pad else None}
    if workload.storage == "generator":
        loader = DataLoader(ShuffledSamples(workload), workload.batch_size, **options)
    elif workload.storage == "sequence":
        loader = DataLoader(MappedSamples(workload), workload.batch_size, shuffle=True, **options)
    else:
        dataset = StoredSamples(workload)
        rows = [rows.tolist() for rows in by_hand.Share(workload, 0, 1).row_lists()]
        loader = DataLoader(dataset, batch_sampler=rows, **options)
    return nullcontext(chain.from_iterable(repeat(loader)) if endless else iter(loader))


def tensors(workload, endless):
    return nullcontext(_tuned(workload, endless, default_convert))


def pickled(workload, endless):
    batches = _tuned(workload, endless, lambda batch: batch)
    return nullcontext(map(_to_tensors, batches) if workload.tensors else batches)


def _tuned(workload, endless, convert):
    by_hand.keep_freed_memory(workload)  # The caller allocates too, as it unpickles.
    loader = DataLoader(
        Batches(workload, endless),
        batch_size=None,
        collate_fn=convert,
        num_workers=WORKERS,
        persistent_workers=True,
        prefetch_factor=queue_depth(workload),
    )
    return iter(loader)


class Batches(IterableDataset):
    def __init__(self, workload, endless):
        self.workload, self.endless = workload, endless

    def __iter__(self):
        return by_hand.batches(self.workload, get_worker_info().id, WORKERS, self.endless)


class ShuffledSamples(IterableDataset):
    def __init__(self, workload):
        self.workload = workload

    def __iter__(self):
        worker = get_worker_info()
        return chain.from_iterable(
            by_hand.Share(self.workload, worker.id, WORKERS, worker.seed).sample_lists()
        )


class MappedSamples(Dataset):
    def __init__(self, workload):
        self.workload = workload

    def __len__(self):
        return self.workload.count

    def __getitem__(self, i):
        return self.workload.map(self.workload.sample(i))


class StoredSamples(Dataset):
    def __init__(self, workload):
        self.columns = storage.columns(workload)
        self.offsets = self.columns.get("offsets")

    def __getitem__(self, i):
        where = i if self.offsets is None else slice(self.offsets[i], self.offsets[i + 1])
        return {"id": int(self.columns["id"][i]), "x": self.columns["x"][where]}


def _pad(samples):
    rows = [torch.from_numpy(sample["x"]) for sample in samples]
    return {
        "id": torch.tensor([sample["id"] for sample in samples]),
        "x": pad_sequence(rows, batch_first=True),
    }


def _to_tensors(batch):
    return {name: torch.from_numpy(array) for name, array in batch.items()}
