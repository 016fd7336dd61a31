"""What several commands share."""

import argparse
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shmloader.checks import byte_count, format_bytes
from shmloader.chunks.chunkset import LAYOUTS, ChunkSet
from shmloader.chunks.cutter import CHUNK_BYTES
from shmloader.chunks.folder import FILE_BYTES
from shmloader.columns.table import Table
from shmloader.errors import ConfigError

Report = dict[str, Any]


def add_input(parser: argparse.ArgumentParser, name: str, *, fields: bool = False) -> None:
    parser.add_argument("paths", metavar=name, nargs="+", help="a file, a folder, a glob or a URL")
    parser.add_argument("--layout", choices=LAYOUTS, default="auto", help="of other programs' MessagePack")
    if fields:
        parser.add_argument("--fields", type=words, metavar="A,B", help="keep only these fields")


def add_output(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("destination", metavar="DST", help=about)
    parser.add_argument("--compression", choices=["zstd"], help="compress the chunks")
    for name, default in (("chunk", CHUNK_BYTES), ("file", FILE_BYTES)):
        about = f"the size of a {name} (default: {format_bytes(default)})"
        parser.add_argument(f"--{name}-bytes", type=size, default=default, metavar="SIZE", help=about)
    parser.add_argument("--overwrite", action="store_true", help="replace the chunks that DST holds")


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def size(text: str) -> int:
    """argparse puts this function's name into its message for a bad value."""
    return byte_count("size", text)


def progress(title: str, total: int | None, unit: str = " samples", samples: Any = None) -> "tqdm[Any]":
    """A bar on standard error, if that is a terminal. It can wrap the `samples` that it counts."""
    return tqdm(samples, desc=title, total=total, unit=unit, unit_scale=True, leave=False, disable=None)


def tables_of(chunks: ChunkSet) -> Iterator[Table]:
    return map(chunks.read, range(len(chunks.counts)))


def protect_input(given: Iterable[str], files: Iterable[str], destination: Path) -> None:
    """Refuse a destination that would replace an input, or be read as part of one from now on."""
    target = destination.resolve()
    folders = (Path(path).expanduser().resolve() for path in given)
    for folder in folders:
        if target.is_relative_to(folder) and folder.is_dir():
            raise ConfigError(f"{destination} lies in the input {folder}. Choose a place outside it.")
    for file in filter(os.path.exists, files):
        places = (Path(file).resolve(), Path(file).parent.resolve())
        if any(place.is_relative_to(target) for place in places):
            raise ConfigError(
                f"writing to {destination} could replace the input {file}. Choose another place."
            )
