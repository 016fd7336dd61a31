"""Extra batches of recent samples, for a caller that would otherwise wait."""

from collections import deque

import numpy as np

from shmloader.options import WhenStarved
from shmloader.plan.cuts import by_length
from shmloader.plan.draws import key_of, permutation
from shmloader.plan.rows import Rows, concat
from shmloader.plan.settings import Shape


class Reserve:
    def __init__(self, rule: WhenStarved, shape: Shape) -> None:
        self._rule, self._shape = rule, shape
        self._rows: Rows | None = None
        self._servings = np.empty(0, np.int64)
        self._on_the_way: deque[Rows | None] = deque()
        self.drawn = 0

    def sent(self, rows: Rows | None) -> None:
        """Note a fresh batch on its way to the caller, or with None, the end of an epoch."""
        self._on_the_way.append(rows)
        self._forget_ended_epoch()

    def taken(self) -> None:
        if rows := self._on_the_way.popleft():
            latest = slice(-self._rule.buffer, None)
            self._rows = concat([self._rows, rows] if self._rows else [rows])[latest].compact()
            self._servings = np.r_[self._servings, np.ones(len(rows), np.int64)][latest]
        self._forget_ended_epoch()

    def _forget_ended_epoch(self) -> None:
        while self._on_the_way and self._on_the_way[0] is None:
            self._on_the_way.popleft()
            self._rows, self._servings = None, self._servings[:0]

    def draw(self) -> Rows | None:
        """A full batch of the rows that have been served least, if enough may be served again."""
        if self._rows is None:
            return None
        shape, lengths = self._shape, self._rows.lengths
        chosen = permutation(key_of(shape.seed, "starved", self.drawn), len(self._rows))
        chosen = chosen[by_length(self._servings[chosen])]
        chosen = chosen[self._servings[chosen] < self._rule.limit]
        if len(chosen) < (1 if shape.has_token_budget else shape.rows):
            return None
        if shape.buckets and lengths is not None:
            chosen = chosen[by_length(np.abs(lengths[chosen] - lengths[chosen[0]]))]
            if shape.has_token_budget:
                cut = shape.buckets.by_tokens(lengths[chosen], [], shape.batch_size)
                ends = cut.sizes.cumsum()
                batch = int(ends.searchsorted(cut.order.argmin(), "right"))
                chosen = chosen[cut.order[ends[batch] - cut.sizes[batch] : ends[batch]]]
        chosen = chosen[: shape.batch_size if shape.has_token_budget else shape.rows]
        self._servings[chosen] += 1
        self.drawn += 1
        return self._rows[chosen]
