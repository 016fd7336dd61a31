"""The command line that the benchmarks share, and the alternating rounds."""

import argparse
import fcntl
import multiprocessing
import statistics
import sys
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from bench import storage
from bench.contenders import CONTENDERS, LOOP, OURS, PEERS
from bench.measure import measure
from bench.processes import Failed, in_fresh_process

FINAL_SHARE = 0.8


def base_parser(description, names):
    parser = argparse.ArgumentParser(description=description, epilog="Workloads: " + ", ".join(names))
    parser.add_argument("-w", "--workloads", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("-o", "--out", type=Path, default=Path("build/bench"), help="folder for the reports")
    parser.add_argument("--lock", type=Path, help="a file to flock during each workload, on a shared machine")
    return parser


def select(parser, patterns, names):
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"no workload matches {pattern!r}; --help lists them")
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


@contextmanager
def locked(path):
    if path is None:
        yield
        return
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def parse(description, workloads, seconds, finals):
    """The options, and the workloads that they select."""
    by_name = {workload.name: workload for workload in workloads}
    parser = base_parser(description, by_name)
    parser.add_argument("-c", "--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument(
        "--finals", type=int, default=finals, help="more rounds for ours and the closest peers"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of each epoch")
    parser.add_argument("--seconds", type=float, default=seconds, help="the least length of one timing")
    parser.add_argument("--no-check", dest="check", action="store_false")
    parser.add_argument("--fresh", action="store_true", help="write the workloads' cached files again")
    parser.add_argument("--here", action="store_true", help="measure in this process, for a profiler")
    args = parser.parse_args()
    chosen = [by_name[name] for name in select(parser, args.workloads, by_name)]
    return args, [workload.resized(workload.count * args.scale) for workload in chosen]


def race(workloads, args, limit=None):
    """For each workload: its floor, its physical limit, and each contender's rounds and their medians."""
    entrants = {w: args.contenders or ([OURS, *w.peers] if w.peers else list(CONTENDERS)) for w in workloads}
    # Importing a peer takes longer than timing it, so their fresh processes fork from one that has done so.
    modules = {
        CONTENDERS[name].partition(":")[0] for names in entrants.values() for name in names if name in PEERS
    }
    multiprocessing.set_forkserver_preload(sorted(modules))
    if args.fresh:
        for workload in workloads:
            storage.forget(workload)
    results = {}
    for workload, names in entrants.items():
        with locked(args.lock):
            results[workload.name] = {
                "samples": workload.count,
                "window": workload.window,
                "floor": workload.floor,
                "contenders": _rounds(workload, names, args),
                "limit": limit and in_fresh_process(limit, workload),
            }
    return results


def _rounds(workload, names, args):
    results = {name: {"rounds": []} for name in names}
    for number in range(args.rounds + args.finals):
        if number == args.rounds:
            names = _finalists(results)
        for name in names[:: -1 if number % 2 else 1]:
            if "error" not in results[name]:
                try:
                    results[name]["rounds"].append(_once(workload, name, args, first=number == 0))
                except Failed as error:
                    results[name]["error"] = str(error)
    for name, result in results.items():
        if "error" not in result:
            rounds = result["rounds"]
            result |= {key: statistics.median(r[key] for r in rounds if key in r) for key in rounds[0]}
        outcome = result.get("error") or "  ".join(f"{r['rate']:>12,.0f}" for r in result["rounds"])
        print(f"{workload.name:<26}{name:<18}{outcome}", file=sys.stderr)
    return results


def _finalists(results):
    """Ours, and any peer whose best round came near the best peer's median."""
    rates = {
        name: [r["rate"] for r in result["rounds"]] for name, result in results.items() if result["rounds"]
    }
    bar = max((statistics.median(rates[name]) for name in rates if name in PEERS), default=0)
    return [
        name for name in rates if name == OURS or (name in PEERS and max(rates[name]) >= FINAL_SHARE * bar)
    ]


def _once(workload, name, args, first):
    task = name, workload, args.seconds, first and args.check
    if first and workload.storage in ("arrays", "chunks", "zstd"):
        in_fresh_process(storage.prepare, workload, name == OURS)
    if args.here:
        return measure(*task)
    clean = name in (OURS, LOOP) and not workload.tensors
    return in_fresh_process(measure, *task, start_method="spawn" if clean else "forkserver")
