"""The user's code and data reach the workers."""

import functools
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.processes import workers

import shmloader as sl

pytestmark = pytest.mark.usefixtures("nothing_left")

UNGUARDED = """
import shmloader as sl
print("top")
def double(x):
    return 2 * x

offset = 1
print(list(sl.Loader(sl.from_sequence(range(3)).map(double).map(lambda x: x + offset), num_workers=2)))
"""
SEEKING = """
    FILE = open("records.bin", "rb")

    def record(i):
        FILE.seek(8192 * i)
        time.sleep(0.0002)
        return int.from_bytes(FILE.read(8192), "little")
"""


def in_worker(function, **options):
    with sl.Loader(lambda: [function()], num_workers=1, **options) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("way", ["file", "-c", "-m", "standard input"])
def test_top_level_code_needs_no_guard_and_runs_once(way, scripts):
    (scripts.folder / "train.py").write_text(UNGUARDED)
    arguments = {"file": ["train.py"], "-c": ["-c", UNGUARDED], "-m": ["-m", "train"]}.get(way, [])
    output = scripts.finish(scripts.launch([sys.executable, *arguments]), stdin=UNGUARDED)
    assert output == "top\n[1, 3, 5]"


def test_a_notebooks_functions_work_and_its_lines_show_in_tracebacks(scripts):
    pytest.importorskip("IPython")
    output = scripts.run(f"""
        os.environ["IPYTHONDIR"] = os.getcwd()
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        shell.run_cell({UNGUARDED!r})
        shell.run_cell("def read():\\n    yield offset / 0")
        shell.run_cell("try: list(sl.Loader(read))\\nexcept ZeroDivisionError as e: print(e.__notes__[-1])")
    """)
    assert output.startswith("top\n[1, 3, 5]") and "yield offset / 0" in output


def test_a_workers_traceback_shows_the_file_and_the_line():
    with pytest.raises(ZeroDivisionError, match=rf'{re.escape(__file__)}", line \d+.*\n.*lambda: 1 / 0'):
        in_worker(lambda: 1 / 0)


def test_closures_partials_methods_and_local_classes():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        def apply(self, x):
            return Scale(x * self.factor)

    def add(amount, x):
        return x + amount + offset

    offset = 100
    source = sl.from_sequence(range(3)).map(functools.partial(add, 10)).map(Scale(2).apply)
    with sl.Loader(source, num_workers=2) as loader:
        assert [(type(each), each.factor) for each in loader] == [(Scale, 220), (Scale, 222), (Scale, 224)]


def test_what_cannot_be_sent_is_named_with_the_remedy(tmp_path):
    class Dataset:
        def __init__(self):
            self.guard = threading.Lock()

    (path := tmp_path / "lines.txt").write_text("a\nb\n")
    lock, dataset, numbers = threading.Lock(), Dataset(), (i for i in range(3))
    with path.open() as lines, path.open("ab") as log:
        for function, name in [
            (lambda: lock, "lock.*`lock`"),
            (lambda: dataset, "`Dataset.guard`"),
            (lambda: numbers, "generator.*`numbers`"),
            (lambda: lines, r"lines\.txt.*`lines`"),
            (lambda: log, r"lines\.txt.*`log`"),
        ]:
            with pytest.raises(sl.ConfigError, match=f'{name}.*inside the function.*start_method="fork"'):
                in_worker(function)


def test_a_module_that_fails_or_starts_a_loader_as_workers_import_it(scripts):
    scripts.write("eager.py", "def read(): yield 1\nlist(sl.Loader(read, num_workers=1))")
    output = scripts.run("""
        try:
            import eager
        except sl.ConfigError as error:
            print(error)
    """)
    assert "starts a Loader as it is imported" in output


def test_a_large_array_is_shared_once_and_copied_on_write():
    table = np.ones(64 << 20, np.uint8)

    def read(shard):
        table[shard] = 0
        yield int(table.sum()) + shard

    with sl.Loader(sl.from_generator(read, 2), num_workers=2) as loader:
        assert min(loader) >= table.size - 2
        maps = [each for pid in workers() for each in psutil.Process(pid).memory_maps()]
    assert 0.9 < sum(each.pss for each in maps if "shmloader-job" in each.path) / table.size < 1.1
    assert table.all()


def test_shards_may_refill_one_captured_array():
    canvas = np.zeros(100_000, np.int32)

    def read(shard):
        for i in range(25):
            canvas[:] = 25 * shard + i
            yield canvas

    with sl.Loader(sl.from_generator(read, 4), batch_size=10, shuffle=40, num_workers=2) as loader:
        rows = np.concatenate(list(loader))
    assert sorted(rows.min(1)) == sorted(rows.max(1)) == list(range(100))


def test_captured_arrays_of_every_layout():
    grid = np.arange(40_000).reshape(200, 200)
    arrays = [grid, grid.T, grid[::-2, ::3], grid.astype(">f4"), np.array(7), grid[:0], grid.astype("M8[s]")]
    arrays += [
        np.array([{}, "a"]),
        np.ma.masked_equal(grid, 5),
        np.zeros(9999, "i4,f8"),
        np.frombuffer(b"8" * 8),
    ]

    def describe():
        return repr([(type(a), a.dtype, a.shape, a.tolist()) for a in arrays])

    assert in_worker(describe) == describe()


@pytest.mark.parametrize("mode", ["r", "r+", "w+", "c"])
def test_a_memory_map_and_its_slices_travel_as_the_path(mode, tmp_path):
    path, values = tmp_path / "table.bin", np.arange(60_000).reshape(300, 200)
    path.write_bytes(bytes(4104) + values.tobytes())
    table = np.memmap(path, values.dtype, mode, 4104, values.shape)
    if mode != "r":
        table[:] = values = values + 1
    cuts = [np.s_[:], np.s_[100:], np.s_[::-3, 5:50:2], np.s_[7]]
    views, rows = [table[cut] for cut in cuts] + [np.asarray(table).T], list(table)

    def look():
        files = {each.path for each in psutil.Process().memory_maps()}
        return (
            [np.array(view) for view in views],
            np.sum(rows),
            str(path) in files,
            len(os.listdir("/dev/fd")),
        )

    seen, total, is_mapped, descriptors = in_worker(look)
    for view, expected in zip(seen, [*(values[cut] for cut in cuts), values.T], strict=True):
        np.testing.assert_array_equal(view, expected)
    assert total == values.sum() and is_mapped == (mode != "c") and descriptors < 30
    np.testing.assert_array_equal(table, values)


def test_a_file_at_the_top_of_a_module_is_read_right_by_seeking(scripts):
    (scripts.folder / "records.bin").write_bytes(b"".join(i.to_bytes(8192, "little") for i in range(400)))
    scripts.write("records.py", SEEKING)
    scripts.run("""
        from records import record

        for workers, method in [(0, "spawn"), (3, "spawn"), (3, "fork")]:
            source = sl.from_sequence(range(400)).map(record)
            assert list(sl.Loader(source, num_workers=workers, start_method=method)) == list(range(400))
    """)


def test_a_module_may_hold_a_lock_and_a_thread(scripts):
    scripts.write(
        "service.py",
        """
        from concurrent.futures import ThreadPoolExecutor

        LOCK, POOL = threading.Lock(), ThreadPoolExecutor(1)
        POOL.submit(int).result()

        def fetch(i):
            with LOCK:
                return POOL.submit(abs, -i).result()
        """,
    )
    scripts.run("""
        import service

        service.POOL.submit(service.LOCK.acquire).result()
        source = sl.from_sequence(range(9)).map(service.fetch)
        assert list(sl.Loader(source, num_workers=2, timeout=20)) == list(range(9))
    """)


def test_fork_inherits_what_cannot_be_sent_and_replaces_workers(scripts):
    scripts.run("""
        from support.processes import is_first

        lock = threading.Lock()

        def work(x):
            if x == 5 and is_first("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            with lock:
                return x

        with sl.Loader(sl.from_sequence(range(9)).map(work), num_workers=2, start_method="fork") as loader:
            assert list(loader) == list(range(9)) and loader.stats().restarts == 1
    """)


def test_workers_have_one_native_thread_and_a_fixed_hash_seed():
    def look():
        import threadpoolctl

        return repr(({pool["num_threads"] for pool in threadpoolctl.threadpool_info()} - {1}, hash("word")))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(in_worker, [look, look])
    assert first == second and first.startswith("(set(),")


def test_workers_reuse_the_memory_of_freed_arrays():
    def faults():
        import resource

        for i in range(101):
            if i == 1:
                before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            _ = len([np.ones(1 << 20, np.uint8) for _ in range(4)])
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert in_worker(faults) < 2000


def test_a_scripts_cached_function_reaches_the_workers(scripts):
    output = scripts.run("""
        import functools

        @functools.cache
        def table():
            return [1, 2, 3]

        print(list(sl.Loader(lambda: iter(table()), num_workers=1)))
    """)
    assert output == "[1, 2, 3]"
