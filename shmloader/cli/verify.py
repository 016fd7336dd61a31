"""Read every byte of data files, and report the damage.

Other programs' files have no checksums, so only their structure can be checked.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from shmloader.chunks import ChunkSet
from shmloader.chunks.finding import find_files
from shmloader.chunks.members import is_member
from shmloader.chunks.storage import name_of, open_file
from shmloader.cli.common import Report, add_input, progress
from shmloader.errors import ChunkError


def configure(parser: ArgumentParser) -> None:
    add_input(parser, "PATH")


def run(arguments: Namespace) -> Report:
    report: Report = {"ok": False, "samples": 0, "files": 0, "errors": []}
    try:
        paths = find_files(arguments.paths)
    except ChunkError as error:
        return report | {"errors": [str(error)]}
    with progress("verify", len(paths), " files") as bar:
        for path in paths:
            try:
                if not (_is_stray_empty(path) and len(paths) > 1):
                    _verify(ChunkSet(path, layout=arguments.layout), report, bar.update)
            except ChunkError as error:
                report["errors"].append(str(error))
            report["files"] += 1
            bar.update(report["files"] - bar.n)
    return report | {"ok": not report["errors"]}


def describe(report: Report) -> str:
    verdict = "intact" if report["ok"] else "DAMAGED"
    return "\n".join(
        [*report["errors"], f"{verdict}: {report['samples']} good samples in {report['files']} files"]
    )


def _is_stray_empty(path: str) -> bool:
    with open_file(path) as file:
        return not file.size() and not is_member(name_of(path))


def _verify(chunks: ChunkSet, report: Report, advance: Callable[[float], object]) -> None:
    for chunk in range(len(chunks.counts)):
        try:
            report["samples"] += chunks.read(chunk).count
        except ChunkError as error:
            report["errors"].append(str(error))
        advance(1 / (len(chunks.counts) + 1))
    chunks.check_index(0)
