"""Name the one stage that limits the rate, and say what would raise it."""

from dataclasses import dataclass

from shmloader.plan.autoscale import enough_for, useful_workers
from shmloader.plan.governor import lanes_of
from shmloader.plan.messages import Report
from shmloader.plan.outline import Shards
from shmloader.plan.pace import Tally
from shmloader.plan.settings import Settings
from shmloader.stages import Measured

_CHEAPER = {
    "decoding": "Read fewer `fields`, convert the files to uncompressed chunks, or serve each sample again "
    "with `reuse`.",
    "assembly": "Make the samples smaller, pad less with `buckets`, or raise `batch_size`.",
    "collate": "Make it cheaper, or leave `collate` out and let the loader stack and `pad`.",
    "map_batch": "Make the `map_batch` function cheaper, or do its work on the accelerator.",
}
_CHEAPER_OTHERWISE = (
    "Make it cheaper, store its output once with `write_chunks`, or serve each sample again with `reuse`."
)


@dataclass(frozen=True)
class Bottleneck:
    """What limits the rate."""

    kind: str
    """"caller", or a stage's kind."""
    name: str
    more_workers_help: bool
    remedy: str


def capacity(stages: list[Measured], report: Report) -> float:
    """The batches a second that the workers can make as they are now. It is 0 until one has reported."""
    shared = sum(stage.cost.seconds for stage in stages) / report.workers
    slowest = max(shared, *(stage.cost.seconds / stage.width for stage in stages), 0.0)
    return 1 / slowest if slowest else 0.0


def waiting(report: Report) -> float:
    """The share of the caller's recent time that it spent waiting for batches."""
    times = report.recent.times
    wait = times.waited / times.taken if times.taken else 0.0
    return wait / (wait + times.step) if times.step else float(times.dry > 0)


def diagnose(stages: list[Measured], report: Report, settings: Settings) -> Bottleneck | None:
    """None until there is something to go by."""
    if not (batches_a_second := capacity(stages, report)):
        return None
    work = sum((stage.cost for stage in stages), Tally())
    step, share = report.recent.times.step, waiting(report)
    # A short run's wait may all be for its first batch, so the two paces are compared as well.
    if step and (share < 0.05 or (share < 0.5 and step * batches_a_second > 1 + share / 2)):
        return Bottleneck("caller", "the caller", False, _for_the_caller(work, step, settings))
    if not report.recent.times.taken and report.batches_queued[0] and not report.busy:
        return None
    worst = max(stages, key=lambda stage: stage.cost.own_seconds / stage.width)
    return Bottleneck(worst.stats.kind, worst.stats.name, *_remedy(worst, work, report, settings))


def _for_the_caller(work: Tally, step: float, settings: Settings) -> str:
    enough = enough_for(work.own_seconds / step)
    remedy = "The loader keeps ahead of your loop, so a higher `num_workers` cannot help."
    if settings.workers and settings.workers > enough:
        return f'{remedy} `num_workers={enough}` or "auto" would do.'
    return remedy


def _remedy(worst: Measured, work: Tally, report: Report, settings: Settings) -> tuple[bool, str]:
    """Whether more workers would help, and the advice."""
    useful, times = useful_workers(work, settings.cores), report.recent.times
    if worst.stats.kind == "sampler":
        return False, "It runs in your own process, so more workers cannot help. Make the `sampler` cheaper."
    if worst.shards and (advice := _for_shards(worst.shards, useful, report, settings)):
        return False, advice
    if settings.workers == 0:
        return True, 'It runs in your own process. Set `num_workers` to "auto" or a count.'
    if times.idle > 0.5 * times.dry and (advice := _for_idle_workers(settings)):
        return False, f"The workers are often idle, so more cannot help. {advice}"
    if report.workers >= useful and worst.stats.computing > 0.5:
        cores = f"All {settings.cores} cores are" if settings.cores > 1 else "The one core is"
        cheaper = _CHEAPER.get(worst.stats.kind, _CHEAPER_OTHERWISE)
        return False, f"{cores} busy, so a higher `num_workers` cannot help. {cheaper}"
    nature = "computes, and cores are free" if worst.stats.computing > 0.5 else "mostly waits"
    if worst.shards:
        useful = min(useful, lanes_of(worst.shards, settings.shape.world_size))
    if settings.workers:
        count = f" to about {useful}" if useful > report.workers else ""
        restart = " Open shards stay where they are, so do it before opening." if worst.shards else ""
        return True, f'It {nature}. Raise `num_workers`{count}, or set it to "auto".{restart}'
    if report.held_back_by or report.workers >= useful:
        return False, (
            f'It {nature}, but `num_workers="auto"` stays at {report.workers}: '
            f"{report.held_back_by or 'they keep the cores busy'}. Set a count to overrule it, fetch more "
            "with each request, or serve each sample again with `reuse`."
        )
    return True, f'It {nature}, and `num_workers="auto"` is adding workers. A count would spare that time.'


def _for_shards(generator: Shards, useful: int, report: Report, settings: Settings) -> str:
    """The advice where the generator cannot use more workers."""
    world_size = settings.shape.world_size
    lanes = lanes_of(generator, world_size)
    if generator.in_caller:
        return (
            "A live iterator runs in your own process, so more workers cannot help. Pass its function to "
            "`from_generator` with `shards`, or move the slow part into `.map(...)`."
        )
    if generator.shards == 1:
        return (
            "It has no shards, so it runs in one process and more workers cannot help. Pass `shards` to "
            "`from_generator`, or move the slow part into `.map(...)`, which runs on all workers."
        )
    if lanes <= report.workers and lanes < useful:
        if lanes < generator.shards / world_size:
            return (
                f"Only {lanes} of its shards can be open at once, each in one process, so more workers "
                "cannot help. Raise `interleave` in `from_generator`."
            )
        return (
            f"It has only {lanes} shard{'s' * (lanes > 1)} here, each in one process, so more workers cannot "
            "help. Divide the data into more `shards`, or move the slow part into `.map(...)`."
        )
    is_settled = not report.stages["generator", generator.source].ended and not report.is_starting
    if (
        is_settled
        and 0 < report.hosts < min(lanes, useful)
        and (report.hosts < report.workers or not settings.workers)
    ):
        return (
            f"Its shards were opened in only {report.hosts} of the workers and cannot move, so adding "
            f"workers now cannot help. Open the loader with `num_workers={min(lanes, useful)}`, or let "
            "shards end with `max_per_shard`."
        )
    return ""


def _for_idle_workers(settings: Settings) -> str:
    names = [name for name in ("prefetch_samples", "prefetch_batches") if getattr(settings, name) is not None]
    if names:
        return f"Raise `{'` and `'.join(names)}`, or leave {'them' if names[1:] else 'it'} out."
    if settings.workers is None and settings.cores == 1:
        return ""
    unordered = " If some samples take far longer than others, pass `ordered=False`." * settings.shape.ordered
    return f"If batches are small, raise `batch_size`; if they are large, raise `memory`.{unordered}"
