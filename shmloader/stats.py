"""What a loader has done so far."""

from dataclasses import dataclass

from shmloader.cursor import Cursor


@dataclass(frozen=True)
class Stats:
    batches: int
    samples: int
    reused: int
    skipped: int
    restarts: int
    workers: int
    window: int
    memory: int
    memory_limit: int
    padding: float


def collect(cursor: Cursor) -> Stats:
    feed, settings = cursor.feed, cursor.setup()[0].settings
    report = feed.ask() if feed else None
    if feed is None or report is None:
        return Stats(cursor.handed, cursor.samples, cursor.reused, 0, 0, 0, 0, 0, settings.memory, 0.0)
    real, cells = report.cells
    plan = (report.restarts, report.workers, report.window, report.memory, settings.memory)
    return Stats(
        cursor.handed, cursor.samples, cursor.reused, feed.skipped, *plan, 1 - real / cells if cells else 0.0
    )
