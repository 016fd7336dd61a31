"""Turn MessagePack, .npy, .npz or JSON Lines into chunk files.

It streams, so the input may be larger than memory.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from shmloader.checks import format_bytes
from shmloader.chunks import ChunkSet, ChunkWriter
from shmloader.chunks.fields import checked_fields
from shmloader.chunks.finding import DATA_SUFFIXES, find_files
from shmloader.chunks.folder import FolderWriter
from shmloader.chunks.output import local_path
from shmloader.chunks.storage import open_file, place
from shmloader.cli.common import Report, add_input, add_output, progress, protect_input
from shmloader.cli.readers import SUFFIXES, Reader, read_tables, reader_of
from shmloader.columns.table import Table
from shmloader.errors import ChunkError, ConfigError


def configure(parser: ArgumentParser) -> None:
    add_input(parser, "SRC", fields=True)
    add_output(parser, "a folder, or one file if the name ends in .msgpack")
    parser.add_argument("--append", action="store_true", help="add to the chunks that the folder DST holds")


def run(arguments: Namespace) -> Report:
    inputs = [(path, reader_of(path)) for path in find_files(arguments.paths, SUFFIXES)]
    destination = local_path(arguments.destination)
    is_one_file = destination.suffix.lower() in DATA_SUFFIXES and not destination.is_dir()
    # Writing to a folder touches only the MessagePack in it.
    at_risk = [path for path, reader in inputs if is_one_file or reader is None]
    protect_input(arguments.paths, at_risk, destination)
    options = {"chunk_bytes": arguments.chunk_bytes, "compression": arguments.compression}
    writer: ChunkWriter | FolderWriter
    if not is_one_file:
        options |= {"overwrite": arguments.overwrite, "append": arguments.append}
        writer = FolderWriter(destination, arguments.file_bytes, **options)
    elif arguments.append:
        raise ConfigError(f"--append needs a folder, and {destination} names one file")
    elif destination.exists() and not arguments.overwrite:
        raise ConfigError(f"{destination} exists. Choose another name, or pass --overwrite.")
    else:
        writer = ChunkWriter(destination, **options)
    samples = 0
    with writer:
        for table in _tables(inputs, arguments):
            writer.cutter().write_table(table)
            samples += table.count
    paths = writer.paths if isinstance(writer, FolderWriter) else [destination]
    return {
        "samples": samples,
        "destination": str(destination),
        "paths": list(map(str, paths)),
        "bytes": sum(path.stat().st_size for path in paths),
    }


def describe(report: Report) -> str:
    files = f"{len(report['paths'])} files, {format_bytes(report['bytes'])}"
    return f"wrote {report['samples']} samples to {report['destination']} ({files})"


def _tables(inputs: list[tuple[str, Reader | None]], arguments: Namespace) -> Iterator[Table]:
    fields = checked_fields(arguments.fields)
    packed = [path for path, reader in inputs if reader is None]
    chunks = ChunkSet(packed, fields=fields, layout=arguments.layout) if packed else None
    numbers = iter(range(len(packed)))
    sizes = [_size_of(path) for path, _ in inputs]
    if not any(sizes):
        raise ChunkError(f"{place(inputs[0][0], 0)}: the file is empty, and no other holds data")
    with progress("convert", sum(sizes), "B") as bar:
        for (path, reader), size in zip(inputs, sizes, strict=True):
            if reader is not None:
                yield from read_tables(path, reader, fields, bar.update)
            elif chunks is not None:
                for chunk in (own := chunks.chunks_of(next(numbers))):
                    yield chunks.read(chunk)
                    bar.update(size // len(own))


def _size_of(path: str) -> int:
    with open_file(path) as file:
        return file.size()
