"""Kill workers and resume at random: the batches must be a clean run's, in flat memory.

Run it as `python -m bench.soak`. It also times a kill, and a resume early and late in an epoch.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import xxhash

import shmloader as sl
from bench.processes import memory_bytes
from bench.runner import locked

SHARDS, PER_SHARD = 4, 2000
BATCHES_PER_KILL = 12
"""More than the window and both queues hold, so that the work makes progress between two kills."""
FLAT = 1.1
"""The most that memory may grow from the run's second quarter to its last."""


def read(shard):
    for i in range(PER_SHARD):
        yield {"id": shard * PER_SHARD + i, "x": np.random.random(64).astype(np.float32)}


def augment(sample):
    return {**sample, "x": sample["x"] + sl.rng().random(dtype=np.float32)}


def open_loader():
    source = sl.from_generator(read, SHARDS).map(augment)
    return sl.Loader(
        source, batch_size=32, shuffle=128, num_workers=2, prefetch_samples=128, prefetch_batches=2
    )


def workers():
    """Of the coordinator's children, only workers lead a process group."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(process.pid) == process.pid != os.getsid(process.pid):
                found += [process.pid] * (process.status() != psutil.STATUS_ZOMBIE)
    return sorted(found)


def kill_a_worker(rng):
    while not (running := workers()):
        time.sleep(0.001)
    os.kill(rng.choice(running), signal.SIGKILL)


def run(batches, kill_at=(), resume_at=(), rng=None):
    """The digest of so many batches, the restarts, and the memory at regular times."""
    digest, loader, memory, restarts = xxhash.xxh3_128(), open_loader(), [], 0
    stream = loader.forever()
    for number in range(batches):
        if number in resume_at:
            state = json.dumps(loader.state_dict())
            restarts += loader.stats().restarts
            loader.close()
            loader = open_loader()
            loader.load_state_dict(json.loads(state))
            stream = loader.forever()
        batch = next(stream)
        digest.update(batch["id"].tobytes() + batch["x"].tobytes())
        if number % (5 * BATCHES_PER_KILL) == 0:
            with contextlib.suppress(OSError):  # a killed worker may be going just now
                memory.append(memory_bytes())
        if number in kill_at:
            kill_a_worker(rng)
    restarts += loader.stats().restarts
    loader.close()
    return digest.hexdigest(), restarts, memory


def soak(kills, resumes, seed):
    """The resumes come in the first half, so that the second shows the memory of one long-lived loader."""
    rng, batches = random.Random(seed), (kills + 1) * BATCHES_PER_KILL
    kill_at = {i * BATCHES_PER_KILL + rng.randrange(BATCHES_PER_KILL // 4) for i in range(kills)}
    resume_at = set(rng.sample(range(1, batches // 2), resumes))
    clean = run(batches)[0]
    digest, restarts, memory = run(batches, kill_at, resume_at, rng)
    return {
        "batches": batches,
        "kills": kills,
        "restarts seen": restarts,
        "resumes": resumes,
        "same digest": digest == clean,
        "MiB in each quarter": [round(np.median(part) / 2**20, 1) for part in np.array_split(memory, 4)],
    }


def seconds_lost_per_kill(rounds, seed, kills=25):
    """From runs with and without kills. It includes replaying the open shards, half way on average."""
    rng, lost = random.Random(seed), []

    def timed(stream, harm):
        started = time.perf_counter()
        for _ in range(kills):
            harm()
            sum(1 for _ in islice(stream, BATCHES_PER_KILL))
        return time.perf_counter() - started

    with open_loader() as loader:
        next(stream := loader.forever())
        for _ in range(rounds):
            clean = timed(stream, workers)
            lost.append((timed(stream, lambda: kill_a_worker(rng)) - clean) / kills)
    return statistics.median(lost)


def seconds_to_resume(source, count, rounds):
    """From a new loader to its first batch, at 1% and at 99% of an epoch."""
    options = {"batch_size": 256, "shuffle": 8192, "num_workers": 2}
    marks = {count // 256 * percent // 100: f"{percent}%" for percent in (1, 99)}
    with sl.Loader(source, **options) as loader:
        states = {marks[i]: loader.state_dict() for i, _ in enumerate(loader) if i in marks}

    def resume(state):
        started, loader = time.perf_counter(), sl.Loader(source, **options)
        loader.load_state_dict(state)
        with loader:
            next(iter(loader))
            return time.perf_counter() - started

    return {
        at: round(statistics.median(resume(state) for _ in range(rounds)), 3) for at, state in states.items()
    }


def timings(rounds, seed, count=1_000_000):
    rows = np.random.default_rng(seed).random((count, 16), np.float32)
    results = {"ms lost per kill": round(1000 * seconds_lost_per_kill(rounds, seed), 1)}
    with tempfile.TemporaryDirectory() as folder:
        with sl.ChunkWriter(path := Path(folder, "rows.msgpack")) as writer:
            writer.write_batch({"x": rows})
        sources = {
            "arrays": sl.from_arrays(rows),
            "a sequence": sl.from_sequence(range(count)),
            "chunks": sl.from_chunks(path),
            "a generator": sl.from_generator(lambda shard: rows[shard::SHARDS], SHARDS),
        }
        for name, source in sources.items():
            results[f"seconds to resume {name}"] = seconds_to_resume(source, count, rounds)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["soak", "timings"])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--resumes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lock", type=Path, help="a file to flock during the timings, on a shared machine")
    args, results = parser.parse_args(), {}
    if args.only != "soak":
        with locked(args.lock):
            results |= timings(args.rounds, args.seed)
    if args.only != "timings":
        results |= soak(args.kills, args.resumes, args.seed)
        _, second, _, last = results["MiB in each quarter"]
        results["flat memory"] = bool(last <= FLAT * second)
    for name, value in results.items():
        print(f"{name:<32}{json.dumps(value)}")
    return not (results.get("same digest", True) and results.get("flat memory", True))


if __name__ == "__main__":
    raise SystemExit(main())
