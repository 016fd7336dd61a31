"""An order on its way through a worker, as the stages and the scheduler see it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from shmloader.finalizing import Finalized
from shmloader.plan.orders import TASK_SECONDS, Draw, Order, Read, Result
from shmloader.plan.pace import Pace
from shmloader.plan.slots import Slot

STRIKES = 3
"""Work that kills this many workers in a row is given up."""
_BACKLOG_SECONDS = TASK_SECONDS / 4
_FEW_INPUTS = 256


@dataclass(eq=False)
class Task:
    order: Order
    pace: Pace
    inputs: int
    """About how many it will get through."""
    slot_bytes: int
    holds: object = None
    """What must stay in memory while a worker is at it."""
    homes: Sequence[Slot] = ()
    in_caller: bool = False
    debt: float = 0.0
    """Of a worker's reads, the one with the least goes first."""
    is_patient: bool = False
    """Whether its result may wait for those of the next tasks, so that one message carries them all."""
    slot: Slot | None = None
    results: deque[Result] = field(default_factory=deque)
    crash: str | None = None
    """How its worker died. Empty if the task had not begun."""
    shares_blame: bool = False
    """Whether its worker may as well have died in another task."""
    abandoned: bool = False
    opens: bool = False
    """Whether its generator was not yet open in its worker."""

    @property
    def seconds(self) -> float:
        return self.inputs * (self.pace.seconds or 0)

    @property
    def is_short(self) -> bool:
        return self.pace.seconds is not None and self.pace.seconds < _BACKLOG_SECONDS

    def is_to_be_taken_apart(self, count: int, strikes: int) -> bool:
        """After a crash: whether to do its inputs one at a time, to find one that kills its worker."""
        return count > 1 and (strikes > 0 or (count <= _FEW_INPUTS and not self.shares_blame))

    def strikes_after(self, strikes: int) -> int:
        """Shared blame makes work report at once from then on, but never condemns it."""
        return max(strikes, 1) if self.shares_blame else strikes + 1

    def may_wait_behind(self, others: "deque[Task]") -> bool:
        if not self.is_short or self.debt > others[0].debt + _BACKLOG_SECONDS:
            return False
        ahead = sum(task.seconds for task in others)
        if len(others) == 1:
            return ahead < TASK_SECONDS
        is_long_line = len(others) > 2 and self.handle is None  # another worker may be free sooner
        return ahead + self.seconds < _BACKLOG_SECONDS and not is_long_line and not others[0].abandoned

    @property
    def handle(self) -> int | None:
        return self.order.handle if isinstance(self.order, Read | Draw) else None


class Handle(Finalized):
    """Stands for an open generator, which is closed once nothing refers to this."""

    def __init__(self, number: int, dropped: list[int]) -> None:
        self.number, self.on_drop = number, partial(dropped.append, number)
