"""What the caller and the plan say to each other. `Work` and `Result` pass between them too."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shmloader.plan.batcher import Bookmark, State
from shmloader.plan.failure import Failure
from shmloader.plan.gauge import Period
from shmloader.plan.orders import Result, Work
from shmloader.plan.pace import Stage, Tally


class Seek(NamedTuple):
    """Drop the stream in hand, and begin another. What belongs to it carries this serial number."""

    serial: int
    state: State


class Proceed(NamedTuple):
    """The caller has begun the epoch that ends with this pass."""

    number: int


class Taken(NamedTuple):
    serial: int
    batches: int
    released: list[int]
    waited: float = 0.0
    """All the seconds that the caller has waited so far, those for these batches included."""


class Starving(NamedTuple):
    serial: int


class Resize(NamedTuple):
    workers: int | None


class Ask(NamedTuple):
    stacks: bool


ToPlan = Seek | Proceed | Taken | Starving | Resize | Ask | Result


class Lease(NamedTuple):
    number: int
    address: int
    size: int
    pinned: int
    """The bytes of the ring that stay in use for as long as the caller holds it."""


@dataclass(slots=True)
class Delivery:
    parts: list[Lease | bytes]
    buffers: list[tuple[int, int, int]]
    rows: list[int]
    real: list[int]
    bookmark: Bookmark | None
    """None for an extra batch."""
    first: int
    lease_budget: int


class Notice(NamedTuple):
    """A skipped failure, or a warning."""

    content: Failure | str


class Item(NamedTuple):
    """The next thing in a stream: batches, the state that begins the next epoch, an error or a notice."""

    serial: int
    content: Delivery | State | Failure | Notice


class Fatal(NamedTuple):
    failure: Failure


@dataclass
class Report:
    stages: dict[Stage, Tally]
    recent: Period
    batch_rows: float
    mixed: dict[int, int]
    workers: int
    hosts: int
    """How many of the workers have open generators."""
    is_starting: bool
    held_back_by: str
    """Why "auto" starts no more workers."""
    warnings: list[str]
    restarts: int
    window: int
    memory: int
    cells: tuple[int, int]
    samples_queued: tuple[int, int]
    """How many are ready, and how many may be."""
    batches_queued: tuple[int, int]
    busy: dict[int, tuple[Any, float]]
    """By worker: its order, and for how many seconds it has made no progress."""
    stacks: dict[int, str]
    start_note: str = ""


ToCaller = Item | Fatal | Report | Work
