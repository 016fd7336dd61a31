"""Grain's `mp_prefetch` over NumPy batching, which is several times faster than its per-sample stages."""

from contextlib import closing

import grain
from grain._src.python.dataset.transformations import process_prefetch

from bench import by_hand
from bench.contenders import queue_depth
from bench.workload import WORKERS

# Closing waits this long for each worker whose pipe is full, and the default is 25 s.
process_prefetch._PROCESS_KILL_TIMEOUT_S = 0.1


def prefetched(workload, endless):
    # Grain makes a new segment for each array, so small ones are faster pickled.
    options = grain.experimental.DatasetOptions(min_shm_size=1 << 20)
    dataset = grain.experimental.WithOptionsIterDataset(Batches(workload, endless), options)
    processes = grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=queue_depth(workload))
    return closing(iter(dataset.mp_prefetch(processes)))


class Batches(grain.IterDataset):
    def __init__(self, workload, endless):
        super().__init__()
        self.workload, self.endless, self.worker = workload, endless, 0

    def set_slice(self, share, sequential_slice=False):
        self.worker = share.start

    def __iter__(self):
        return BatchIterator(by_hand.batches(self.workload, self.worker, WORKERS, self.endless))


class BatchIterator(grain.DatasetIterator):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __next__(self):
        return next(self.batches)

    def get_state(self):
        return {}

    def set_state(self, state):
        raise NotImplementedError("The benchmark never resumes.")
