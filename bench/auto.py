"""num_workers="auto" beside fixed counts, the cost of an idle loader, and the cost of statistics."""

import itertools
import math
import statistics
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shmloader as sl
from bench import report, runner, samples
from bench.processes import cpu_seconds, in_fresh_process
from shmloader.runtime.limits import cores

BATCH_SIZE = 8
SHARDS = 16
WAIT = 0.02
DEADLINE = 10.0
"""By then "auto" must have 90% of the best fixed count's rate."""
TIMED = 2.0


def compute(sample):
    sum(number * number for number in range(40_000))
    return sample


def wait(sample):
    time.sleep(WAIT)
    return sample


@dataclass(frozen=True)
class Case:
    work: object
    fixed: tuple
    """The counts to beat."""
    in_shards: bool = False
    step: float = 0.0
    before: object = None
    """The work of the first 10 s, after which the timing begins anew."""

    def source(self, change_at):
        def work(sample):
            return (self.work if time.monotonic() >= change_at else self.before)(sample)

        if self.in_shards:
            return sl.from_generator(lambda shard: map(work, itertools.count(shard, SHARDS)), shards=SHARDS)
        return sl.from_sequence(range(10**8)).map(work)


FEW = tuple(sorted({1, cores(), cores() + 1, 2 * cores()}))
MANY = (16, 32, 64, 128)
CASES = {
    "map-computes": Case(compute, FEW),
    "map-waits": Case(wait, MANY),
    "shards-compute": Case(compute, (*FEW, SHARDS), in_shards=True),
    "shards-wait": Case(wait, (8, SHARDS, 32), in_shards=True),
    "slow-caller": Case(wait, (3, 4, 5, 8), step=0.045),
    "map-computes-then-waits": Case(wait, MANY, before=compute),
    "map-waits-then-computes": Case(compute, FEW, before=wait),
}


def run(case, workers):
    """The rate over the last 2 s, and the worker counts along the way."""
    lead_in = DEADLINE if case.before and workers == "auto" else 0.0
    start, arrivals, counts = time.monotonic() + lead_in, [], []
    end = start + (DEADLINE if workers == "auto" else TIMED + 1 + workers / 50)
    with sl.Loader(case.source(start), batch_size=BATCH_SIZE, num_workers=workers) as loader:
        for _ in loader:
            if (now := time.monotonic()) > end:
                break
            arrivals.append(now)
            if now >= start + len(counts) / 2:
                counts.append(loader.num_workers)
            if case.step:
                time.sleep(case.step)
    timed = [arrival for arrival in arrivals if arrival > end - TIMED]
    return {"rate": BATCH_SIZE * (len(timed) - 1) / (timed[-1] - timed[0]), "counts": counts}


def race(name, args):
    case, rounds = CASES[name], {}
    for _ in range(args.rounds):
        with runner.locked(args.lock):
            for workers in (*case.fixed, "auto"):
                rounds.setdefault(workers, []).append(in_fresh_process(run, case, workers))
    rates = {workers: statistics.median(each["rate"] for each in runs) for workers, runs in rounds.items()}
    print(name, *(f"{workers}: {rate:,.0f}" for workers, rate in rates.items()), sep="   ", file=sys.stderr)
    best = max(case.fixed, key=rates.get)
    need = math.ceil(BATCH_SIZE * WAIT / case.step) if case.step else math.inf
    ends = [each["counts"][-1] for each in rounds["auto"]]
    passed = rates["auto"] >= 0.9 * rates[best] and max(ends) <= need + 1
    path = " ".join(str(count) for count, _ in itertools.groupby(rounds["auto"][-1]["counts"]))
    row = [
        name,
        best,
        f"{rates[best]:,.0f}",
        f"{rates['auto']:,.0f}",
        f"{rates['auto'] / rates[best]:.0%}",
        path,
    ]
    return {"rounds": rounds, "row": [*row, report.verdict(passed)]}


def _blocks(shard):
    yield from range(shard, shard + 10)
    threading.Event().wait()


def idle_cpu(is_blocked):
    """The share of a core that all processes use, with full queues or with a caller that waits in vain."""
    source = sl.from_generator(_blocks if is_blocked else itertools.count, shards=2)
    with sl.Loader(source, batch_size=4) as loader:
        batches = iter(loader)
        next(batches)
        if is_blocked:
            threading.Thread(target=_drain, args=(batches,), daemon=True).start()
        time.sleep(2)
        before, caller, started = cpu_seconds(), time.process_time(), time.monotonic()
        time.sleep(4)
        caller = time.process_time() - caller  # without the cost of listing the processes
        spent = sum(total - before[role] for role, total in cpu_seconds().items() if role != "caller")
        return (spent + caller) / (time.monotonic() - started)


def _drain(batches):
    try:
        list(batches)
    except sl.LoaderError:
        return  # it was closed


def statistics_cost(folder):
    """On the fastest workload: the CPU time of the measuring, as a share of the time that the batches take.

    A difference of two rates could not show 2% through the noise, so the parts are timed by themselves, and
    multiplied by how often they ran. All of it is counted as if nothing else could run meanwhile.
    """
    with sl.Loader(folder, batch_size=256, shuffle=True) as loader:
        started, batches = time.monotonic(), loader.forever()
        while (seconds := time.monotonic() - started) < 4:
            for _ in itertools.islice(batches, 256):
                pass
        tasks = sum(tally.tasks for tally in loader._cursor.feed.ask().stages.values())
        rate = loader.stats().samples / seconds
        time.sleep(0.5)
        call = _seconds_of(loader.stats, 200)
    return {"rate": rate, "always": tasks * _seconds_per_task() / seconds, "call": call}


def _seconds_per_task():
    """The worker's stopwatch, and the plan's tally and gauge over the events of one task."""
    from shmloader.plan.context import Context
    from shmloader.plan.gauge import Gauge
    from shmloader.plan.governor import Governor
    from shmloader.plan.orders import Result
    from shmloader.plan.outline import Outline
    from shmloader.plan.pace import ASSEMBLY
    from shmloader.plan.settings import Settings, Shape
    from shmloader.work.stopwatch import Stopwatch

    context, stopwatch, rows = Context(Settings(Shape())), Stopwatch(), [256] * 128
    gauge, result = Gauge(context, Outline(0)), Result(consumed=1, step_seconds=(1.0, 0.0, 0.0))
    governor = Governor(context, Outline(0), gauge)
    context.scheduler.dispatch(0.0)
    context.scheduler.joined(0)

    def task():
        stopwatch.start()
        stopwatch.stop(result)
        context.paces[ASSEMBLY].note(result, False, False)
        for _ in range(3):
            gauge.advance(time.monotonic())
            governor.step()
        gauge.delivered(rows)
        gauge.taken(len(rows), 0.0)

    return _seconds_of(task, 5000)


def _seconds_of(function, times):
    started = time.perf_counter()
    for _ in range(times):
        function()
    return (time.perf_counter() - started) / times


def overheads(args):
    with tempfile.TemporaryDirectory() as folder, runner.locked(args.lock):
        ids = np.arange(1 << 20)
        with sl.ChunkWriter(Path(folder, "rows.msgpack")) as writer:
            writer.write_batch({"id": ids, "x": samples.ROWS[ids % samples.PERIOD]})
        cost = in_fresh_process(statistics_cost, folder)
        full, blocked = (in_fresh_process(idle_cpu, is_blocked) for is_blocked in (False, True))
    return [
        [name, f"{share:.2%}", f"{limit:.0%}", report.verdict(share < limit)]
        for name, share, limit in [
            ("A full loader, of a core", full, 0.01),
            ("A blocked loader, of a core", blocked, 0.01),
            (f"Measuring, at {cost['rate']:,.0f} samples/s", cost["always"], 0.02),
            ("The same, and stats() once a second", cost["always"] + cost["call"], 0.02),
        ]
    ]


def main():
    parser = runner.base_parser(__doc__, [*CASES, "overheads"])
    args = parser.parse_args()
    names = runner.select(parser, args.workloads, [*CASES, "overheads"])
    results = {name: race(name, args) for name in names if name in CASES}
    header = ["Work", "Best fixed count", "Its samples/s", '"auto" by 10 s', "Ratio", "Its counts", "Result"]
    sections = [report.table(header, [result["row"] for result in results.values()])] if results else []
    if "overheads" in names:
        results["overheads"] = overheads(args)
        sections.append(report.table(["Cost", "Measured", "Under", "Result"], results["overheads"]))
    report.write(args.out, "auto", results, sections)
    return int(any(report.verdict(False) in section for section in sections))


if __name__ == "__main__":
    raise SystemExit(main())
