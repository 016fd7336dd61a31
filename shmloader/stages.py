"""The plan's tallies as the stages that a user knows: one for each generator, file set and function."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from shmloader.plan import outline
from shmloader.plan.governor import lanes_of
from shmloader.plan.messages import Report
from shmloader.plan.pace import Stage, Tally
from shmloader.plan.pipeline import late_transform
from shmloader.recipe import Setup
from shmloader.sources.generators import Generated
from shmloader.sources.indexed import InSequence
from shmloader.sources.source import Mapped, Source, name_of

Kind = Literal[
    "generator",
    "sampler",
    "__getitem__",
    "decoding",
    "map",
    "filter",
    "flat_map",
    "Buckets",
    "assembly",
    "collate",
    "map_batch",
]


@dataclass(frozen=True)
class StageStats:
    """One stage's work since the loader opened. Work that was read ahead counts."""

    name: str
    kind: Kind
    samples: int
    """That it has given. Chained functions all show the count after the last of them."""
    seconds: float
    """Over all workers."""
    seconds_per_sample: float
    """Lately, for each sample served, without the time spent waiting for a core."""
    computing: float
    """The share of that time which needs a core. Functions that run in one task have one figure."""


@dataclass(frozen=True)
class Measured:
    stats: StageStats
    cost: Tally
    """Its recent work for one batch."""
    shards: outline.Shards | None
    width: int
    """How many processes can be at it at once."""


def measure(report: Report, setup: Setup) -> list[Measured]:
    """In the order in which a sample passes them."""
    parts = {part.source: part for part in setup.outline.parts()}
    found = []
    for stage in sorted(report.stages, key=lambda stage: (_top(stage[1], setup.outline), -stage[1], stage)):
        tally, cost = report.stages[stage], report.recent.costs.get(stage, Tally())
        shards = (
            part if stage[0] == "generator" and isinstance(part := parts[stage[1]], outline.Shards) else None
        )
        width = 1 if stage[0] == "sampler" else report.workers
        if shards:
            width = min(lanes_of(shards, setup.settings.shape.world_size), width)
        samples = tally.outputs if stage[1] >= 0 and stage[0] != "sampler" else tally.inputs
        samples *= report.batch_rows if stage[1] < 0 else 1
        for step, kind, name in _steps(stage, setup):
            own = cost.scaled(_share(cost, step))
            stats = StageStats(
                name + _place_in_mix(stage[1], setup.outline),
                kind,
                round(samples),
                tally.seconds * _share(tally, step),
                own.own_seconds / report.batch_rows,
                cost.cpu_seconds / cost.own_seconds if cost.own_seconds else 1.0,
            )
            found.append(Measured(stats, own, shards, width))
    return found


def _share(tally: Tally, step: int) -> float:
    timed = sum(tally.step_seconds)
    return sum(tally.step_seconds[step : step + 1]) / timed if timed > 0 else float(step == 0)


def _steps(stage: Stage, setup: Setup) -> Iterator[tuple[int, Kind, str]]:
    """The parts of a task that are timed apart, each with its place in `step_seconds`."""
    job, source = setup.job, setup.job.sources[stage[1]]
    match stage[0]:
        case "generator":
            assert isinstance(source, Generated)
            is_anonymous = name_of(source.fn) in ("Live", "iter")
            yield 0, "generator", "generator" if is_anonymous else f"generator({name_of(source.fn)})"
        case "sampler":
            yield 0, "sampler", "sampler"
        case "decode":
            yield 0, "decoding", "decoding"
        case "transform":
            yield from _functions(source, 0)
        case _:
            if (late := late_transform(setup.outline, setup.settings)) is not None:
                yield from _functions(job.sources[late], 3)
            yield 0, "assembly", "assembly"
            if job.collate:
                yield 1, "collate", f"collate({name_of(job.collate)})"
            if job.map_batch:
                yield 2, "map_batch", f"map_batch({name_of(job.map_batch)})"


def _functions(source: Source, first: int) -> Iterator[tuple[int, Kind, str]]:
    stored, steps = (source.parent, source.steps) if isinstance(source, Mapped) else (source, ())
    if isinstance(stored, InSequence):
        yield first, "__getitem__", f"{type(stored.data).__name__}.__getitem__"
    elif not steps:
        yield first, "assembly", "copying the arrays"
    names = list(map(str, steps))
    for i, step in enumerate(steps):
        yield first + 1 + i, step.kind, names[i] + f" #{i + 1}" * (names.count(names[i]) > 1)


def _top(source: int, whole: outline.Outline) -> float:
    """Which of the outermost mix's sources this is part of. What comes after the mix goes last."""
    mixes = (part for part in whole.parts() if isinstance(part, outline.Mixed))
    for i, child in enumerate(mix.children if (mix := next(mixes, None)) else ()):
        if any(part.source == source for part in child.parts()):
            return i
    return float("inf")


def _place_in_mix(source: int, whole: outline.Outline) -> str:
    return f" of source {top}" if isinstance(top := _top(source, whole), int) else ""
