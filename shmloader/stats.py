"""What a loader has done so far, and what limits it."""

import textwrap
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from shmloader import diagnosis
from shmloader.checks import format_bytes
from shmloader.cursor import Cursor
from shmloader.diagnosis import Bottleneck
from shmloader.plan.governor import lanes_of
from shmloader.plan.messages import Report
from shmloader.plan.outline import Mixed
from shmloader.recipe import Setup
from shmloader.stages import Measured, StageStats, measure


class Fill(NamedTuple):
    """Of a queue."""

    size: int
    limit: int


_NO_QUEUE = Fill(0, 0)


class Drawn(NamedTuple):
    """What a mix has taken from one of its sources, read-ahead included."""

    source: str
    samples: int


@dataclass(frozen=True, repr=False)
class Stats:
    """A loader's counters. Print them for a short report, or call `as_dict` for JSON."""

    batches: int
    """Handed out, over all epochs."""
    samples: int
    reused: int
    """Extra batches from `WhenStarved`."""
    reuse: int
    """How many times each sample is served by design."""
    memory_limit: int
    memory: int = 0
    """The most bytes of the ring that were in use at once."""
    skipped: int = 0
    restarts: int = 0
    """Of workers that died or were killed."""
    workers: int = 0
    is_auto: bool = False
    is_starting: bool = False
    """Whether some of the workers are not ready yet."""
    window: int = 0
    """In samples."""
    padding: float = 0.0
    """The share of padded fields' cells that is padding."""
    sample_queue: Fill = _NO_QUEUE
    batch_queue: Fill = _NO_QUEUE
    waited: float = 0.0
    """The seconds that the caller has waited in all."""
    waiting: float = 0.0
    """The share of its recent time."""
    capacity: float = 0.0
    """The samples a second that these workers can make, going by their recent tasks."""
    stages: list[StageStats] = field(default_factory=list)
    mixed: list[Drawn] = field(default_factory=list)
    bottleneck: Bottleneck | None = None
    """None until there is something to go by."""
    notes: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        queues = {"sample_queue": self.sample_queue._asdict(), "batch_queue": self.batch_queue._asdict()}
        return asdict(self) | queues | {"mixed": [drawn._asdict() for drawn in self.mixed]}

    def __repr__(self) -> str:
        lines = [*self._verdict(), *(f"Note: {note}" for note in self.notes)]
        wrapped = (textwrap.fill(line, 110, subsequent_indent="  ", break_on_hyphens=False) for line in lines)
        parts = ("\n".join(wrapped), self._stage_table(), "\n".join(self._counters()))
        return "\n\n".join(filter(None, parts))

    def _verdict(self) -> list[str]:
        if self.bottleneck is None:
            return ["Too little has happened to say what is slow. Take some batches first."]
        return [
            f"Bottleneck: {self.bottleneck.name}. Your loop waits {self.waiting:.0%} of its time.",
            f"Remedy: {self.bottleneck.remedy}",
        ]

    def _stage_table(self) -> str:
        total = sum(stage.seconds_per_sample for stage in self.stages)
        rows = [
            [
                stage.name,
                f"{stage.samples:,}",
                _duration(stage.seconds_per_sample),
                f"{stage.seconds_per_sample / total:.0%}",
                f"{stage.computing:.0%}",
            ]
            for stage in (self.stages if total else ())
        ]
        return table([["stage", "samples", "each", "share", "on CPU"], *rows], left=1) if rows else ""

    def _counters(self) -> list[str]:
        samples, batches = self.sample_queue, self.batch_queue
        drawn = sum(each.samples for each in self.mixed) or 1
        lines = [
            ("served", f"{self.samples:,} samples in {self.batches:,} batches, {self.padding:.1%} padding"),
            *(("mixed", f"{n:,} samples ({n / drawn:.0%}) from {source}") for source, n in self.mixed),
            ("reuse", f"each sample served {self.reuse}x, {self.reused:,} extra batches reused"),
            ("workers", f"{self.workers}{' (auto)' * self.is_auto}, {self.restarts} restarts"),
            ("skipped", f"{self.skipped:,}"),
            ("queues", "{:,} of {:,} samples, {:,} of {:,} batches".format(*samples, *batches)),
            ("window", f"{self.window:,} samples" if self.window else "none"),
            ("memory", f"{format_bytes(self.memory)} at most, of {format_bytes(self.memory_limit)}"),
        ]
        return [f"{label:<9}{text}" for label, text in lines]


def collect(cursor: Cursor) -> Stats:
    feed, setup = cursor.feed, cursor.setup()[0]
    settings = replace(setup.settings, workers=cursor.recipe.workers)
    served = Stats(cursor.handed, cursor.samples, cursor.reused, settings.shape.reuse, settings.memory)
    report = feed.ask() if feed else None
    if feed is None or report is None:
        return served
    stages, (real, cells) = measure(report, setup), report.cells
    mixes = (part for part in setup.outline.parts() if isinstance(part, Mixed))
    return replace(
        served,
        memory=report.memory,
        skipped=feed.skipped,
        restarts=report.restarts,
        workers=0 if settings.workers == 0 else report.workers,
        is_auto=settings.workers is None,
        is_starting=report.is_starting,
        window=report.window,
        padding=1 - real / cells if cells else 0.0,
        sample_queue=Fill(*report.samples_queued),
        batch_queue=Fill(*report.batches_queued),
        waited=feed.waited,
        waiting=diagnosis.waiting(report),
        capacity=diagnosis.capacity(stages, report) * report.batch_rows,
        stages=[stage.stats for stage in stages],
        mixed=[
            Drawn(repr(setup.job.sources[child.source]), report.mixed.get(child.source, 0))
            for mix in mixes
            for child in mix.children
        ],
        bottleneck=diagnosis.diagnose(stages, report, settings),
        notes=_notes(stages, report, setup),
    )


def table(rows: list[list[str]], left: int = 0) -> str:
    """Columns of text. The first so many are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if i < left else '>'}{width}" for i, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


def _notes(stages: list[Measured], report: Report, setup: Setup) -> list[str]:
    notes, world_size = list(report.warnings), setup.settings.shape.world_size
    for generator in (stage.shards for stage in stages if stage.shards):
        tally = report.stages["generator", generator.source]
        unopened = generator.shards // world_size - lanes_of(generator, world_size)
        # The log waits until it is fairly sure. Here the plain fact can be given at once.
        if (
            unopened > 0
            and tally.outputs
            and not tally.ended
            and not any("max_per_shard" in n for n in notes)
        ):
            notes.append(
                f"no shard has ended yet, so {unopened:,} have not been opened. If shards are endless, those "
                "never will be: pass max_per_shard to from_generator, or raise interleave."
            )
    if report.start_note:
        notes.append(
            f"each worker starts fresh, which takes more time and memory than a fork: {report.start_note}."
        )
    return notes


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.0009995 else (1e6, "us")
    return f"{round(seconds * scale, 2):.3g} {unit}"
