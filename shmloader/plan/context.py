"""What the stages of one plan share."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from shmloader.errors import WorkerError
from shmloader.plan.draws import key_of
from shmloader.plan.failure import Failure, Origin
from shmloader.plan.orders import Packed, Span
from shmloader.plan.pace import Pace
from shmloader.plan.rows import Block, Origins, Rows
from shmloader.plan.scheduler import Scheduler
from shmloader.plan.settings import Settings
from shmloader.plan.slots import Slots
from shmloader.plan.tasks import STRIKES, Task

LAST_WINDOW = -1
"""Stands for a source's number in the window that batches are cut from."""
_TASK_BYTES = 16 << 20


class Context:
    def __init__(self, settings: Settings, dry: bool = False) -> None:
        self.settings, self.shape = settings, settings.shape
        self.dry = dry
        """Plan from counts and lengths alone, and start no task."""
        self.slots = Slots(settings.memory)
        workers = settings.cores if settings.workers is None else max(settings.workers, 1)
        keep_stand_in = self.shape.starved is not None and settings.workers != 0
        self.scheduler = Scheduler(self.slots, workers, settings.timeout.task, keep_stand_in)
        self.paces: defaultdict[tuple[str, int], Pace] = defaultdict(Pace)
        """By the kind of work and the source."""
        self.window_bytes: dict[int, int] = {}
        self.window_sizes: dict[int, int] = {}
        self.window_samples = 0
        self.is_lending = False
        """Whether the latest batches were in place, and took no memory of their own."""
        self.slack = 0
        """How many samples more than are wanted may be read, so that tasks are not small."""
        self.is_behind = False
        """Whether the caller has few batches left, so that a worker should sooner read ahead than rest."""
        self.pass_sizes: dict[int, int] = {}
        """By source: how many rows its window saw in the last pass."""
        self.mixed: Counter[int] = Counter()
        self.notices: deque[tuple[int, Failure | str]] = deque()
        """Skipped failures and warnings, each with its epoch."""
        self._warned: set[object] = set()

    def warn(self, epoch: int, topic: object, text: str) -> None:
        """Tell the caller, once for each topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            self.notices.append((epoch, text))

    def spare_bytes(self) -> int:
        """The memory beyond the windows. Each queue, and the caller's leases, may have a quarter."""
        return max(self.settings.memory - sum(self.window_bytes.values()), self.settings.memory // 8)

    def task_bytes(self) -> int:
        return min(_TASK_BYTES, self.spare_bytes() // (16 * self.scheduler.target))

    def rows_of(self, packed: Packed, task: Task, origins: Origins | None = None) -> Rows:
        slots = [task.slot, *task.homes] if task.slot else [*task.homes]
        if isinstance(packed.place, Span):
            block = Block(packed.place.address, slots, origins=origins)
        elif slot := self.scheduler.store(packed.place):
            block = Block(slot.address, [slot, *slots], origins=origins)
        else:
            block = Block(0, slots, packed.place, origins=origins)
        return Rows.of_block(block, packed.count, packed.sizes, packed.lengths)


@dataclass(frozen=True)
class Pass:
    """One run through a source. Within a mix that never stops, `restarts` tells a source's runs apart."""

    context: Context
    epoch: int
    restarts: tuple[int, ...] = ()

    def key(self, source: int, *purpose: int | str) -> int:
        """For draws that differ by seed and rank."""
        return self.common_key(source, self.context.shape.seed, self.context.settings.rank, *purpose)

    def common_key(self, source: int, *purpose: int | str) -> int:
        """For draws that all ranks agree on, whatever their seeds."""
        return key_of(self.epoch, *self.restarts, "source", source, *purpose)

    def order_key(self, source: int, *purpose: int | str) -> int:
        """For the order of samples.

        It ignores the seed where ranks must foresee each other's batch counts.
        """
        shape = self.context.shape
        if shape.in_step and shape.counts_by_length:
            return self.common_key(source, self.context.settings.rank, *purpose)
        return self.key(source, *purpose)

    @property
    def rank(self) -> int:
        """Whose share this pass reads.

        Rolling ranks take turns at the larger shares, so that none falls behind.
        """
        shape = self.context.shape
        return (self.context.settings.rank + shape.rolls * self.epoch) % shape.world_size


def deadly(crash: str, origin: Origin | None, where: str = "") -> Failure:
    error = WorkerError(f"{STRIKES} workers in a row died on the same input: the last {crash}")
    return Failure.of(error, origin, where)
