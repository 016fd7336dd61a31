"""Divide the samples among folders, by count or by fraction.

Samples that the counts or fractions leave over go to one more part, so none is lost.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from shmloader.chunks import ChunkSet
from shmloader.chunks.finding import data_files_in
from shmloader.chunks.folder import FolderWriter
from shmloader.chunks.output import local_path
from shmloader.cli.common import Report, add_input, add_output, progress, protect_input, tables_of, words
from shmloader.cli.shuffling import shuffled
from shmloader.columns.table import Table
from shmloader.errors import ConfigError

_ROUNDING = Fraction(1, 10**6)  # so that 0.3333333 three times is a whole


def configure(parser: ArgumentParser) -> None:
    add_input(parser, "SRC", fields=True)
    add_output(parser, "the folder that gets a subfolder for each part")
    sizes = parser.add_mutually_exclusive_group(required=True)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    sizes.add_argument(
        "--counts", "--count", type=_positive(int), metavar="N", help="the samples in each part", **many
    )
    sizes.add_argument(
        "--fractions",
        "--fraction",
        type=_positive(Fraction),
        metavar="F",
        help="the share of each part",
        **many,
    )
    sizes.add_argument("--parts", type=int, metavar="N", help="this many equal parts")
    parser.add_argument(
        "--names", type=words, metavar="A,B", help="of the parts (default: part-0,part-1,...)"
    )
    parser.add_argument("--shuffle", action="store_true", help="shuffle all samples first")
    parser.add_argument("--seed", type=int, help="shuffle with this seed (default with --shuffle: 0)")


def run(arguments: Namespace) -> Report:
    if (arguments.seed or 0) < 0:
        raise ConfigError(f"--seed must not be negative, but is {arguments.seed}")
    chunks = ChunkSet(arguments.paths, fields=arguments.fields, layout=arguments.layout)
    total = int(chunks.counts.sum())
    counts = _counts(arguments, total)
    destination = local_path(arguments.destination)
    folders = [destination / name for name in _names(arguments.names, counts)]
    for place in (destination, *folders):
        protect_input(arguments.paths, chunks.paths if place != destination else [], place)
    _refuse_other_data(destination, folders)
    options = (arguments.file_bytes, arguments.chunk_bytes, arguments.compression, arguments.overwrite)
    with ExitStack() as stack:
        writers = [stack.enter_context(FolderWriter(folder, *options)) for folder in folders]
        tables = tables_of(chunks)
        if arguments.shuffle or arguments.seed is not None:
            tables = shuffled(chunks, np.random.default_rng(arguments.seed or 0), writers[0].staging / "pile")
        _fill(writers, counts, tables)
    parts = [{"path": str(folder), "samples": count} for folder, count in zip(folders, counts, strict=True)]
    return {"samples": total, "parts": parts}


def describe(report: Report) -> str:
    return "\n".join(f"wrote {part['samples']} samples to {part['path']}" for part in report["parts"])


def _positive(number: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        try:
            numbers = list(map(number, words(text)))
        except (ValueError, ZeroDivisionError):
            numbers = [0]
        if min(numbers) <= 0:
            raise ArgumentTypeError(f"{text!r} is not a positive {'whole ' * (number is int)}number")
        return numbers

    return parse


def _counts(arguments: Namespace, total: int) -> list[int]:
    if arguments.counts:
        counts: list[int] = [count for listed in arguments.counts for count in listed]
        if (rest := total - sum(counts)) < 0:
            raise ConfigError(f"the counts add up to {sum(counts)}, but there are {total} samples")
        return counts + [rest] * (rest > 0)
    if arguments.fractions:
        shares = list(accumulate(share for listed in arguments.fractions for share in listed))
        if shares[-1] > 1 + _ROUNDING:
            raise ConfigError(f"the fractions add up to {float(shares[-1]):g}, which is more than 1")
        inner = [min(round(share * total), total) for share in shares if share < 1 - _ROUNDING]
    elif 0 < arguments.parts <= total:
        inner = [-(-total * part // arguments.parts) for part in range(1, arguments.parts)]
    else:
        raise ConfigError(f"--parts must be from 1 to the number of samples, {total}, not {arguments.parts}")
    return [end - start for start, end in pairwise([0, *inner, total])]


def _names(names: list[str] | None, counts: list[int]) -> list[str]:
    if names is None:
        return [f"part-{part:0{len(str(len(counts) - 1))}}" for part in range(len(counts))]
    if len(set(names)) != len(counts) or len(names) != len(counts):
        raise ConfigError(f"--names needs {len(counts)} different names, for parts of {counts} samples")
    if not all(name and name[0] != "." and "/" not in name for name in names):
        raise ConfigError(f"--names must be plain folder names, not {names}")
    return names


def _refuse_other_data(destination: Path, folders: list[Path]) -> None:
    """Parts of an earlier split would overlap the new ones."""
    if destination.is_dir():
        for other in sorted(set(destination.glob("part-*/")) - set(folders)):
            if data_files_in(other):
                raise ConfigError(f"{other} is left from another split. Remove it, or choose another place.")


def _fill(writers: list[FolderWriter], counts: list[int], tables: Iterator[Table]) -> None:
    """Every part is finished before any appears."""
    table, start = None, 0
    with progress("split", sum(counts)) as bar:
        for writer, left in zip(writers, counts, strict=True):
            while left:
                if table is None or start == table.count:
                    table, start = next(tables), 0
                count = min(left, table.count - start)
                writer.cutter().write_table(
                    table if count == table.count else table.take(slice(start, start + count))
                )
                start, left = start + count, left - count
                bar.update(count)
            writer.finish()
