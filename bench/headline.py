"""The headline workloads: shmloader beside every peer."""

from bench import report, runner, samples
from bench.contenders import OURS
from bench.limits import physical_limit
from bench.workload import Workload

ROWS = {"sample": samples.row, "batch_size": 256}
TOKENS = {"sample": samples.tokens, "batch_size": 128, "pad": "zeros", "bucketed": True}
IMAGES = {"sample": samples.image, "batch_size": 64}
EDGES = (24, 32, 48, 64, 80, 96, 128, 192, 256, samples.LONGEST)

WORKLOADS = [
    Workload("generator-rows", **ROWS, windows=16, floor=2),
    Workload("generator-tokens", **TOKENS, windows=16, floor=2),
    Workload("generator-tokens-edges", **TOKENS, edges=EDGES, windows=16, floor=2),
    Workload("generator-images", **IMAGES, windows=4, floor=2),
    Workload("chunks-rows", **ROWS, storage="chunks", floor=5),
    Workload("chunks-tokens", **TOKENS, storage="chunks", floor=4),
    Workload("chunks-tokens-edges", **TOKENS, edges=EDGES, storage="chunks", floor=4),
    Workload("chunks-images", **IMAGES, storage="chunks", floor=1.3),
    Workload("jpeg", samples.jpeg, "sequence", samples=768, batch_size=32, map=samples.decode, floor=0.97),
]
SMALL_BATCHES = "generator-rows", "chunks-rows"
CALLER_CEILING = 0.2


def caller_table(results):
    header = [
        "The caller's CPU for a small batch",
        "shmloader, µs",
        "Best peer",
        "Its µs",
        "Ratio",
        "At most",
        "Result",
    ]
    rows = []
    for name in filter(results.get, SMALL_BATCHES):
        costs = report.figures(results[name], "caller_us")
        peer, ratio = report.best_peer(costs, min), report.ratio_to_best(costs, min)
        if peer:
            ours = f"{costs[OURS]:.1f}" if ratio else "-"
            outcome = (
                [f"{ratio:.3f}", CALLER_CEILING, report.verdict(ratio <= CALLER_CEILING)]
                if ratio
                else ["-"] * 3
            )
            rows.append([name, ours, peer, f"{costs[peer]:.1f}", *outcome])
    return report.table(header, rows) if rows else ""


def limit_table(results):
    rows = []
    for name, result in results.items():
        limit, ours = result["limit"], report.figures(result).get(OURS)
        rows.append(
            [name, limit["bound"], f"{limit['rate']:,.0f}", f"{ours / limit['rate']:.0%}" if ours else "-"]
        )
    return report.table(["Physical limit", "Set by", "Samples/s", "shmloader reaches"], rows)


def main():
    args, workloads = runner.parse(__doc__, WORKLOADS, seconds=0.8, finals=8)
    results = runner.race(workloads, args, physical_limit)
    sections = (
        report.summary_table,
        caller_table,
        report.rates_table,
        limit_table,
        report.cost_table,
        report.errors,
    )
    report.write(args.out, "headline", results, [section(results) for section in sections])
    report.chart(args.out / "headline.png", results)
    return 1 if report.errors(results) else 0
