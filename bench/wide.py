"""Everything else that users call, with small and with large samples, beside the strongest peers."""

from functools import partial

from bench import headline, report, runner, samples
from bench.workload import Workload

SMALL_PEERS = "spdl-pool", "torch-pickled"
LARGE_PEERS = "spdl-pool", "spdl-threads"
TENSOR_PEERS = "torch-tensors", "torch-pickled"


def case(name, sample=samples.vector, size=(24, 10_000), **options):
    """One workload with small samples and one with large, of `size` values. A pair is an option for each."""
    options = {"batch_size": (96, 48), "windows": 2, "peers": (SMALL_PEERS, LARGE_PEERS)} | options
    for which, label in enumerate(["small", "large"]):
        chosen = {key: value[which] if isinstance(value, tuple) else value for key, value in options.items()}
        if chosen.get("storage") == "batched":
            chosen["block"] = partial(samples.vectors, size[which])
        yield Workload(f"{name}-{label}", partial(sample, size[which]), **chosen)


def sized(storage, size):
    """Between the headline's rows and images, and beyond."""
    options = {"batch_size": 128 if size < 10_000 else 32, "windows": 2, "peers": LARGE_PEERS}
    return Workload(f"{storage}-{size * 4 // 1000}KB", partial(samples.vector, size), storage, **options)


STORED = 500_000, 13_000
UNBATCHED = {"batch_size": None, "shuffle": False}
BY_TOKENS = {"batch_size": None, "bucketed": True, "pad": "zeros"}

WORKLOADS = [
    *case("batch-1", batch_size=1, shuffle=False, samples=(8000, 4000)),
    *case("batch-8", batch_size=8),
    *case("batch-4096", batch_size=4096, size=(24, 1000)),
    *case("50-fields", samples.fifty_fields, shuffle=False, samples=(8000, 4000)),
    *case("tuples", samples.pair, id_field=0),
    *case("nesting", samples.nested),
    *case("strings", samples.string, size=(24, 4000)),
    *case("int-lists", samples.int_list, size=(24, 500), shuffle=False, samples=(32_000, 8000)),
    *case("unbatched", size=(24, 60_000), samples=(8000, 2000), **UNBATCHED),
    *case("batched", storage="batched", samples=(250_000, None)),
    *case("cheap-map", map=samples.double),
    *case("heavy-map", map=samples.slow_double, shuffle=False, samples=(2000, 2000)),
    *case("filter", filter=samples.three_in_four),
    *case("collate", collate=samples.collate),
    *case("map-batch", map_batch=samples.double),
    *case("sequence", storage="sequence", samples=(100_000, 13_000)),
    *case("sampler", storage="sequence", sampler=True, shuffle=False, samples=(100_000, 13_000)),
    *case("arrays", storage="arrays", samples=STORED),
    *case("mix", storage="mix"),
    *case("reuse", reuse=3),
    *case("zstd", samples.compressible, storage="zstd", windows=1, size=(96, 10_000)),
    *case("max-tokens", samples.ragged, max_tokens=(2400, 500_000), **BY_TOKENS),
    *case("pad-mask", samples.ragged, pad="mask"),
    *case("ragged", samples.ragged, pad="list"),
    *case("unordered", ordered=False),
    *case("partition", storage="chunks", ranks=2, samples=STORED),
    *case("batches-per-epoch", epochs_per_pass=4),
    *(sized(storage, size) for storage in ("generator", "chunks") for size in (256, 784, 3072, 60_000)),
    Workload("torch-rows", **headline.ROWS, windows=8, tensors=True, peers=TENSOR_PEERS, floor=2),
    Workload("torch-tokens", **headline.TOKENS, windows=8, tensors=True, peers=TENSOR_PEERS, floor=2),
    Workload("torch-images", **headline.IMAGES, tensors=True, peers=TENSOR_PEERS, floor=2),
]


def main():
    args, workloads = runner.parse(__doc__, WORKLOADS, seconds=0.4, finals=2)
    results = runner.race(workloads, args)
    sections = report.summary_table, report.rates_table, report.cost_table, report.errors
    report.write(args.out, "wide", results, [section(results) for section in sections])
    report.chart(args.out / "wide.png", results)
    return 1 if report.errors(results) else 0


if __name__ == "__main__":
    raise SystemExit(main())
