"""Generated data, kept in the temporary folder: chunk files for shmloader, `.npy` files for the peers."""

import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import xxhash
import zstandard

from bench import samples
from bench.workload import WORKERS

CACHE = Path(tempfile.gettempdir()) / "shmloader-bench"


def prepare(workload, for_shmloader):
    """Writes the files that a contender will read, unless they are there."""
    if for_shmloader and workload.storage != "arrays":
        chunk_folder(workload)
    elif workload.storage == "zstd":
        zstd_folder(workload)
    else:
        columns(workload)


def chunk_folder(workload):
    import shmloader as sl

    options = {"compression": "zstd"} if workload.storage == "zstd" else {}

    def write(folder):
        sl.write_chunks(map(workload.sample, range(workload.count)), folder, **options)

    return _cached(_home(workload) / f"{workload.storage}-{workload.count}", write)


def columns(workload):
    """The memory-mapped columns. A ragged "x" is flat, and comes with "offsets"."""
    folder = _peer_folder(workload, "npy", _write_columns)
    return {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in sorted(folder.iterdir())}


def zstd_folder(workload):
    """One frame for each column of each worker's window, named `COLUMN-FIRST_ROW`."""
    return _peer_folder(workload, "frames", _write_frames)


def forget(workload):
    shutil.rmtree(_home(workload), ignore_errors=True)


def _home(workload):
    recipe = pickle.dumps(workload.sample) + Path(samples.__file__).read_bytes()
    return CACHE / xxhash.xxh64_hexdigest(recipe)


def _peer_folder(workload, kind, write):
    """The peers read by position, so a longer copy of the data serves as well."""
    home, name = _home(workload), f"{kind}-{workload.window}"
    counts = [int(path.name.rpartition("-")[2]) for path in home.glob(f"{name}-*")]
    count = min((count for count in counts if count >= workload.count), default=workload.count)
    return _cached(home / f"{name}-{count}", lambda folder: write(workload, folder))


def _cached(folder, write):
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unfinished = Path(scratch, "data")
            unfinished.mkdir()
            write(unfinished)
            unfinished.rename(folder)
        os.sync()  # Or the writing would go on during a timing.
    return folder


def _write_columns(workload, folder):
    values = [workload.sample(i)["x"] for i in range(workload.count)]
    np.save(folder / "id", np.arange(workload.count))
    if workload.pad:
        lengths = [len(value) for value in values]
        np.save(folder / "offsets", np.cumsum([0, *lengths]))
        # The spare values let a full-width row be read from the last offset.
        np.save(folder / "x", np.concatenate([*values, np.zeros(max(lengths), values[0].dtype)]))
    else:
        np.save(folder / "x", np.array(values))


def _write_frames(workload, folder):
    rows = workload.window // WORKERS
    for name, column in columns(workload).items():
        for start in range(0, workload.count, rows):
            (folder / f"{name}-{start}").write_bytes(zstandard.compress(column[start : start + rows].data))
