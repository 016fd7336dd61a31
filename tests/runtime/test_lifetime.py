"""Nothing is left behind, wherever the loader is opened and however the program ends."""

import itertools
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.processes import coordinator, descendants, is_running, running_in, wait_until

import shmloader as sl

pytestmark = pytest.mark.usefixtures("nothing_left")


def stuck(*first):
    yield from first
    time.sleep(600)


@pytest.mark.parametrize("victims", ["caller", "caller and coordinator"])
def test_sigkill_ends_workers_that_spin_in_c_though_a_fork_of_the_caller_lives(victims, scripts):
    caller = scripts.start("""
        import ctypes, re

        def read(shard):
            yield shard
            time.sleep(0.2)
            re.match("(a+)+b", "a" * 99)

        loader = sl.Loader(sl.from_generator(read, 2), num_workers=2)
        next(iter(loader))
        if not (child := ctypes.PyDLL(None).fork()):  # behind Python's back, so it keeps the socket
            sys.stdin.read()
            os._exit(0)
        time.sleep(0.25)
        print(child)
        time.sleep(60)
    """)
    child = int(caller.stdout.readline())
    (leader,) = [process for process in psutil.Process(caller.pid).children() if process.pid != child]
    assert len(running_in(leader.pid)) >= 3
    if "coordinator" in victims:
        leader.kill()
    caller.kill()
    wait_until(lambda: not running_in(leader.pid))
    assert is_running(child)
    scripts.finish(caller, code=-signal.SIGKILL)


@pytest.mark.parametrize("options", ["num_workers=2", "num_workers=0", "num_workers=2, start_method='fork'"])
def test_ctrl_c_raises_once_and_a_new_loop_works(options, scripts):
    output = scripts.run(f"""
        def work(x):
            time.sleep(0.001)
            return x

        with sl.Loader(sl.from_sequence(range(60)).map(work), batch_size=4, {options}) as loader:
            for delay in (0.01, 0.02, 0.04):
                try:
                    threading.Timer(delay, os.killpg, (0, signal.SIGINT)).start()
                    for batch in loader.forever():
                        pass
                except KeyboardInterrupt:
                    print(np.concatenate(list(loader)).tolist() == list(range(60)))
    """)
    assert output.split() == ["True"] * 3


def test_ctrl_c_does_not_reach_a_coordinator_that_has_just_been_forked(scripts):
    scripts.run("""
        setsid = os.setsid
        os.setsid = lambda: (os.kill(os.getpid(), signal.SIGINT), setsid())
        with sl.Loader(range(5), num_workers=1, start_method="fork") as loader:
            assert list(loader) == list(range(5))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
    """)


def test_an_interrupt_at_any_moment_leaves_the_next_epoch_whole(scripts):
    scripts.run("""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        data = np.arange(300)[:, None].repeat(2000, 1)
        with sl.Loader(data, batch_size=3, shuffle=True, num_workers=2, start_method="fork") as loader:
            for i in range(25):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001 + i / 5000)
                    for batch in loader.forever():
                        pass
                except KeyboardInterrupt:
                    assert sorted(np.concatenate([batch[:, -1] for batch in loader])) == list(range(300))
    """)


@pytest.mark.parametrize("workers", [0, 1])
def test_letting_go_of_memory_runs_no_python_code_that_could_swallow_an_interrupt(scripts, workers):
    scripts.run(f"""
        import gc, sys
        source = sl.from_generator(lambda shard: (np.full(5000, i + shard) for i in range(200)), shards=2)
        with sl.Loader(source, batch_size=4, num_workers={workers}) as loader:
            kept = list(loader)[::10], loader._cursor.feed._link
        del loader
        gc.collect()
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
        del kept
        gc.collect()
        sys.setprofile(None)
        assert calls == [], calls
    """)


def test_sigint_to_the_loaders_own_processes_is_ignored():
    before = descendants()
    with sl.Loader(np.arange(100), batch_size=10, num_workers=2) as loader:
        for _ in range(2):
            for pid in descendants() - before:
                os.kill(pid, signal.SIGINT)
            assert np.concatenate(list(loader)).tolist() == list(range(100))
        assert loader.stats().restarts == 0


def test_close_ends_a_worker_that_ignores_sigterm_and_all_that_it_started():
    def read():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        yield from stuck(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)

    with sl.Loader(read, num_workers=1) as loader:
        helper, started = next(iter(loader)), time.monotonic()
        everyone = {process.pid for process in coordinator().children(recursive=True)}
    assert time.monotonic() - started < 3
    assert helper in everyone and not any(map(psutil.pid_exists, everyone))
    loader.close()


def test_close_ends_a_coordinator_that_is_stopped(monkeypatch):
    monkeypatch.setattr("shmloader.runtime.links._CLOSE_SECONDS", 0.1)
    with sl.Loader(itertools.count, num_workers=1) as loader:
        next(iter(loader))
        (leader := coordinator()).suspend()
    wait_until(lambda: not running_in(leader.pid))


def test_close_runs_the_finally_blocks_of_open_generators(tmp_path):
    def read(shard):
        try:
            yield from itertools.count(shard)
        finally:
            (tmp_path / str(shard)).touch()

    with sl.Loader(sl.from_generator(read, 3), batch_size=3, num_workers=2) as loader:
        next(iter(loader))
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2"]


def test_a_loader_that_is_dropped_ends_its_processes():
    before = descendants()
    batch = next(iter(sl.Loader(itertools.count, batch_size=3, num_workers=1)))
    assert descendants() == before and batch.tolist() == [0, 1, 2]


def test_exit_with_loaders_open_is_silent(scripts):
    code = """
        import itertools

        def stuck():
            yield 0
            time.sleep(60)

        rows = lambda: (np.full(50_000, i) for i in itertools.count())
        loaders = [sl.Loader(rows, batch_size=2, num_workers=workers) for workers in (0, 2)]
        loops = list(map(iter, loaders))
        batches = list(map(next, loops))
        waiting = iter(sl.Loader(stuck, num_workers=1))
        next(waiting)
        threading.Thread(target=next, args=(waiting,), daemon=True).start()
        unused = sl.Loader(rows, num_workers=1).__enter__()
    """
    assert scripts.run(code, flags=["-X", "dev"]) == ""


def test_a_loader_outlives_the_thread_that_opened_it():
    def numbers(n):
        return sl.Loader(lambda: range(n), num_workers=1).__enter__()

    with ThreadPoolExecutor(2) as pool:
        loaders = list(pool.map(numbers, [3, 4]))
    assert [list(loader) for loader in loaders] == [[0, 1, 2], [0, 1, 2, 3]]
    for loader in loaders:
        assert loader.stats().restarts == 0
        loader.close()


@pytest.mark.parametrize("source", [lambda: stuck(np.ones(9)), lambda: itertools.repeat(np.ones(50_000))])
def test_close_from_another_thread_ends_the_loop_with_an_error(source):
    with sl.Loader(source, num_workers=1) as loader:
        batches = iter(loader)
        next(batches)
        (closer := threading.Timer(0.05, loader.close)).start()
        with pytest.raises(sl.LoaderError, match="closed"):
            for batch in batches:
                assert batch.all()
        closer.join()


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_from_another_thread_disturb_nothing(workers):
    source = sl.from_generator(lambda: range(5000), replay=False)
    with sl.Loader(source, batch_size=5, num_workers=workers, prefetch_batches=4) as loader:
        before, done = descendants(), threading.Event()

        def watch():
            return [loader.stats().samples for _ in iter(lambda: done.wait(0.001), True)]

        with ThreadPoolExecutor(1) as pool:
            counts = pool.submit(watch)
            try:
                assert np.concatenate(list(loader)).tolist() == list(range(5000))
            finally:
                done.set()
        assert counts.result() == sorted(counts.result()) and before <= descendants()


def test_a_signal_handler_may_ask_for_stats_and_a_state(scripts):
    scripts.run("""
        def on_alarm(*_):
            states.append((loader.stats(), loader.state_dict()))
            signal.setitimer(signal.ITIMER_REAL, 0.002)

        states = []
        signal.signal(signal.SIGALRM, on_alarm)
        with sl.Loader(lambda: range(500), batch_size=5, num_workers=1, prefetch_batches=2) as loader:
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            assert np.concatenate(list(loader)).tolist() == list(range(500))
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        assert states
    """)


def test_it_works_inside_pool_workers_and_around_a_pool_of_its_own(scripts):
    output = scripts.run("""
        import multiprocessing

        def square(x):
            return x * x

        def read():
            with multiprocessing.get_context("fork").Pool(2) as pool:
                yield from pool.imap(square, range(5))

        def total(_):
            with sl.Loader(read, num_workers=1) as loader:
                return sum(loader)

        if __name__ == "__main__":
            print(total(0))
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(total, [0]))
    """)
    assert output.split() == ["30"] * 3


def test_a_fork_of_the_caller_keeps_its_batch_and_harms_nothing(scripts):
    output = scripts.run("""
        data = np.arange(400)[:, None].repeat(5000, 1)
        reader, writer = os.pipe()
        with sl.Loader(data, batch_size=4, num_workers=2, memory="4MiB") as loader:
            seen = []
            for batch in loader:
                seen += batch[:, 0].tolist()
                if len(seen) == 8 and not (child := os.fork()):
                    os.read(reader, 1)
                    print((batch == data[4:8]).all())
                    try:
                        list(loader)
                    except sl.LoaderError as error:
                        print("forked" in str(error))
                    sys.exit()
                if len(seen) == 12 and not os.fork():
                    batch[:] = -1
                    sys.exit()
                if len(seen) == 12:
                    os.wait()
                    print((batch == data[8:12]).all())
        os.write(writer, b".")
        os.waitpid(child, 0)
        print(seen == list(range(400)))
    """)
    assert output.split() == ["True"] * 4


def test_a_daemon_with_closed_streams_and_odd_settings(scripts):
    scripts.run("""
        import socket

        def read():
            for i in range(5):
                os.write(1, b"noise from a C library")
                yield i

        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        socket.setdefaulttimeout(0.001)
        os.close(0)
        os.close(1)
        for method in ("spawn", "fork"):
            with sl.Loader(read, num_workers=2, start_method=method) as loader:
                assert list(loader) == list(range(5))
    """)
