"""How far ahead of the caller the plan works. None of this shows in the batches.

A task costs a few hundred microseconds besides its work, which asks for large tasks. Touching a page
of the ring for the first time costs many copies of it, which asks for short queues.
"""

from shmloader.plan.context import Context
from shmloader.plan.outline import Arrays, Outline, Shards
from shmloader.plan.settings import WINDOW_BYTES

_SAMPLE_QUEUE_ROWS = 1 << 18
_SAMPLE_QUEUE_BYTES = 64 << 20
_QUEUE_SECONDS = 2.0
"""A queue of its default size holds no more than the workers can make in this time."""
_GROUP_BYTES = 32 << 20
_LENT_GROUP_BYTES = WINDOW_BYTES * 9 // 16  # so that two hold a window, although they round down
_GROUP_ROWS = 1 << 15, 1 << 17
_GROUP_SECONDS = 0.04
"""A group's limit in rows is as many as take this much work in all stages, within those bounds."""
_GROUP_BATCHES = 1024
_CAUTIOUS_ROWS = 1024


class Queues:
    def __init__(self, context: Context, outline: Outline) -> None:
        self.rows_cut = 0
        self._context, self._settings, self._shape = context, context.settings, context.shape
        self._scheduler, self._assembly = context.scheduler, context.paces["assemble", -1]
        parts = list(outline.parts())
        self._stored_bytes = max((part.sample_bytes for part in parts if isinstance(part, Arrays)), default=0)
        has_live_iterator = any(isinstance(part, Shards) and part.in_caller for part in parts)
        self._caller_reads = self._settings.workers == 0 or has_live_iterator

    def is_cautious(self) -> bool:
        """Whether to read only what the next batch needs, since the source may yet block the caller."""
        return self._caller_reads and self.rows_cut < _CAUTIOUS_ROWS

    def samples(self) -> int:
        """The samples to keep ahead of the window.

        A default queue also lets reads go on past that.
        """
        context, asked = self._context, self._settings.prefetch_samples
        sample_bytes = self._sample_bytes()
        fitting = context.spare_bytes() // 4 // sample_bytes
        if asked is not None:
            return min(asked, fitting)
        by_time = _QUEUE_SECONDS / self._seconds_per_sample()
        by_bytes = _SAMPLE_QUEUE_BYTES * self._roominess() / sample_bytes
        rows = int(min(fitting, _SAMPLE_QUEUE_ROWS, by_bytes, by_time))
        if self._caller_reads:
            return 0 if self.is_cautious() else min(rows, self.rows_cut // 8)
        context.slack = rows
        return max(rows // 4, 2 * self._scheduler.target)

    def batches(self) -> int:
        fitting = max(int(self._context.spare_bytes() / 4 / self._batch_bytes()), 1)
        if self._settings.prefetch_batches is not None:
            return min(max(self._settings.prefetch_batches, 1), fitting)
        workers = self._scheduler.target
        seconds = self._seconds_per_sample() * self._shape.rows + (self._assembly.seconds or 0) / workers
        by_time = max(int(_QUEUE_SECONDS / seconds), 2 * workers)
        return min(self._best_group() * self._groups(), by_time, fitting)

    def group(self, most_queued: int) -> int:
        """How many batches share a task and a message."""
        if self._shape.starved or self._settings.timeout.add:
            return 1  # both must know of each batch that the caller takes
        return max(min(self._best_group(), most_queued // self._groups()), 1)

    def _groups(self) -> int:
        """One for each worker, and some that wait for a worker or the caller. Lent ones are made at once."""
        return 2 if self._context.is_lending else self._scheduler.target + 3

    def _best_group(self) -> int:
        most_bytes = _LENT_GROUP_BYTES if self._context.is_lending else _GROUP_BYTES * self._roominess()
        by_cost = self._assembly.count(most_bytes)
        seconds = self._seconds_per_sample() * self._scheduler.target
        rows = min(max(int(_GROUP_SECONDS / seconds), _GROUP_ROWS[0]), _GROUP_ROWS[1])
        return max(min(by_cost, rows // self._shape.rows, _GROUP_BATCHES), 1)

    def _roominess(self) -> int:
        """With no large window in the ring, the queues can have some of the pages that it would touch."""
        context = self._context
        in_ring = (pace.nbytes / pace.outputs for pace in context.paces.values() if pace.sample_bytes)
        return 2 if context.window_samples * max(in_ring, default=0) < WINDOW_BYTES / 2 else 1

    def _batch_bytes(self) -> float:
        return self._assembly.nbytes or self._sample_bytes() * self._shape.rows

    def _sample_bytes(self) -> int:
        return max(self._stored_bytes, 16, *(pace.sample_bytes for pace in self._context.paces.values()))

    def _seconds_per_sample(self) -> float:
        paces = (
            pace for (kind, _), pace in self._context.paces.items() if kind not in ("assemble", "sampler")
        )
        # In a mix, a source's work counts by its share of the samples.
        mixed, seconds = self._context.mixed.total(), 0.0
        for pace in paces:
            seconds += (
                (pace.seconds or 0) / pace.outputs * (min(pace.tally.outputs / mixed, 1) if mixed else 1)
            )
        return seconds / self._scheduler.target + 1e-9
