"""Batches from the moment they are cut until the caller lets go of them."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shmloader.plan.batcher import Batches, EpochEnd
from shmloader.plan.context import Context, Pass, deadly
from shmloader.plan.failure import Failure
from shmloader.plan.messages import Delivery, Lease
from shmloader.plan.orders import Assemble, Parcel, Result, Span
from shmloader.plan.pace import Margin
from shmloader.plan.slots import Slot
from shmloader.plan.tasks import STRIKES, Task

_LEASE_BYTES = 256 << 20
_LEASED_BATCHES = 40
"""The caller may hold this much, and this many batches more, before it gets copies. JAX may hold 34."""


@dataclass(eq=False)
class _Group:
    """Batches that one task assembles, and one message delivers."""

    batches: Batches
    extra: bool = False
    task: Task | None = None
    delivery: Delivery | None = None
    slots: list[list[Slot]] | None = None
    strikes: int = 0


_Entry = _Group | EpochEnd | Failure


class Outbox:
    def __init__(self, context: Context, late_transform: int | None) -> None:
        self.pace = context.paces["assemble", -1]
        self.cells = (0, 0)
        self._context, self._late_transform = context, late_transform
        self._entries: deque[_Entry] = deque()
        self._leases: dict[int, list[Slot]] = {}
        self._lease_numbers = itertools.count()
        self._bytes_per_unit = self._copied_per_unit = 1.0
        self._margin = Margin()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def clear(self) -> None:
        self._entries.clear()

    def release(self, leases: list[int]) -> None:
        for number in leases:
            del self._leases[number]

    def add(self, entry: Batches | EpochEnd | Failure, extra: bool = False) -> None:
        self._entries.append(self._assemble(_Group(entry, extra)) if isinstance(entry, Batches) else entry)

    def finished(self) -> Iterator[tuple[Delivery, Batches] | EpochEnd | Failure]:
        """Take out what can go to the caller."""
        if any(isinstance(e, _Group) and e.task and (e.task.results or e.task.crash) for e in self._entries):
            self._entries = deque(each for entry in self._entries for each in self._collect(entry))
        for entry in list(self._entries):
            if isinstance(entry, _Group) and entry.delivery:
                self._entries.remove(entry)
                for part, slots in zip(entry.delivery.parts, entry.slots or (), strict=True):
                    if isinstance(part, Lease):
                        self._leases[part.number] = slots
                yield entry.delivery, entry.batches
            elif not isinstance(entry, _Group) and entry is self._entries[0]:
                self._entries.popleft()
                yield entry
            elif self._context.shape.ordered or not isinstance(entry, _Group):
                return

    def _assemble(self, group: _Group) -> _Group:
        context, batches, start = self._context, group.batches, group.batches.bookmark.start
        shape, rows, source = context.shape, batches.rows, self._late_transform
        has_filler = bool((batches.real != np.diff(batches.bounds)).any())
        # Slots that are never written would still push others up, until all of the ring had been touched.
        is_thrifty = self._copied_per_unit < self._bytes_per_unit / 2 and not has_filler
        order = Assemble(
            rows=rows.for_worker(),
            bounds=batches.bounds.tolist(),
            key=Pass(context, start["pass"]).key(-1, "extra" if group.extra else "batch"),
            index=start["served"] + batches.first,
            borrow=shape.reuse == 1 and not shape.starved and not has_filler,
            transform=None if source is None else (source, start["passed"] + batches.first_row),
            is_thrifty=is_thrifty,
        )
        per_unit = self._copied_per_unit if is_thrifty else self._bytes_per_unit
        slot_bytes = (Margin() if is_thrifty else self._margin).added_to(_units(batches) * per_unit) + 16_384
        group.task = context.scheduler.submit(Task(order, self.pace, len(batches), slot_bytes, rows))
        return group

    def _collect(self, entry: _Entry) -> list[_Entry]:
        """What an entry becomes, now that its task may have ended."""
        if not isinstance(entry, _Group) or (task := entry.task) is None:
            return [entry]
        batches = entry.batches
        if task.crash:
            if len(batches) > 1:
                return [self._assemble(_Group(batches[i : i + 1])) for i in range(len(batches))]
            entry.strikes = task.strikes_after(entry.strikes)
            where = f"while making batch {batches.bookmark.start['served'] + batches.first}, which begins"
            return [
                deadly(task.crash, batches.rows.origin(0), where)
                if entry.strikes == STRIKES
                else self._assemble(entry)
            ]
        if not task.results or not task.results[-1].final:
            task.results.clear()
            return [entry]
        result = task.results[-1]
        entries: list[_Entry] = []
        for output in result.outputs:
            if isinstance(output, Parcel):
                entry.batches, entry.task = batches[: result.consumed], None
                self._wrap(entry, output, task, result)
                entries.append(entry)
            elif isinstance(output, Failure):
                return [*entries, output]
        if not result.consumed:  # a thrifty slot was too small
            self._copied_per_unit = self._bytes_per_unit
        if result.consumed < len(batches):
            entries.append(self._assemble(_Group(batches[result.consumed :])))
        return entries

    def _wrap(self, group: _Group, parcel: Parcel, task: Task, result: Result) -> None:
        """Give each part a lease of its own, so that keeping one field does not keep the others."""
        slots, batches = self._context.slots, group.batches
        pieces = [task.slot] if task.slot else []
        for address in sorted(part.address for part in parcel.parts if isinstance(part, Span)):
            if pieces and (rest := slots.split(pieces[-1], address)):
                pieces.append(rest)
        parts: list[Lease | bytes] = []
        group.slots = []
        for part in parcel.parts:
            if not isinstance(part, Span) and (stored := self._context.scheduler.store(part)):
                part = Span(stored.address, len(part))
            group.slots.append(slots.holding(part) if isinstance(part, Span) else [])
            pinned = sum(slot.size for slot in group.slots[-1])
            parts.append(Lease(next(self._lease_numbers), *part, pinned) if isinstance(part, Span) else part)
        nbytes = sum(part.size if isinstance(part, Lease) else len(part) for part in parts)
        spilled = sum(len(part) for part in parcel.parts if not isinstance(part, Span))
        needed, units = max(nbytes, result.used + spilled), _units(batches)
        self._margin.note(self._bytes_per_unit * units, needed)
        self._bytes_per_unit = max(needed / units, 0.9 * self._bytes_per_unit)
        self._context.is_lending = is_lent = (
            0 < 2 * result.used < sum(part.size for part in parcel.parts if isinstance(part, Span))
        )
        self._copied_per_unit = result.used / units if is_lent else self._bytes_per_unit
        self.pace.nbytes = nbytes / len(batches)
        self.cells = (self.cells[0] + parcel.cells[0], self.cells[1] + parcel.cells[1])
        bookmark = None if group.extra else batches.bookmark
        budget = min(self._context.spare_bytes() // 4, _LEASE_BYTES + _LEASED_BATCHES * int(self.pace.nbytes))
        rows = np.diff(batches.bounds).tolist()
        group.delivery = Delivery(
            parts, parcel.buffers, rows, batches.real.tolist(), bookmark, batches.first, budget
        )


def _units(batches: Batches) -> int:
    """A measure of the batches that their bytes are about proportional to."""
    lengths = batches.rows.lengths
    if lengths is None:
        return batches.rows.nbytes() + len(batches.rows)
    return int((np.maximum.reduceat(lengths, batches.bounds[:-1]) + 1) @ np.diff(batches.bounds))
