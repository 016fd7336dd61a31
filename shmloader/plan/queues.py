"""How far ahead of the caller the plan works. None of this shows in the batches."""

from shmloader.plan.context import Context
from shmloader.plan.outline import Arrays, Outline, Shards

_SAMPLE_QUEUE_BYTES = 32 << 20
_BATCH_QUEUE_BYTES = 16 << 20
_QUEUE_SECONDS = 2.0
"""A queue of its default size holds no more than the workers can make in this time."""
_GROUP_BYTES = 2 << 20
_GROUP_ROWS = 1 << 14


class Queues:
    def __init__(self, context: Context, outline: Outline) -> None:
        self.rows_cut = 0
        self._context, self._settings, self._shape = context, context.settings, context.shape
        self._scheduler, self._assembly = context.scheduler, context.paces["assemble", -1]
        parts = list(outline.parts())
        self._stored_bytes = max((part.sample_bytes for part in parts if isinstance(part, Arrays)), default=0)
        self._caller_reads = self._settings.workers == 0 or any(
            isinstance(p, Shards) and p.in_caller for p in parts
        )

    def is_cautious(self) -> bool:
        """Whether to read only what the next batch needs, because the source may yet prove to block the
        caller.
        """
        return self._caller_reads and self.rows_cut < 1024

    def samples(self) -> int:
        if self._caller_reads and self._settings.prefetch_samples is None:
            return min(self._rows_within(_SAMPLE_QUEUE_BYTES), self.rows_cut // 16 * (not self.is_cautious()))
        if self._settings.prefetch_samples is not None:
            return min(
                self._settings.prefetch_samples, self._context.spare_bytes() // 4 // self._sample_bytes()
            )
        return max(self._rows_within(_SAMPLE_QUEUE_BYTES), 2 * self._scheduler.target)

    def batches(self) -> int:
        batch_bytes = self._assembly.nbytes or self._sample_bytes() * self._shape.rows
        fitting = max(int(self._context.spare_bytes() / 4 / batch_bytes), 1)
        if self._settings.prefetch_batches is not None:
            return min(max(self._settings.prefetch_batches, 1), fitting)
        by_size = min(_BATCH_QUEUE_BYTES / batch_bytes, _QUEUE_SECONDS / self._seconds_per_batch(), 4096)
        return min(max(int(by_size), 2 * self._scheduler.target), fitting)

    def group(self, most_queued: int) -> int:
        """How many batches share a task and a message."""
        if self._shape.starved or self._settings.timeout.add:
            return 1  # both must know of each batch that the caller takes
        by_cost = self._assembly.count(min(_GROUP_BYTES, self._context.task_bytes()))
        return max(
            min(by_cost, most_queued // (2 * self._scheduler.target), _GROUP_ROWS // self._shape.rows), 1
        )

    def _sample_bytes(self) -> int:
        return max(self._stored_bytes, 16, *(pace.sample_bytes for pace in self._context.paces.values()))

    def _seconds_per_sample(self) -> float:
        paces = (pace for pace in self._context.paces.values() if pace is not self._assembly)
        return sum((pace.seconds or 0) / pace.outputs for pace in paces) / self._scheduler.target + 1e-9

    def _seconds_per_batch(self) -> float:
        return (
            self._seconds_per_sample() * self._shape.rows
            + (self._assembly.seconds or 0) / self._scheduler.target
        )

    def _rows_within(self, nbytes: int) -> int:
        fitting = min(nbytes, self._context.spare_bytes() // 4) / self._sample_bytes()
        return int(min(fitting, _QUEUE_SECONDS / self._seconds_per_sample(), 1 << 18))
