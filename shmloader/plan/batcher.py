"""Cut the stream of rows into batches and epochs, and know the position after each batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shmloader.arrays import Ints, bounds_of
from shmloader.errors import ConfigError
from shmloader.plan.context import Context, Pass
from shmloader.plan.cuts import Cut, by_bucket, by_length, even_sizes, waiting_rows
from shmloader.plan.draws import permutation
from shmloader.plan.failure import Failure
from shmloader.plan.outline import Outline
from shmloader.plan.passes import Passes
from shmloader.plan.pipeline import open_pass
from shmloader.plan.rows import Rows, concat
from shmloader.plan.stream import Trail

State = dict[str, Any]
"""JSON from which a batcher goes on. `{"pass": n}` is the start of a stream.

pass    the pass whose end is the next epoch's end; in an endless stream, its first pass
rows    the position of the rows that are cut next
index   the batches cut so far; `served` and `passed` count batches and rows after evening and filling
skip    how many batches to drop after that
edges, left, again   for fixed buckets: how many rows of each wait, among the first `again` at `rows`
"""


class Quota(NamedTuple):
    """How a rank comes to take exactly `steps` steps: it drops the batches past them, or splits some."""

    steps: int
    splits: dict[int, int]
    """By a batch's index: into how many."""


class EpochEnd(NamedTuple):
    state: State
    """The start of the next epoch."""


class Bookmark(NamedTuple):
    """The state after any batch of a cut, worked out only if someone asks."""

    start: State
    end: State
    batches: int
    trail: tuple[Trail, int] | None
    """For plain batches: their rows' positions and the batch size, so that a resume repeats nothing."""

    def after(self, batches: int) -> State:
        if batches == self.batches:
            return self.end
        if self.trail is None:
            return {**self.start, "skip": batches}
        trail, size = self.trail
        steps = {"index": batches, "served": batches, "passed": batches * size}
        return {
            **self.start,
            "rows": trail.at(batches * size),
            **{k: self.start[k] + v for k, v in steps.items()},
        }


@dataclass
class Batches:
    """Consecutive batches of one cut."""

    rows: Rows
    bounds: Ints
    real: Ints
    """Each batch's rows that are not filler."""
    bookmark: Bookmark
    first: int = 0
    """The first one's number in the cut."""
    first_row: int = 0

    def __len__(self) -> int:
        return len(self.real)

    def __getitem__(self, which: slice) -> "Batches":
        start, stop, _ = which.indices(len(self))
        bounds = self.bounds[start : stop + 1]
        rows, offset = self.rows[bounds[0] : bounds[-1]], int(bounds[0])
        return Batches(
            rows,
            bounds - offset,
            self.real[which],
            self.bookmark,
            self.first + start,
            self.first_row + offset,
        )


@dataclass
class _Waiting:
    """The rows of fixed buckets that made no full batch."""

    edges: list[int] | None = None
    rows: Rows | None = None
    state: State = field(default_factory=dict)
    """How to find them again."""


class Batcher:
    def __init__(
        self, context: Context, outline: Outline, state: State, quota_of: Callable[[int], Quota | None]
    ) -> None:
        self._context, self._shape, self._outline, self._quota_of = context, context.shape, outline, quota_of
        self.epoch: int = state["pass"]
        last = math.inf if self._shape.endless else self.epoch
        self.rows = Passes(partial(open_pass, context, outline), self.epoch, last, state.get("rows"))
        self.served: int = state.get("served", 0)
        self._index, self._passed, self._skip = (state.get(key, 0) for key in ("index", "passed", "skip"))
        self._waiting = _Waiting(
            state.get("edges"), None, {k: state[k] for k in ("rows", "left", "again") if "left" in state}
        )
        self._cut: Batches | None = None

    def want(self) -> int:
        """The rows that the next cut needs at the least."""
        again = 0 if self._waiting.rows else self._waiting.state.get("again", 0)
        return int(self._shape.rows * (1 + self._skip * (not self._shape.buckets)) + again)

    def in_hand(self) -> int:
        return len(self._cut.rows) if self._cut else 0

    def take(self, most: int) -> Batches | EpochEnd | Failure | None:
        """Up to `most` batches, or what ends the epoch, or None if more rows must come first."""
        while not self._cut:
            cut = self._next_cut(most + self._skip)
            if not isinstance(cut, Batches):
                return cut
            skipped = min(self._skip, len(cut))
            self._cut, self._skip = cut[skipped:], self._skip - skipped
        taken, self._cut = self._cut[:most], self._cut[most:] or None
        return taken

    def _state(self) -> State:
        state = {
            "pass": self.epoch,
            "rows": self.rows.position(),
            "index": self._index,
            "served": self.served,
        }
        return {**state, "passed": self._passed, "edges": self._waiting.edges, **self._waiting.state}

    def _next_cut(self, most: int) -> Batches | EpochEnd | Failure | None:
        shape, source = self._shape, self.rows
        if not self._find_waiting_rows():
            return source.failure
        start, size = self._state(), shape.rows
        is_last = source.ended and not source.failure and not shape.rolls
        least = 1 if shape.has_token_budget else size
        if source.ready >= least or (
            source.ready and source.ended and shape.counts_by_length and not source.failure
        ):
            if shape.buckets:
                rows, cut = self._bucketed(least)
                return self._finish(rows[cut.order], cut.sizes, cut.sizes, start)
            sizes = np.full(min(source.ready // size, most), size)
            trail = source.trail(len(sizes) * size)
            return self._finish(source.take(len(sizes) * size), sizes, sizes, start, trail)
        if is_last and (source.ready or self._waiting.rows):
            return self._short_batches(start)
        if source.failure or not source.ended:
            return source.failure
        self.epoch += 1
        self._index = self.served = self._passed = 0
        source.extend()
        if not shape.rolls:
            self._waiting = _Waiting()
        return EpochEnd(self._state() if shape.rolls else {"pass": self.epoch})

    def _find_waiting_rows(self) -> bool:
        """After a resume, read the window that they were left from."""
        waiting = self._waiting
        if waiting.state and not waiting.rows:
            if self.rows.ready < waiting.state["again"]:
                return False
            window = self.rows.take(waiting.state["again"])
            waiting.rows = window[
                waiting_rows(_lengths(window), waiting.edges or [], waiting.state["left"])
            ].compact()
        return True

    def _bucketed(self, least: int) -> tuple[Rows, Cut]:
        shape, rule, waiting = self._shape, self._shape.buckets, self._waiting
        assert rule is not None
        count = 0
        for piece in self.rows.pieces:  # each piece is a window, or what was left of one
            if (count := count + len(piece)) >= least:
                break
        position = self.rows.position()
        rows = self.rows.take(count if shape.counts_by_length else count - count % shape.rows)
        if rule.is_fixed and waiting.edges is None:
            known = self._outline.known_lengths()
            waiting.edges = rule.edges_for(_lengths(rows) if known is None else known)
        edges = waiting.edges or []
        if shape.has_token_budget:
            cut = rule.by_tokens(_lengths(rows), edges, shape.batch_size)
        elif not rule.is_fixed:
            cut = Cut(by_length(_lengths(rows)), even_sizes(len(rows), shape.rows))
        else:
            fresh, rows = rows, concat([waiting.rows, rows]) if waiting.rows else rows
            cut, (left_rows, left) = by_bucket(
                _lengths(rows), len(rows) - len(fresh), edges, rule.batch_sizes(edges, shape.rows)
            )
            waiting.rows = rows[left_rows].compact()
            waiting.state = (
                {"rows": position, "left": left.tolist(), "again": len(fresh)} if left.any() else {}
            )
        if shape.shuffle:
            key = Pass(self._context, self.epoch).key(-1, "batches", self._index)
            cut = cut.rearranged(permutation(key, len(cut.sizes)))
        return rows, cut

    def _short_batches(self, start: State) -> Batches | Failure:
        shape, waiting = self._shape, self._waiting
        if waiting.rows and shape.buckets:
            left = np.array(waiting.state["left"])
            rows, sizes = waiting.rows, left[left > 0]
            full = shape.buckets.batch_sizes(waiting.edges or [], shape.rows)[left > 0]
            waiting.rows, waiting.state = None, {}
        else:
            sizes, full = np.array([self.rows.ready]), np.array([shape.rows])
            rows = self.rows.take(self.rows.ready)
        if shape.last_batch == "error":
            short = f"the epoch ends with a batch of {sizes[0]} samples, short of batch_size={full[0]}"
            return Failure.of(
                ConfigError(f'{short}, and last_batch="error". Choose "keep", "drop", "fill" or "roll".')
            )
        kept = 0 if shape.last_batch == "drop" else len(sizes)
        return self._finish(rows, sizes[:kept], full[:kept], start)

    def _finish(
        self, rows: Rows, sizes: Ints, full: Ints, start: State, trail: Trail | None = None
    ) -> Batches:
        """Bring the batches in step with the other ranks', and fill them."""
        first, self._index = self._index, self._index + len(sizes)
        if quota := self._quota_of(self.epoch):
            sizes, full = sizes[: max(quota.steps - first, 0)], full[: max(quota.steps - first, 0)]
            if any(first <= index < self._index for index in quota.splits):
                parts = np.array([quota.splits.get(first + i, 1) for i in range(len(sizes))])
                place = np.arange(parts.sum()) - np.repeat(bounds_of(parts)[:-1], parts)
                sizes = (np.repeat(sizes + parts - 1, parts) - place) // np.repeat(parts, parts)
                full, trail = np.repeat(full, parts), None
        bounds = bounds_of(sizes)
        if self._shape.last_batch == "fill" and (sizes < full).any():
            filled = [
                a + np.arange(n) % size if size else np.full(n, a - 1)
                for a, size, n in zip(bounds, sizes, full, strict=False)
            ]
            rows, bounds = rows[np.concatenate(filled)], bounds_of(full)
        self.served += len(sizes)
        self._passed += int(bounds[-1])
        bookmark = Bookmark(start, self._state(), len(sizes), (trail, self._shape.rows) if trail else None)
        return Batches(rows, bounds, sizes, bookmark)


def _lengths(rows: Rows) -> Ints:
    assert rows.lengths is not None
    return rows.lengths
