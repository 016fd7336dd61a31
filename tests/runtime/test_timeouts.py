import ctypes
import itertools
import os
import threading
import time

import numpy as np
import pytest
from support.processes import coordinator, descendants, is_first, ring_bytes, wait_until

import shmloader as sl

pytestmark = pytest.mark.usefixtures("nothing_left")


def gated(gate):
    def wait_at_the_gate():
        while not gate.exists():
            time.sleep(0.01)

    def read(shard):
        yield from range(10)
        wait_at_the_gate()
        yield from range(10, 20)

    return sl.from_generator(read, ["east"])


def patiently(batches):
    while True:
        try:
            return next(batches, None)
        except sl.LoaderTimeout:
            pass


def test_take_shows_the_stack_and_loses_nothing(tmp_path):
    with sl.Loader(gated(tmp_path / "gate"), num_workers=1, timeout=0.3) as loader:
        batches = iter(loader)
        assert [patiently(batches) for _ in range(10)] == list(range(10))
        for _ in range(2):
            with pytest.raises(TimeoutError, match=r"(?s)shard 'east'.*in read\n.*in wait_at_the_gate"):
                next(batches)
        (tmp_path / "gate").touch()
        assert list(iter(lambda: patiently(batches), None)) == list(range(10, 20))


def test_the_samples_before_a_block_arrive_through_map_and_batching(tmp_path):
    source = gated(tmp_path / "gate").map(lambda x: -x)
    with sl.Loader(source, batch_size=5, num_workers=1, timeout=10) as loader:
        assert np.concatenate(list(itertools.islice(loader, 2))).tolist() == [-x for x in range(10)]


def test_take_shows_a_worker_that_holds_the_gil():
    def spin_in_c(x):
        ctypes.PyDLL(None).pause() if x else None
        return x and spin_in_c(x)

    with (
        sl.Loader(sl.from_sequence([0, 1]).map(spin_in_c), num_workers=1, timeout=1) as loader,
        pytest.raises(sl.LoaderTimeout, match="in spin_in_c"),
    ):
        list(loader)


def test_take_shows_an_import_that_hangs(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text(
        "import os, time\n"
        "if os.getsid(0) == os.getppid() != int(os.environ['SESSION']): time.sleep(60)\n"
        "def read(): yield 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SESSION", str(os.getsid(0)))
    import slow_import

    with (
        sl.Loader(slow_import.read, num_workers=1, timeout=1) as loader,
        pytest.raises(sl.LoaderTimeout, match=r'(?s)importing.*slow_import.py", line 2'),
    ):
        list(loader)


def test_silence_is_logged_without_a_timeout(tmp_path, monkeypatch, caplog):
    with sl.Loader(gated(tmp_path / "gate"), num_workers=1) as loader:
        batches = iter(loader)
        assert list(itertools.islice(batches, 10)) == list(range(10))
        monkeypatch.setattr("shmloader.runtime.feed.SILENCE_SECONDS", 0.1)

        def open_gate():
            try:
                wait_until(lambda: caplog.records)
            finally:
                (tmp_path / "gate").touch()

        threading.Thread(target=open_gate).start()
        assert list(batches) == list(range(10, 20))
    assert len(caplog.records) == 1 and "in wait_at_the_gate" in caplog.text


@pytest.mark.parametrize("width", [1, 100_000])
def test_add_frees_everything_and_the_next_call_raises(width):
    before, shared = descendants(), ring_bytes()
    source = sl.from_generator(lambda: (np.full(width, i) for i in itertools.count()))
    with sl.Loader(source, batch_size=2, num_workers=2, timeout=sl.Timeout(add=0.3)) as loader:
        batches = iter(loader)
        for _ in range(10):
            held = next(batches)
            assert held.min() >= 0
        wait_until(lambda: descendants() == before, 10)
        wait_until(lambda: ring_bytes() - shared <= held.nbytes + (1 << 16))
        with pytest.raises(sl.LoaderTimeout, match="`add`"):
            next(batches)
    assert held[:, -1].tolist() == [18, 19]


def test_add_spares_a_caller_that_is_slow_but_steady():
    with sl.Loader(np.arange(8), batch_size=1, num_workers=1, timeout=sl.Timeout(add=0.5)) as loader:
        assert [time.sleep(0.1) or batch.item() for batch in loader] == list(range(8))


def test_task_kills_a_hung_worker_and_redoes_its_work(tmp_path):
    def read():
        for i in range(30):
            if i == 20 and is_first(tmp_path / "hung"):
                ctypes.PyDLL(None).pause()
            yield i

    with sl.Loader(read, num_workers=1, timeout=sl.Timeout(task=0.4)) as loader:
        assert list(loader) == list(range(30))
        assert loader.stats().restarts == 1


def test_task_spares_slow_progress_and_gives_up_on_work_that_always_hangs():
    def read():
        for i in range(8):
            time.sleep(0.06)
            yield i

    with sl.Loader(read, batch_size=8, num_workers=1, timeout=sl.Timeout(task=0.3)) as loader:
        assert next(iter(loader)).tolist() == list(range(8)) and loader.stats().restarts == 0
    source = sl.from_sequence([60]).map(time.sleep)
    with (
        sl.Loader(source, num_workers=1, timeout=sl.Timeout(task=0.1)) as loader,
        pytest.raises(sl.WorkerError, match=r"no progress for 0\.1 s"),
    ):
        list(loader)


def test_a_blocked_loader_sleeps(tmp_path):
    with sl.Loader(gated(tmp_path / "gate"), num_workers=2) as loader:
        assert list(itertools.islice(loader, 10)) == list(range(10))
        before = coordinator().num_ctx_switches().voluntary
        time.sleep(0.3)
        assert coordinator().num_ctx_switches().voluntary - before < 30
