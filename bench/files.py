"""Chunk files, other programs' MessagePack and the commands: python -m bench.files [PART ...]"""

import argparse
import gc
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import msgpack
import msgpack_numpy
import numpy as np

import shmloader as sl
from bench.report import machine, table, verdict
from bench.workload import WORKERS

ROUNDS = 3
BATCH = 256


def alternating(*contenders):
    """The median seconds of each function, over rounds in which they take turns."""

    def seconds(contender):
        start = time.perf_counter()
        contender()
        return time.perf_counter() - start

    rounds = [list(map(seconds, contenders)) for _ in range(ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def rows(count, plain=lambda row: row):
    values = np.random.default_rng(0).random((1000, 64), np.float32)
    return ({"x": plain(values[i % 1000]), "id": i} for i in range(count))


def tokens(count):
    rng = np.random.default_rng(0)
    texts = [rng.integers(50_000, size=length).tolist() for length in rng.integers(1, 180, 1000)]
    return ({"x": texts[i % 1000], "id": i} for i in range(count))


def pack(path, records):
    with open(path, "wb") as file:
        file.writelines(map(msgpack_numpy.Packer().pack, records))
    return path


def padded(lists):
    batch = np.zeros((len(lists), max(map(len, lists))), np.int64)
    for row, values in zip(batch, lists, strict=True):
        row[: len(values)] = values
    return batch


def by_hand(path, stack, hook):
    with open(path, "rb") as file:
        unpacker = msgpack.Unpacker(file, object_hook=hook)
        while records := list(islice(unpacker, BATCH)):
            yield {"x": stack([r["x"] for r in records]), "id": np.array([r["id"] for r in records])}


def drain(batches):
    return sum(len(batch["id"]) for batch in batches())


def foreign(folder):
    """Steady state, as the peers are timed. Opening, which scans the file, is shown beside it."""
    cases = {
        "msgpack-numpy rows": (400_000, rows, np.array, msgpack_numpy.decode),
        "lists of floats": (200_000, partial(rows, plain=np.ndarray.tolist), np.array, None),
        "ragged lists of ints": (200_000, tokens, padded, None),
    }
    lines = []
    for name, (count, records, stack, hook) in cases.items():
        hand = partial(by_hand, path := pack(folder / "records.msgpack", records(count)), stack, hook)
        [opening] = alternating(lambda path=path: len(sl.from_chunks(path)))
        with sl.Loader(sl.from_chunks(path), batch_size=BATCH, pad=0, num_workers=WORKERS) as loader:
            for ours, theirs in zip(loader, hand(), strict=True):
                assert all(np.array_equal(ours[field], theirs[field]) for field in theirs)
            ours, theirs = np.median(
                [(_epoch_seconds(loader), _seconds(hand)) for _ in range(ROUNDS)], axis=0
            )
        ratio = theirs / ours
        rates = f"{count / ours:,.0f}", f"{count / theirs:,.0f}"
        lines.append([name, *rates, f"{ratio:.2f}", verdict(ratio >= 1.5), f"{count / opening:,.0f}"])
    return table(["Records/s", "shmloader", "Unpacker loop", "Ratio", "At least 1.5", "Opening"], lines)


def _seconds(batches):
    start = time.perf_counter()
    drain(batches)
    return time.perf_counter() - start


def _epoch_seconds(loader):
    drain(loader.__iter__)  # uses up what the workers read ahead while the other contender ran
    return _seconds(loader.__iter__)


def writing(folder):
    data = np.random.default_rng(0).integers(255, size=300 << 20, dtype=np.uint8)

    def save(array):
        np.save(folder / "a.npy", array)
        (folder / "a.npy").unlink()

    def write(method, array):
        with sl.ChunkWriter(folder / "a.msgpack") as writer:
            for item in [array] if method == "write_batch" else array:
                getattr(writer, method)(item)
        (folder / "a.msgpack").unlink()

    lines = []
    for method, shape in [
        ("write_batch", (264,)),
        ("write_batch", (224, 224, 3)),
        ("write", (224, 224, 3)),
        ("write", (1 << 20,)),
        ("write", (100 << 20,)),
    ]:
        array = data[: len(data) - len(data) % np.prod(shape)].reshape(-1, *shape)
        ours, theirs = alternating(partial(write, method, array), partial(save, array))
        rates = [f"{array.nbytes / seconds / 1e6:,.0f}" for seconds in (ours, theirs)]
        lines.append(
            [f"{method}, rows of {shape}", *rates, f"{theirs / ours:.2f}", verdict(ours <= 2 * theirs)]
        )
    return table(["MB/s", "ChunkWriter", "np.save", "Ratio", "At least 0.5"], lines)


def small_files(folder, files=10_000, each=20):
    def write_ours(path):
        with sl.ChunkWriter(path) as writer:
            for record in records:
                writer.write(record)

    def by_hand_all(paths):
        return (batch for path in paths for batch in by_hand(path, np.array, msgpack_numpy.decode))

    lines, records = [], list(rows(each))
    for name, write in {"ours": write_ours, "records": lambda path: pack(path, records)}.items():
        (own := folder / name).mkdir()
        paths = [own / f"part-{number}.msgpack" for number in range(files)]
        start = time.perf_counter()
        for path in paths:
            write(path)
        written = time.perf_counter() - start
        [opening] = alternating(lambda own=own: len(sl.from_chunks(own)))
        with sl.Loader(sl.from_chunks(own), batch_size=BATCH, shuffle=True, num_workers=WORKERS) as loader:
            assert drain(loader.__iter__) == files * each
            epoch = statistics.median(_epoch_seconds(loader) for _ in range(ROUNDS))
        lines.append([name, f"{written:.2f}", f"{opening:.2f}", f"{epoch:.2f}"])
    [hand] = alternating(partial(drain, partial(by_hand_all, paths)))
    lines.append(["records, Unpacker loop", "-", "-", f"{hand:.2f}"])
    return table([f"Seconds, {files:,} files of {each} rows", "Write", "Open", "Epoch"], lines)


def scaling(folder, small=100_000):
    """Each command runs in a process of its own, whose peak memory it reports."""
    commands = {
        "convert .npy": "convert rows.npy out",
        "convert records": "convert rows.msgpack out",
        "convert JSON Lines": "convert rows.jsonl out",
        "info, records": "info rows.msgpack",
        "info": "info chunks",
        "verify": "verify chunks",
        "split": "split chunks out --fractions 0.9",
        "split, shuffled": "split chunks out --fractions 0.9 --seed 0",
    }
    lines = {name: [name] for name in commands}
    for count in (small, 10 * small):
        np.save(folder / "rows.npy", np.zeros((count, 66), np.float32))
        pack(folder / "rows.msgpack", rows(count))
        with open(folder / "rows.jsonl", "w") as file:
            file.writelines(json.dumps({"id": i, "text": "a line " * 20}) + "\n" for i in range(count))
        sl.write_chunks(rows(count), folder / "chunks", overwrite=True)
        for name, command in commands.items():
            seconds, peak = _run_command(folder, command.split())
            lines[name] += [f"{seconds:.2f}", f"{peak / 1024:.0f}"]
            shutil.rmtree(folder / "out", ignore_errors=True)
    header = ["Command", f"Seconds, {small:,} rows", "Peak MiB", "Seconds, ten times", "Peak MiB"]
    return table(header, lines.values())


def _run_command(folder, arguments):
    code = "from shmloader.cli import main; assert not main(); print(open('/proc/self/status').read())"
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=folder, text=True)
    return time.perf_counter() - start, int(output.partition("VmHWM:")[2].split()[0])


PARTS = {part.__name__: part for part in (foreign, writing, small_files, scaling)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)} (default: all)")
    names = parser.parse_args().parts or PARTS
    if unknown := set(names) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    gc.freeze()  # the hand-written loops should not pay for collecting among the imported modules
    passed = True
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(result := PARTS[name](Path(folder)), end="\n\n", flush=True)
        passed &= verdict(False) not in result
    print(machine())
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
