"""Run the main job on the text of Python's standard library.

Workers tokenize its lines, which are written to chunk files in a temporary folder. They are read
back shuffled and bucketed, and each line must come exactly once.
"""

import re
import sysconfig
import tempfile
import time
import zlib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import shmloader as sl
from shmloader.arrays import Ints
from shmloader.checks import format_bytes
from shmloader.cli.common import Report, progress

_TOKEN = re.compile(rb"\w+|\S")
_VOCABULARY = 50_000
_BATCH_SIZE = 128
_TIMED_EPOCHS = 10


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--files", type=int, default=200, metavar="N", help="read at most this many files")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="worker processes (default: found by itself)"
    )


def run(arguments: Namespace) -> Report:
    library = Path(sysconfig.get_path("stdlib"))
    paths = sorted(library.glob("*.py"))[: max(arguments.files, 0)]
    if not paths:
        raise sl.ConfigError(f"there is no text to read: --files {arguments.files} of {library}/*.py")
    expected = np.array([line for shard in enumerate(paths) for line, _ in _numbered_lines(shard)])
    workers: Any = "auto" if arguments.workers is None else arguments.workers
    with tempfile.TemporaryDirectory(prefix="shmloader-demo-") as folder:
        report = _write(paths, folder, len(expected), workers)
        seen, reading = _read(folder, workers)
    each_once = np.array_equal(np.sort(seen), expected)
    errors = [] if each_once else [f"{len(seen)} lines came back, which are not the {len(expected)} written"]
    return {
        "files": len(paths),
        "lines": len(expected),
        **report,
        **reading,
        "each_once": each_once,
        "errors": errors,
    }


def describe(report: Report) -> str:
    return (
        f"Tokenized {report['lines']:,} lines of {report['files']} files "
        f"into {format_bytes(report['bytes'])} of chunk files in {report['write_seconds']:.1f} s.\n"
        f"Read them back shuffled and bucketed, in {report['batches']:,} batches of {_BATCH_SIZE}: "
        f"{report['samples_per_second']:,.0f} samples/s, with {report['padding']:.1%} padding.\n"
        + ("Every line came exactly once." if report["each_once"] else "Some lines were lost or repeated.")
    )


def tokenize(shard: tuple[int, Path]) -> Iterator[dict[str, Any]]:
    for line, text in _numbered_lines(shard):
        tokens = [1 + zlib.crc32(token) % _VOCABULARY for token in _TOKEN.findall(text)]  # 0 pads
        yield {"tokens": np.array(tokens, np.int32), "line": line}


def _numbered_lines(shard: tuple[int, Path]) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, each with a number that no line of another file has."""
    number, path = shard
    lines = enumerate(path.read_bytes().splitlines(), number << 32)
    return ((line, text) for line, text in lines if text.strip())


def _write(paths: list[Path], folder: str, total: int, workers: Any) -> Report:
    start = time.perf_counter()
    source = sl.from_generator(tokenize, shards=list(enumerate(paths)))
    with sl.Loader(source, num_workers=workers, partition=(0, 1)) as loader:
        files = sl.write_chunks(progress("tokenize", total, samples=loader), folder)
    return {"bytes": sum(file.stat().st_size for file in files), "write_seconds": time.perf_counter() - start}


def _read(folder: str, workers: Any) -> tuple[Ints, Report]:
    """The lines that came, and how it went. The first epoch is checked, and the next ones are timed."""
    lines, tokens, cells = [], 0, 0
    options: dict[str, Any] = {
        "batch_size": _BATCH_SIZE,
        "shuffle": True,
        "buckets": sl.Buckets("tokens"),
        "partition": (0, 1),
    }
    with sl.Loader(sl.from_chunks(folder), num_workers=workers, **options) as loader:
        for batch in loader:
            lines.append(batch["line"].copy())
            tokens, cells = tokens + int(np.count_nonzero(batch["tokens"])), cells + batch["tokens"].size
        start = time.perf_counter()
        served = sum(len(batch["line"]) for _ in range(_TIMED_EPOCHS) for batch in loader)
        rate = served / (time.perf_counter() - start)
    return np.concatenate(lines), {
        "batches": len(lines),
        "samples_per_second": rate,
        "padding": 1 - tokens / cells,
    }
