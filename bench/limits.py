"""The rate that no loader with these workers could pass."""

import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from bench.by_hand import Share
from bench.workload import WINDOW_BYTES, WORKERS

CORES = min(WORKERS, len(os.sched_getaffinity(0)))


def physical_limit(workload):
    rates = {"one copy": _copy_bandwidth() / workload.sample_bytes}
    if workload.storage != "chunks":
        rates["the user's code"] = CORES * _own_rate(workload)
    bound = min(rates, key=rates.get)
    return {"rate": rates[bound], "bound": bound}


def _own_rate(workload):
    def rate(count):
        samples = islice(Share(workload, 0, 1).samples(), count)
        start = time.perf_counter()
        deque(samples, maxlen=0)
        return count / (time.perf_counter() - start)

    count = min(workload.count, int(rate(16) / 4) + 128)
    return max(rate(count) for _ in range(3))


def _copy_bandwidth():
    """Bytes a second from main memory into reused slots, on all the cores at once."""
    sources = np.ones((CORES, WINDOW_BYTES >> 22, 1 << 22), np.uint8)

    def copy(pieces):
        slot = np.empty_like(pieces[0])
        for piece in pieces:
            np.copyto(slot, piece)

    def rate():
        start = time.perf_counter()
        list(pool.map(copy, sources))
        return sources.nbytes / (time.perf_counter() - start)

    with ThreadPoolExecutor(CORES) as pool:
        return max(rate() for _ in range(5))
