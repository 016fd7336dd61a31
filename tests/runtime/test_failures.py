"""Users' exceptions, and workers that die."""

import ctypes
import dataclasses
import itertools
import logging
import os
import signal
import sys
import threading
import traceback

import numpy as np
import pytest
from support.processes import coordinator, is_first, running_in, wait_until

import shmloader as sl

pytestmark = pytest.mark.usefixtures("nothing_left")


class Picky(Exception):
    def __init__(self, path, *, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class Locked(OSError):
    def __init__(self):
        super().__init__(11, "held", "c.txt")
        self.lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def until_error(loader, kind):
    """The samples before the error, and all that is printed for it."""
    seen = []
    with pytest.raises(kind) as caught:
        for batch in loader:
            seen += np.ravel(batch).tolist()
    assert type(caught.value) is kind
    return seen, "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_arrives_as_itself_after_the_batches_before_it(workers, tmp_path):
    errors = [
        lambda: KeyError("gone"),
        lambda: Picky("a.txt", line=3),
        Locked,
        lambda: Frozen(7),
        lambda: FileNotFoundError(2, "No such file", "b.txt"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: ExceptionGroup("several", [ValueError(1)]),
    ]

    def faulty_reader(shard):
        yield from range(23)
        raise errors[int((tmp_path / "which").read_text())]()

    source = sl.from_generator(faulty_reader, ["north"], replay=False)  # so that no epoch is read ahead
    with sl.Loader(source, batch_size=5, num_workers=workers) as loader:
        for which, make in enumerate(errors):
            (tmp_path / "which").write_text(str(which))
            seen, text = until_error(loader, type(make()))
            assert seen == list(range(20)) and str(make()) in text
            assert "in faulty_reader" in text and "position 23 of shard 'north'" in text
            assert workers == 0 or "shmloader/work/" not in text


def test_exceptions_of_a_script_can_be_caught_by_their_class(scripts):
    output = scripts.run("""
        class Picky(Exception):
            def __init__(self, path, *, line):
                super().__init__(path)
                self.line, self.lock = line, threading.Lock()

        def parse(x):
            raise Picky("a.txt", line=3)

        try:
            list(sl.Loader(sl.from_sequence(range(5)).map(parse), num_workers=1))
        except Picky as error:
            print(error, error.line, "in parse" in error.__notes__[-1])
    """)
    assert output == "a.txt 3 True"


def test_an_exception_that_cannot_be_rebuilt_keeps_its_name_and_traceback():
    def read():
        class Stubborn(Exception):
            def __new__(cls, needed):
                return super().__new__(cls)

            def __reduce__(self):
                raise TypeError("no")

        yield 0
        raise Stubborn("because")

    with sl.Loader(read, num_workers=1) as loader, pytest.raises(Exception, match="because") as caught:
        list(loader)
    assert "Stubborn: because" in (text := "".join(traceback.format_exception(caught.value)))
    assert "in read" in text


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("stop", "kind"),
    [(lambda: next(iter(())), RuntimeError), (lambda: [][0], IndexError), (sys.exit, sl.WorkerError)],
    ids=["StopIteration", "IndexError", "exit"],
)
def test_an_error_is_never_a_short_epoch(stop, kind, workers):
    source = sl.from_sequence(range(30)).map(lambda x: stop() if x == 17 else x)
    with sl.Loader(source, batch_size=4, num_workers=workers) as loader:
        for _ in range(2):
            assert until_error(loader, kind)[0] == list(range(16))


def test_a_sample_that_cannot_be_sent_is_named():
    def read():
        for i in range(10):
            yield {"id": i, "meta": {"handle": threading.Lock() if i == 6 else None}}

    with (
        sl.Loader(read, batch_size=2, num_workers=1) as loader,
        pytest.raises(sl.SampleError, match=r"(?s)meta\.handle.*position 6"),
    ):
        list(loader)


def test_skipped_samples_are_logged_and_counted_up_to_the_limit(caplog):
    source = sl.from_sequence(range(20)).map(lambda x: die() if x == 3 else x + 0 // (x != 11))
    with caplog.at_level(logging.WARNING), sl.Loader(source, num_workers=2, skip_errors=2) as loader:
        assert list(loader) == [x for x in range(20) if x not in (3, 11)]
        assert loader.stats().skipped == 2
    assert "SIGKILL" in caplog.text and "ZeroDivisionError" in caplog.text
    with sl.Loader(source, num_workers=2, skip_errors=1) as loader:
        assert until_error(loader, ZeroDivisionError)[0] == [0, 1, 2, 4, 5, 6, 7, 8, 9, 10]


@pytest.mark.parametrize(
    ("crash", "words"),
    [(die, "SIGKILL"), (lambda: ctypes.string_at(0), "SIGSEGV"), (lambda: os._exit(0), "code 0")],
    ids=["kill", "segfault", "_exit"],
)
def test_a_sample_that_keeps_killing_is_named_with_the_signal(crash, words):
    source = sl.from_sequence(range(1000)).map(lambda x: crash() if x == 617 else x)
    with sl.Loader(source, batch_size=10, num_workers=2) as loader:
        seen, text = until_error(loader, sl.WorkerError)
    assert seen == list(range(610)) and words in text and "617" in text


def test_a_shard_that_keeps_killing_is_named():
    def read(shard):
        yield from (f"{shard}{i}" for i in range(5))
        if shard == "bad":
            die()

    with sl.Loader(sl.from_generator(read, ["good", "bad"]), num_workers=2) as loader:
        text = until_error(loader, sl.WorkerError)[1]
    assert "SIGKILL" in text and "shard 'bad'" in text


@pytest.mark.parametrize("bad", [0, 5, 11])
def test_of_many_quick_shards_in_one_worker_the_killer_is_named(bad):
    def read(shard):
        for i in range(400):
            yield die() if (shard, i) == (bad, 300) else 12 * i + shard

    with sl.Loader(sl.from_generator(read, 12), batch_size=1, num_workers=1, prefetch_samples=600) as loader:
        seen, text = until_error(loader, sl.WorkerError)
    assert seen == list(range(12 * 300 + bad)) and f"position 300 of shard {bad}" in text


def test_a_batch_that_keeps_killing_is_named():
    options = {"batch_size": 4, "map_batch": lambda batch: die() if 21 in batch else batch}
    with sl.Loader(np.arange(100), num_workers=2, **options) as loader:
        seen, text = until_error(loader, sl.WorkerError)
    assert seen == list(range(20)) and "SIGKILL" in text and "batch 5" in text


def test_many_deaths_with_progress_between_are_survived(tmp_path):
    def read():
        for i in range(200):
            if i % 20 == 19 and is_first(tmp_path / str(i)):
                die()
            yield i

    with sl.Loader(read, batch_size=50, num_workers=1) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(200))
        assert loader.stats().restarts == 10


@pytest.mark.parametrize(
    ("replay", "words"),
    [(True, "yields something else"), (False, "replay=False")],
    ids=["changed", "refused"],
)
def test_a_generator_that_cannot_be_replayed_says_so(replay, words):
    source = sl.from_generator(lambda: itertools.repeat(os.getpid()), replay=replay)
    with sl.Loader(source, batch_size=4, num_workers=1, prefetch_samples=8, prefetch_batches=1) as loader:
        batches = iter(loader)
        os.kill(first := int(next(batches)[0]), signal.SIGKILL)
        seen, text = until_error(batches, sl.WorkerError)
    assert words in text and set(seen) <= {first}


def test_workers_that_die_as_they_import_are_given_up():
    class Poison:
        def __reduce__(self):
            return os.abort, ()

    poison = Poison()
    with sl.Loader(lambda: [poison], num_workers=1) as loader:
        assert "SIGABRT" in until_error(loader, sl.WorkerError)[1]


def test_a_terminated_coordinator_is_named_and_takes_its_workers_along():
    with sl.Loader(itertools.count, batch_size=4, num_workers=2) as loader:
        batches = iter(loader)
        held = next(batches)
        (process := coordinator()).terminate()
        wait_until(lambda: not running_in(process.pid))
        assert "SIGTERM" in until_error(batches, sl.WorkerError)[1]
    assert held.tolist() == [0, 1, 2, 3]
