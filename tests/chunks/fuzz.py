"""Feed the file parsers changed files. Each must be read, or refused with one of our own errors.

Files of ours get fresh checksums after the change, so that the parsers behind those are reached.
To run it at length: python tests/chunks/fuzz.py ROUNDS [SEED]
"""

import contextlib
import random
import struct
import sys
import tempfile
import warnings
from collections import Counter, namedtuple
from pathlib import Path

import msgpack
import msgpack_numpy
import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from shmloader.chunks import ChunkSet, ChunkWriter
from shmloader.columns.filed import unfile
from shmloader.errors import ChunkError, ConfigError, SampleError

NUMBERS = [0, 1, -1, 2, 3, 64, 255, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64 - 1]
WORDS = ["", "O", "<f4", "V0", "<U2", "M8[s]", "bfloat16", "zstd", "array", "scalar", "map", "named", "value"]
ODDITIES = [*NUMBERS, *WORDS, None, True, False, 0.5, b"", b"\xff" * 8, [], {}, [[]], [1, 1], [0, 2**40]]


def objects_of(data):
    unpacker = msgpack.Unpacker(strict_map_key=False)
    unpacker.feed(data)
    return list(unpacker)


def sealed(objects):
    """A one-chunk file of these objects, with its sizes and checksums made right where they can be."""
    header, head, *columns, lengths, index, _ = objects
    try:
        for entry, column in zip(head["columns"], columns, strict=True):
            entry[1:] = len(column), entry[2] if type(entry[2]) is bytes else checksum(column)
        index["schemas"] = [head["schema"]]
    except (TypeError, LookupError, ValueError):
        pass
    head, lengths = msgpack.packb(head), msgpack.packb(lengths)
    chunk = head + b"".join(struct.pack(">BI", 0xC6, len(c)) + c for c in columns if type(c) is bytes)
    try:
        index["lengths"] = checksum(lengths)
        entry = index["chunks"][0]
        entry[0], entry[1], entry[3] = len(chunk), len(head), checksum(head)
    except (TypeError, LookupError):
        pass
    start, index = msgpack.packb(header) + chunk + lengths, msgpack.packb(index)
    return (
        start
        + index
        + struct.pack(">BBQBQ", 0x93, 0xCF, len(start), 0xCF, checksum(index))
        + b"\xafshmloader index"
    )


def changed_bytes(data, rng):
    at = rng.randrange(len(data) + 1)
    new = rng.choice([b"", rng.randbytes(1), rng.randbytes(3), msgpack.packb(rng.choice(ODDITIES))])
    return data[:at] + new + data[at + rng.choice([0, 1, len(new), len(new)]) :]


def changed(value, rng):
    """The value with one thing in it changed, however deep."""
    if type(value) is msgpack.ExtType and rng.random() < 0.9:
        return msgpack.ExtType(value.code, changed_packed(value.data, rng))
    if type(value) is bytes and rng.random() < 0.9:
        return changed_packed(value, rng)
    if type(value) in (list, dict) and value and rng.random() < 0.9:
        key = rng.choice(list(value)) if type(value) is dict else rng.randrange(len(value))
        value = value.copy()
        if rng.random() < 0.05:
            del value[key]
        else:
            value[key] = changed(value[key], rng)
        return value
    return msgpack.unpackb(msgpack.packb(rng.choice(ODDITIES)))


def changed_packed(data, rng):
    try:
        return msgpack.packb(changed(msgpack.unpackb(data, strict_map_key=False), rng))
    except (ValueError, TypeError):
        return changed_bytes(data, rng)


def our_seeds(folder):
    mixed = [(1, 2.0), namedtuple("T", "a")(1j), np.zeros(2, "i1,f4"), np.float16(1), 1 << 70, {1: [None]}]
    for samples in (
        [{"x": np.ones((i, 2), np.float32), "s": "é" * i, "t": (i, [i], None)} for i in range(3)],
        [{"x": np.zeros(17000, np.uint8), "y": np.int8(i)} for i in range(2)],
        [{"x": mixed}],
    ):
        for compression in (None, "zstd"):
            with ChunkWriter(folder / "seed", compression=compression) as writer:
                for sample in samples:
                    writer.write(sample)
            yield (folder / "seed").read_bytes()


def foreign_seeds():
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    flax = msgpack.ExtType(1, msgpack.packb([[2], "int16", b"1234"]))
    openpi = {b"__ndarray__": True, b"data": b"1234", b"dtype": "<i2", b"shape": [2]}
    for record in (
        {"x": array, "y": [1, 2]},
        {"x": np.zeros(2, "i1,f4"), "y": [np.float32(1), 1j]},
        {"x": flax, "y": [msgpack.ExtType(2, msgpack.packb([1.0, 2.0])), msgpack.Timestamp(1)]},
        {"x": {"__msgpack_chunked_array__": True, "shape": {"0": 4}, "chunks": {"0": flax, "1": flax}}},
        {"x": openpi, "y": {b"__npgeneric__": True, b"data": 1, b"dtype": "<i2"}},
        {"x": [[0.0, 1.0, 2.0], [3, 1]]},
    ):
        yield msgpack_numpy.packb(record) * 2
        yield msgpack_numpy.packb([record] * 2)


def consume(path, rng):
    layout = rng.choice(["auto", "auto", "records", "columns", "pscntk"])
    chunks = ChunkSet(path, fields=rng.choice([None, None, ["x"]]), layout=layout)
    chunks.check_index(0)
    for chunk, count in enumerate(chunks.counts):
        table = unfile(chunks.read(chunk, leave_large=rng.random() < 0.5), lambda source: chunks.read_rows)
        assert table.count == count
        try:
            table.take(slice(100)).samples()
        except UnicodeDecodeError:  # text is decoded where it is used, and only a forger gets this far
            return
    if chunks.counts.sum() < 1000:
        with contextlib.suppress(SampleError):  # it has no "x" that has a length
            chunks.lengths(["x"])


def run(folder, seed, rounds):
    rng, outcomes = random.Random(seed), Counter()
    ours = list(our_seeds(folder))
    seeds = ours + list(foreign_seeds())
    for _ in range(rounds):
        data = rng.choice(seeds)
        if rng.random() < 0.2:
            data = changed_bytes(changed_bytes(data, rng), rng)
        else:
            objects = objects_of(data)
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(objects))
                objects[at] = changed(objects[at], rng)
            data = sealed(objects) if data in ours else b"".join(map(msgpack.packb, objects))
        (path := folder / "case").unlink(missing_ok=True)
        path.write_bytes(data)
        try:
            with warnings.catch_warnings(action="error"):
                consume(path, rng)
            outcomes["read"] += 1
        except (ChunkError, ConfigError):
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"the file began {data[:600]!r}")
            raise
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(run(Path(scratch), int(sys.argv[2]) if sys.argv[2:] else 0, int(sys.argv[1])))
