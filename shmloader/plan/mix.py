"""Rows from several streams, in turn or drawn by weight."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from shmloader.arrays import Ints
from shmloader.plan.context import Pass
from shmloader.plan.draws import random_words
from shmloader.plan.outline import Mixed
from shmloader.plan.rows import Rows, concat, take_turns
from shmloader.plan.stream import Opener, Position, Stream, split

_DRAWS = 4096


class Mix(Stream):
    """Its mark is the children in turn, each with its position, and the rows so far."""

    def __init__(self, run: Pass, outline: Mixed, children: Sequence[Opener], position: Position) -> None:
        super().__init__(*split(position))
        self._run, self._outline = run, outline
        weights = outline.weights or [1.0] * len(children)
        (lanes, self._rows), _ = split(
            position, ([(i, None) for i, weight in enumerate(weights) if weight], 0)
        )
        self._numbers = {children[i](before): i for i, before in lanes}
        self._lanes = deque(self._numbers)
        self._weights = {lane: weights[i] for lane, i in self._numbers.items()}
        self._draws: tuple[int, Ints] | None = None

    def _advance(self, want: int) -> None:
        while not self.ended:
            missing, total = self._missing(want), sum(self._weights[lane] for lane in self._lanes)
            least = min(
                self._run.context.slack, 32
            )  # or among many sources, each task would be of one sample
            for lane in self._lanes:
                share = math.ceil(missing * self._weights[lane] / total)
                lane.pump(max(share, least) if share > 0 else share)
            picks = None if self._outline.weights is None else self._picks()
            turn = self._lanes[0 if picks is None else picks[0]]
            if turn.ready and missing > 0:
                before = [lane.taken for lane in self._numbers]
                rows = take_turns(self._lanes) if picks is None else self._take_picked(picks)
                for (lane, i), taken in zip(self._numbers.items(), before, strict=True):
                    self._run.context.mixed[self._outline.children[i].source] += lane.taken - taken
                self._rows += len(rows)
                self._emit(rows)
            elif not turn.drained:
                break
            elif turn.failure or self._outline.stop != "all" or len(self._lanes) == 1:
                return self._end(turn.failure)
            else:
                self._lanes.popleft()
            self._mark([[(self._numbers[lane], lane.position()) for lane in self._lanes], self._rows])
        return None

    def _picks(self) -> Ints:
        """The lane of each of the next rows."""
        number, offset = divmod(self._rows, _DRAWS)
        if self._draws is None or self._draws[0] != number:
            shares = np.cumsum(list(self._weights.values()))
            uniform = random_words(self._run.key(self._outline.source, "mix", number), _DRAWS) / 2.0**64
            self._draws = number, np.searchsorted(shares[:-1] / shares[-1], uniform, "right")
        return self._draws[1][offset:]

    def _take_picked(self, picks: Ints) -> Rows:
        """The picked rows, up to the first that is not ready."""
        for i, lane in enumerate(self._lanes):
            turns = np.flatnonzero(picks == i)
            picks = picks[: turns[lane.ready]] if len(turns) > lane.ready else picks
        counts = np.bincount(picks).tolist()
        rows = concat([lane.take(count) for lane, count in zip(self._lanes, counts, strict=False) if count])
        return rows[picks.argsort(kind="stable").argsort()]
