"""The contenders. Each is a context manager `(workload, endless)` that gives an iterator of batches."""

from pkgutil import resolve_name

OURS = "shmloader"
LOOP = "loop"
CONTENDERS = {
    OURS: "bench.contenders.ours:batches",
    "torch-documented": "bench.contenders.pytorch:documented",
    "torch-tensors": "bench.contenders.pytorch:tensors",
    "torch-pickled": "bench.contenders.pytorch:pickled",
    "grain": "bench.contenders.grain:prefetched",
    "spdl-threads": "bench.contenders.spdl:threads",
    "spdl-pool": "bench.contenders.spdl:pool",
    LOOP: "bench.contenders.loop:batches",
}
PEERS = [name for name in CONTENDERS if name not in (OURS, LOOP)]


def open_batches(contender, workload, endless):
    return resolve_name(CONTENDERS[contender])(workload, endless)


def queue_depth(workload):
    """Batches that each of a peer's workers may run ahead. Large ones are faster from a short queue."""
    return 64 if workload.batch_bytes < 1 << 20 else 2
