"""Read a generator in stretches, and replay it to where another worker was."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from shmloader import checks
from shmloader.columns.batches import table_of_batch
from shmloader.columns.capture import Capture
from shmloader.columns.column import LARGE_ROW, WIDE_ROW, gather
from shmloader.columns.leaves import Objects
from shmloader.columns.table import Table
from shmloader.errors import ConfigError, LoaderError, WorkerError
from shmloader.plan.orders import Read
from shmloader.sources.generators import Generated
from shmloader.work.arena import Arena


class Diverged(Exception):
    """A replay did not give what the first run gave."""

    def error(self, resumed: bool) -> LoaderError:
        if resumed:
            return ConfigError(
                f"the state was saved from other data: {self}. If the generator cannot "
                "repeat itself, pass replay=False."
            )
        return WorkerError(
            f"a worker died and its generator was replayed, but {self}. Make it repeatable (draw from "
            "shmloader.rng(), sort listings), or pass replay=False."
        )


class Shard:
    """An open generator. Another thread may `flush` while `pull` is blocked in it."""

    def __init__(self, source: Generated, order: Read) -> None:
        self.position = 0
        """The samples that have been flushed or skipped."""
        self.ended = False
        self.first: int | None = None
        self.second: int | None = None
        self.stop: list[bool] = []
        self.lock = threading.RLock()
        self._limit = source.max_per_shard
        if callable(self._limit):
            drawn = self._limit(np.random.default_rng(order.key))
            self._limit = checks.integer("the result of max_per_shard", drawn, 0)
        self._items: Iterator[Any] = source.open(order.shard)

    def begin(self, store: Arena | None) -> None:
        """Start a stretch."""
        self.stop = []

    def pull(self, count: int, deadline: float) -> None:
        """Capture so many samples more, or fewer if the time is up or the shard ends."""
        target = self.seen() + count
        self._pull(min(target, self._limit) if isinstance(self._limit, int) else target, deadline)
        self.ended |= self.seen() == self._limit

    def pull_first(self) -> None:
        """Its digest is taken before other samples can widen its schema."""
        self.pull(1, np.inf)
        self.first = self._digest_so_far() if self.seen() else None

    def seen(self) -> int:
        raise NotImplementedError

    def flush(self) -> tuple[list[Table], int | None]:
        """What has been captured, and a digest of it if a replay can be expected to give the same."""
        with self.lock:
            tables, digest = self._flush()
            for table in tables:
                if self.position <= 1 < self.position + table.count:
                    self.second = _digest([table.take(slice(1 - self.position, 2 - self.position))])
                self.position += table.count
        return tables, digest

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._items.close()  # type: ignore[attr-defined]

    def replay(self, order: Read) -> None:
        for check in order.checks:
            if check.start >= self.position:
                self._skip_to(check.start)
                self.begin(None)
                if check.start == 0:
                    self.pull_first()  # as the first time, since an item's digest depends on where it is cut
                self.pull(check.start + check.size - self.seen(), np.inf)
                digest = self.flush()[1]
                if self.position == check.start + check.size and not _agree(digest, check.digest):
                    raise Diverged(
                        "it yields something else than before among samples "
                        f"{check.start} to {self.position - 1}"
                    )
        self._skip_to(order.start)
        if self.position < order.start:
            raise Diverged(f"it ends after {self.position} samples, and had {order.start} or more before")

    def _digest_so_far(self) -> int:
        raise NotImplementedError

    def _flush(self) -> tuple[list[Table], int | None]:
        raise NotImplementedError

    def _pull(self, target: int, deadline: float) -> None:
        raise NotImplementedError

    def _skip_to(self, position: int) -> None:
        raise NotImplementedError


class SampleShard(Shard):
    _capture = Capture()

    def begin(self, store: Arena | None) -> None:
        with self.lock:
            self._capture, self._was_flushed = Capture(store=store), False
            self._capture.lock, self.stop = self.lock, self._capture.stop

    def seen(self) -> int:
        with self.lock:
            return self.position + len(self._capture)

    def _digest_so_far(self) -> int:
        return _digest([self._capture.peek()]) | self._capture.widened

    def _flush(self) -> tuple[list[Table], int | None]:
        table = self._capture.flush()
        if table is None:
            return [], None
        # A schema that was widened for earlier samples would not be in a replay of these alone.
        is_comparable = not (self._capture.widened and self._was_flushed)
        self._was_flushed = True
        return [table], _digest([table]) | self._capture.widened if is_comparable else None

    def _pull(self, target: int, deadline: float) -> None:
        step, seen = 4, self.seen()
        while seen < target:
            expected = min(seen + step, target)
            self._capture.add(islice(self._items, expected - seen))
            step, seen = min(4 * step, 2048), self.seen()
            if self.stop:
                break
            self.ended = seen < expected
            if self.ended or time.perf_counter() > deadline:
                break

    def _skip_to(self, position: int) -> None:
        for _ in islice(self._items, position - self.position):
            self.position += 1


class BatchShard(Shard):
    """Each item holds many samples."""

    def __init__(self, source: Generated, order: Read) -> None:
        super().__init__(source, order)
        self._tables: list[Table] = []
        self._store: Arena | None = None
        self._rest: Table | None = None
        self._is_borrowed = False
        """Whether the rest of the latest item still lies in the generator's own arrays."""

    def begin(self, store: Arena | None) -> None:
        self.stop, self._store = [], store

    def seen(self) -> int:
        with self.lock:
            return self.position + sum(table.count for table in self._tables)

    def _digest_so_far(self) -> int:
        return _digest(self._tables)

    def _flush(self) -> tuple[list[Table], int | None]:
        tables, self._tables = self._tables, []
        if self._rest and self._is_borrowed:
            self._rest, self._is_borrowed = self._copied(self._rest), False
        return tables, _digest(tables) if tables else None

    def _pull(self, target: int, deadline: float) -> None:
        seen = self.seen()
        while seen < target and (table := self._next(target - seen)):
            with self.lock:
                self._tables.append(self._kept(table))
            seen += table.count
            if self.stop or time.perf_counter() > deadline:
                break

    def _kept(self, table: Table) -> Table:
        return self._copied(self._store.place(table, in_slot=True) if self._store else table)

    def _copied(self, table: Table) -> Table:
        """With no column left in the generator's own arrays."""
        stored = self._store.memory if self._store else None
        return replace(
            table, columns=[each if each.data is stored else each.copy() for each in table.columns]
        )

    def _skip_to(self, position: int) -> None:
        while self.position < position and (table := self._next(position - self.position)):
            self.position += table.count

    def _next(self, most: int) -> Table | None:
        table = self._rest or next(filter(None, map(table_of_batch, self._items)), None)
        with self.lock:
            self._is_borrowed |= self._rest is None
            self.ended, self._rest = table is None, None
            if table and table.count > most:
                table, self._rest = table.take(slice(most)), table.take(slice(most, None))
        return table


def _agree(digest: int | None, expected: int) -> bool:
    """The lowest bit says whether the schema was widened. If only one was, the bytes cannot be compared."""
    return digest is None or digest == expected or bool((digest ^ expected) & 1)


def _digest(tables: Sequence[Table]) -> int:
    """An even number that JSON can hold. Of wide rows, only sizes and some middles and ends count."""
    total = 0
    for place, table in enumerate(tables):
        for leaf, column in zip(table.schema.leaves, table.columns, strict=True):
            nbytes = column.nbytes()
            digest = xxhash.xxh3_64(seed=nbytes + (place << 40))
            least = WIDE_ROW * table.count if table.count > 1 else LARGE_ROW  # saved states have those of one
            if nbytes >= least and not isinstance(leaf, Objects):
                starts, sizes = column.row_starts(), column.row_bytes() or column.sizes()
                if isinstance(sizes, int):
                    starts = starts[:: max(LARGE_ROW // sizes, 1)]
                else:
                    starts, sizes = starts[sizes >= 64], sizes[sizes >= 64]
                places = np.concatenate([starts, starts + (sizes - 64) // 2, starts + (sizes - 64)])
                gather(column.data, places, probes := np.empty((len(places), 64), np.uint8))
                digest.update(probes.data)
            elif not isinstance(leaf, Objects) or b"cloudpickle" not in column.packed().tobytes():
                digest.update(column.packed().data)  # but not a class by value, whose pickle has a random id
            else:
                continue
            total += digest.intdigest()  # a sum, since the order of a dict's keys must not count
    return total % (1 << 51) << 1
