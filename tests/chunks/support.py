"""What the tests of files share."""

import subprocess
import sys
import textwrap

import msgpack
import numpy as np

from shmloader.chunks import ChunkSet, ChunkWriter


def write(path, samples, **options):
    with ChunkWriter(path, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def write_records(path, records, pack=msgpack.packb):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(pack, records)))
    return path


def read(paths, **options):
    chunks = ChunkSet(paths, **options)
    samples = []
    for chunk, count in enumerate(chunks.counts):
        table = chunks.read(chunk)
        assert table.count == count > 0
        samples += table.samples()
    return samples


def rows(count, start=0):
    return [{"id": i, "x": np.arange(i % 5 + 1, dtype=np.float32) + i} for i in range(start, start + count)]


def ids(paths, **options):
    return [sample["id"] for sample in read(paths, **options)]


def exact(value):
    """A form that is equal only for values of the same types, dtypes and bits."""
    if isinstance(value, np.ndarray | np.generic):
        names = value.dtype.names
        content = [exact(np.asarray(value[name])) for name in names] if names else value.tobytes()
        return type(value), value.dtype, value.shape, content
    if isinstance(value, dict):
        return {repr(key): exact(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value), list(map(exact, value))
    return type(value), repr(value)


def run_python(code, *arguments, memory=None, timeout=60):
    """Run in a fresh process. Its address space may grow by `memory` once it has imported shmloader."""
    prelude = "import os, resource, sys, numpy as np, psutil, shmloader.cli\nfrom shmloader.chunks import *\n"
    if memory:
        prelude += f"cap = psutil.Process().memory_info().vms + {memory}\n"
        prelude += "resource.setrlimit(resource.RLIMIT_AS, (cap, cap))\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)
