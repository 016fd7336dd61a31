"""What matters beside the rate: starting, the gap between epochs, memory, idling, shuffling and padding."""

import statistics
import time
from functools import partial
from itertools import islice

import numpy as np

import shmloader as sl
from bench import headline, report, runner, samples, storage
from bench.contenders import OURS
from bench.contenders.ours import make_loader
from bench.measure import measure
from bench.processes import Failed, cpu_seconds, in_fresh_process, memory_bytes
from bench.workload import SHARDS, WORKERS, Workload

HEADLINE = {workload.name: workload for workload in headline.WORKLOADS}
PLAIN = Workload("plain", samples.row, batch_size=256, shuffle=False)
SORTED = partial(samples.vector, 1000)  # Its label is the tenth of the data that its id lies in.
LABELS = 10
FLAT = 1.1


def median_of(rounds, function, *args):
    return np.median([in_fresh_process(function, *args) for _ in range(rounds)], axis=0).tolist()


def first_batch(rounds):
    pairs = [(in_fresh_process(_our_start), in_fresh_process(_pytorch_start)) for _ in range(rounds)]
    ours, theirs = np.median(pairs, axis=0).tolist()
    yield "First batch, s", ours, min(0.5, theirs), f"PyTorch under spawn: {theirs:.2f}"


def _our_start():
    start = time.perf_counter()
    with make_loader(PLAIN) as loader:
        next(iter(loader))
        return time.perf_counter() - start


def _pytorch_start():
    from torch.utils.data import DataLoader

    from bench.contenders.pytorch import ShuffledSamples

    start = time.perf_counter()
    loader = DataLoader(ShuffledSamples(PLAIN), 256, num_workers=WORKERS, multiprocessing_context="spawn")
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - start


def epoch_gap(rounds):
    for workload, step in [
        (Workload("generator rows", **headline.ROWS, windows=2), 0.001),
        (Workload("generator images", **headline.IMAGES, windows=2), 0.005),
        (Workload("chunk files", SORTED, "chunks", windows=1, batch_size=256), 0.001),
    ]:
        gap, usual, slow = median_of(rounds, _waits, workload, step)
        note = f"the limit is the 99th percentile of the other waits, whose median is {usual:.0f}"
        yield f"Wait for an epoch's first batch, {workload.name}, µs", gap, slow, note


def _waits(workload, step):
    gaps, others = [], []
    with make_loader(workload) as loader:
        asked = time.perf_counter()
        for epoch in range(6):
            for index, _ in enumerate(loader):
                if epoch:
                    (others if index else gaps).append((time.perf_counter() - asked) * 1e6)
                time.sleep(step)
                asked = time.perf_counter()
    return statistics.median(gaps), *np.percentile(others, [50, 99])


def memory(rounds):
    for workload in [
        Workload("generator tokens, fewer than the queues hold", **headline.TOKENS, windows=4),
        Workload("generator tokens", **headline.TOKENS, windows=32),
        Workload("generator images", **headline.IMAGES, windows=2),
        Workload("chunk files", SORTED, "chunks", windows=1, batch_size=256),
    ]:
        peaks, used = in_fresh_process(_peaks, workload, 10)
        large_peaks, large_used = in_fresh_process(_peaks, workload.resized(10 * workload.count), 1)
        early, late, large = max(peaks[:3]), max(peaks), large_peaks[0]
        note = f"{early / 2**20:.0f} MiB over all processes in the first three epochs"
        yield f"Memory growth over ten epochs, {workload.name}", late / early, FLAT, note
        yield f"Memory growth with ten times the data, {workload.name}", large / late, FLAT, ""
        yield f"Shared memory over `memory`, {workload.name}", max(used, large_used), 1, ""


def _peaks(workload, epochs):
    """Each epoch's peak memory, and the largest share of the ring's limit that was used."""
    peaks, used = [0] * epochs, 0
    stride = workload.count // workload.batch_size // 5
    with make_loader(workload) as loader:
        for epoch in range(epochs):
            for _ in islice(loader, 0, None, stride):
                stats = loader.stats()
                peaks[epoch] = max(peaks[epoch], memory_bytes())
                used = max(used, stats.memory / stats.memory_limit)
    return peaks, used


def idle(rounds):
    yield "CPU with full queues, % of a core", in_fresh_process(_behind_idle_caller), 1, ""
    yield "CPU while the source blocks, % of a core", in_fresh_process(_behind_blocked_source), 1, ""


def _behind_idle_caller():
    with make_loader(HEADLINE["generator-rows"]) as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(1.5)
        return _cpu_percent(lambda: time.sleep(2))


def _behind_blocked_source():
    def stall(shard):
        yield samples.row(shard)
        time.sleep(3)
        yield samples.row(shard)

    with sl.Loader(sl.from_generator(stall, WORKERS), batch_size=WORKERS, num_workers=WORKERS) as loader:
        batches = iter(loader)
        next(batches)
        return _cpu_percent(lambda: next(batches))


def _cpu_percent(wait):
    before, start, own = cpu_seconds(), time.perf_counter(), time.process_time()
    wait()
    own, elapsed, after = time.process_time() - own, time.perf_counter() - start, cpu_seconds()
    if elapsed < 1:
        raise RuntimeError("The loader did not wait, so there was nothing to measure.")
    return 100 * (own + sum(after[role] - before[role] for role in ("coordinator", "workers"))) / elapsed


def coordinator(rounds):
    for workload in HEADLINE.values():
        if workload.storage == "generator":
            share = median_of(rounds, _coordinator_percent, workload)
            yield f"Coordinator's CPU, {workload.name}, % of the workers'", share, 3, ""


def _coordinator_percent(workload):
    result = measure(OURS, workload, seconds=0.8, check=False)
    return 100 * result["coordinator_us"] / result["workers_us"]


def entropy(rounds):
    for windows in 1, 10:
        for transform in None, samples.double:
            workload = Workload("sorted", SORTED, "chunks", windows, batch_size=256, map=transform)
            storage.prepare(workload, for_shmloader=True)
            name = f"Label entropy lost, {windows} x the window, {'with' if transform else 'no'} map, %"
            yield name, in_fresh_process(_entropy_lost, workload), 10, "against a full shuffle"


def _entropy_lost(workload):
    def mean_entropy(id_batches):
        shares = [
            np.unique(ids * LABELS // workload.count, return_counts=True)[1] / len(ids) for ids in id_batches
        ]
        return np.mean([-(share * np.log(share)).sum() for share in shares])

    with make_loader(workload) as loader:
        ours = mean_entropy(batch["id"] for batch in loader)
    full = mean_entropy(np.random.default_rng(0).permutation(workload.count).reshape(-1, workload.batch_size))
    return float(100 * (1 - ours / full))


def padding(rounds):
    default, fixed, none = in_fresh_process(_padding_percent)
    yield "Padding with default buckets, %", default, 2, f"fixed buckets: {fixed:.1f}; none: {none:.1f}"


def _padding_percent():
    lengths = np.random.RandomState(100).randint(1, 100, 1000)

    def read(shard):
        for length in lengths[shard::SHARDS]:
            yield {"x": np.ones(length, np.int32)}

    def wasted(**options):
        source = sl.from_generator(read, SHARDS)
        with sl.Loader(source, batch_size=8, shuffle=True, num_workers=WORKERS, **options) as loader:
            return float(100 * (1 - lengths.sum() / sum(batch["x"].size for batch in loader)))

    return wasted(buckets=sl.Buckets("x")), wasted(buckets=sl.Buckets("x", scheme="constant")), wasted(pad=0)


# Each takes the number of rounds, which only timings need, and yields (measure, value, limit, note).
MEASURES = {f.__name__: f for f in (first_batch, epoch_gap, memory, idle, coordinator, entropy, padding)}


def main():
    parser = runner.base_parser(__doc__, MEASURES)
    args = parser.parse_args()
    results, errors = [], []
    for name in runner.select(parser, args.workloads, MEASURES):
        with runner.locked(args.lock):
            try:
                for row in MEASURES[name](args.rounds):
                    results.append(dict(zip(("measure", "value", "limit", "note"), row, strict=True)))
            except Failed as error:
                errors.append(f"- **{name} failed**: {error}")
    rows = [
        [
            r["measure"],
            f"{r['value']:,.2f}",
            f"{r['limit']:,.2f}",
            report.verdict(r["value"] <= r["limit"]),
            r["note"],
        ]
        for r in results
    ]
    table = report.table(["Measure", "shmloader", "At most", "Result", "Note"], rows)
    report.write(args.out, "also", results, [table, "\n".join(errors)])
    return 1 if errors else 0


if __name__ == "__main__":
    raise SystemExit(main())
