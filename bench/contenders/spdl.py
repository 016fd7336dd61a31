"""SPDL, with threads and with subprocesses that write into pools of shared-memory segments."""

from collections import deque
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.shared_memory import SharedMemory

from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, iterate_in_subprocess
from spdl.pipeline._arena import _pool
from spdl.pipeline._iter_utils import _subprocess

from bench import by_hand
from bench.contenders import queue_depth
from bench.workload import WORKERS

SEGMENT_BYTES = 64 << 20  # Only the pages that a batch touches take memory.


def _join_briefly(process):
    process.join(0.1)
    process.kill()
    process.join()


# Both change only the teardown. SPDL waits 3 s for each worker whose pipe is full, and unregisters each
# segment twice, for which the resource tracker prints a traceback.
_subprocess._join = _join_briefly
_pool._attach = SharedMemory


@contextmanager
def threads(workload, endless):
    running = True

    def read(worker):
        for batch in by_hand.batches(workload, worker, WORKERS, endless):
            if not running:
                return
            yield batch

    builder = PipelineBuilder().add_source(range(WORKERS)).pipe(read, concurrency=WORKERS)
    builder.add_sink(WORKERS * queue_depth(workload))
    pipeline = builder.build(num_threads=WORKERS, use_thread_output_queue=True)
    with pipeline.auto_stop():
        batches = iter(pipeline)
        yield batches
        running = False  # Stopping a pipeline that has not ended takes seconds.
        deque(batches, maxlen=0)


@contextmanager
def pool(workload, endless):
    depth = queue_depth(workload)
    workers = [
        iterate_in_subprocess(
            partial(by_hand.batches, workload, worker, WORKERS, endless),
            buffer_size=depth,
            arena=SharedMemorySegmentPool(SEGMENT_BYTES, depth + 2),
        )
        for worker in range(WORKERS)
    ]
    with closing(_in_turn(workers)) as batches:
        yield batches


def _in_turn(workers):
    waiting = deque(map(iter, workers))
    while waiting:
        worker = waiting.popleft()
        if (batch := next(worker, None)) is not None:
            waiting.append(worker)
            yield batch
