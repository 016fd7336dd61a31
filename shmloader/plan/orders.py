"""What the plan asks of a worker, and what comes back.

An order is a function of the source, a key and a position, so any worker can do it again.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from shmloader.arrays import Ints
from shmloader.columns.table import Wide
from shmloader.plan.failure import Failure

ROW_BITS = 40
"""A reference to a row is its block's number shifted by this much, plus its number in the block."""
ROW_MASK = (1 << ROW_BITS) - 1
TASK_SECONDS = 0.08
"""A worker returns what it has after this long, so that nothing waits behind a slow task."""

KEEPS_RESULTS_FROM = 2
"""While it has this many tasks waiting, a worker has no need to wake the plan for a patient one's result."""


class Refs(NamedTuple):
    """Rows of blocks, or with `source`, indices into that source."""

    refs: Ints
    addresses: Ints
    spilled: dict[int, bytes]
    source: int | None


class Check(NamedTuple):
    """What a stretch of a shard held when it was first read."""

    start: int
    size: int
    digest: int


Homes = dict[tuple[int, int], Ints]
"""By a wide column's number and row size: each sample's address in the batch that it is likely to be in."""


@dataclass(slots=True)
class Read:
    """Go on with a generator. A worker that does not have it open replays it to `start`."""

    source: int
    shard: int
    handle: int
    key: int
    start: int
    count: int
    checks: tuple[Check, ...]
    resumed: bool
    measure: bool
    homes: Homes | None


@dataclass(slots=True)
class Draw:
    """Go on with a sampler."""

    source: int
    handle: int
    count: int


@dataclass(slots=True)
class Load:
    """Decode stretches of chunks, given by their first samples' indices and their sizes."""

    source: int
    starts: list[int]
    counts: list[int]
    measure: bool
    homes: Homes | None


@dataclass(slots=True)
class Transform:
    """Fetch samples, and apply the source's functions to them."""

    source: int
    rows: Refs
    key: int
    position: int
    measure: bool
    homes: Homes | None
    seconds: float
    """In place of `TASK_SECONDS`."""


@dataclass(slots=True)
class Assemble:
    rows: Refs
    bounds: list[int]
    key: int
    index: int
    borrow: bool
    """Whether these rows are served only here, so that a batch may be a view of them."""
    transform: tuple[int, int] | None
    """The source whose functions the rows have yet to pass, and the first row's position."""
    is_thrifty: bool = False
    """Whether the slot has no room for large rows, since they are expected to be in place."""


Order = Read | Draw | Load | Transform | Assemble


class Span(NamedTuple):
    address: int
    size: int


@dataclass(slots=True)
class Work:
    order: Order | None
    slot: Span
    """Where the result goes. What does not fit comes back in the message."""
    closed: list[int]
    """Handles of generators that are no longer needed."""
    is_patient: bool = False


@dataclass(slots=True)
class Packed:
    """A block that a worker has made."""

    count: int
    place: Span | bytes
    sizes: Ints | int
    lengths: Ints | None
    wide: Wide = ()
    digest: int | None = None
    inputs: int = 0
    """For `Load`: how many stretches it holds."""


@dataclass(slots=True)
class Parcel:
    """Batches, as the buffers of a pickle. The last buffer is the pickle itself."""

    parts: list[Span | bytes]
    buffers: list[tuple[int, int, int]]
    """Each one's part, offset and size."""
    cells: tuple[int, int]


Output = Packed | Parcel | Failure | Ints


@dataclass(slots=True)
class Result:
    outputs: list[Output] = field(default_factory=list)
    final: bool = True
    """False for news of a task that is still running."""
    hands_back: bool = False
    """That news is only that the worker will not do the first task that waits behind this one."""
    consumed: int = 0
    """How much of the order is done: rows, stretches or batches."""
    ended: bool = False
    first: int | None = None
    """The digest of a shard's first sample, which stands for the shard in a saved state."""
    second: int | None = None
    """That of its second sample, if the task read it."""
    used: int = 0
    """The bytes of the slot that were written."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    """Spent waiting for a core. What is left of `seconds` after this and the CPU's was spent asleep."""
    step_seconds: tuple[float, ...] = ()
    """For `Transform`: the share of fetching and of each function, as timed on some samples.

    For `Assemble`: the share of stacking, of `collate` and of `map_batch`, and then those of its transform.
    """
    resident: int = 0
    """The bytes of the worker's own memory, where it has just measured them."""
