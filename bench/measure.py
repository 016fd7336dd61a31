"""Times one contender on one workload, in this process."""

import time

from bench.check import check_pass
from bench.contenders import OURS, open_batches
from bench.processes import cpu_seconds, page_faults
from bench.workload import WORKERS

STEADY_FAULTS = 10_000  # A second.
LONGEST_WARM_UP = 2.5


def measure(contender, workload, seconds, check):
    result = _steady_state(contender, workload, seconds)
    if check:
        if contender != OURS:  # A slow peer would take minutes over the whole epoch.
            workload = workload.resized(min(workload.count, result["rate"] * seconds / 4))
        with open_batches(contender, workload, endless=False) as batches:
            check_pass(workload, batches)
        result["checked_samples"] = workload.delivered
    return result


def _steady_state(contender, workload, seconds):
    period = _period(contender, workload)
    with open_batches(contender, workload, endless=True) as batches:
        next(batches)
        warm_up = _warm_up(batches, workload, period)
        cpu = cpu_seconds if contender == OURS else lambda: {"caller": time.process_time()}
        before, caller_before = cpu(), time.process_time()
        samples, count, elapsed = _take(batches, workload, period, seconds)
        caller = time.process_time() - caller_before  # Without the cost of listing the processes.
        spent = {role: total - before[role] for role, total in cpu().items()} | {"caller": caller}
        result = {f"{role}_us": total / count * 1e6 for role, total in spent.items()}
        if contender == OURS:
            stats = batches.loader.stats()
            result |= {"memory": stats.memory, "memory_limit": stats.memory_limit}
    return {"rate": samples / elapsed, "seconds": elapsed, "warm_up": warm_up, **result}


def _warm_up(batches, workload, period):
    """The seconds until the contender stops touching new memory, which one that never does gets a few of."""
    spent = 0.0
    while spent < LONGEST_WARM_UP:
        before = page_faults()
        spent += (elapsed := _take(batches, workload, period, 0.2)[2])
        if page_faults() - before < STEADY_FAULTS * elapsed:
            break
    return spent


def _period(contender, workload):
    """Batches come in bursts, so a timing must span whole periods of this many samples.

    For shmloader that is an epoch. The peers have no pause between epochs, so a window will do.
    """
    if contender == OURS:
        return workload.delivered
    if workload.shuffle and workload.storage in ("generator", "mix", "batched", "zstd"):
        return min(workload.window * workload.reuse, workload.delivered)
    return (workload.batch_size or 1) * WORKERS


def _take(batches, workload, period, seconds):
    field, single = workload.id_field, workload.batch_size is None and not workload.max_tokens
    samples, mark, start = 0, period, time.perf_counter()
    for count, batch in enumerate(batches, 1):
        samples += 1 if single else batch[field].shape[0]
        if samples >= mark:
            if (elapsed := time.perf_counter() - start) >= seconds:
                return samples, count, elapsed
            mark += period
    raise RuntimeError("The endless stream ended.")
