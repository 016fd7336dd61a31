"""Show what data files hold: samples, sizes and fields.

The fields are those of the first chunk. An axis shown as ? differs between its samples.
"""

from argparse import ArgumentParser, Namespace
from collections import Counter

from shmloader.checks import format_bytes
from shmloader.chunks import ChunkSet
from shmloader.chunks.schemas import KIND_NAMES
from shmloader.cli.common import Report, add_input
from shmloader.columns.column import Column
from shmloader.columns.leaves import Leaf
from shmloader.columns.tree import leaf_names


def configure(parser: ArgumentParser) -> None:
    add_input(parser, "PATH")


def run(arguments: Namespace) -> Report:
    chunks = ChunkSet(arguments.paths, layout=arguments.layout)
    fields = {}
    if len(chunks.counts):
        table = chunks.read(0)
        described = map(_field, table.schema.leaves, table.columns)
        fields = {
            names[0]: field for names, field in zip(leaf_names(table.schema.tree), described, strict=True)
        }
    return {
        "samples": int(chunks.counts.sum()),
        "files": len(chunks.paths),
        "layouts": dict(Counter(chunks.layouts)),
        "chunks": len(chunks.counts),
        "bytes": sum(chunks.file_sizes),
        "decoded_bytes": int(chunks.nbytes.sum()),
        "fields": fields,
    }


def describe(report: Report) -> str:
    layouts = ", ".join(f"{count} {layout}" for layout, count in report["layouts"].items())
    lines = [
        f"samples  {report['samples']}",
        f"files    {report['files']} ({layouts})",
        f"chunks   {report['chunks']}",
        f"size     {format_bytes(report['bytes'])} stored, {format_bytes(report['decoded_bytes'])} decoded",
        "fields",
    ]
    names = [name or "(the sample)" for name in report["fields"]]
    width = max(map(len, names), default=0)
    for name, field in zip(names, report["fields"].values(), strict=True):
        axes = ", ".join("?" if axis is None else str(axis) for axis in field.get("shape", ()))
        lines.append(f"  {name:{width}}  {field['type']}" + f" [{axes}]" * bool(axes))
    return "\n".join(lines)


def _field(leaf: Leaf, column: Column) -> Report:
    if not leaf.stacks:
        return {"type": KIND_NAMES[leaf]}
    shape = [int(axis[0]) if (axis == axis[0]).all() else None for axis in column.shapes().T]
    return {"type": str(leaf.dtype), "shape": shape}
