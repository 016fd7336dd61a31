"""Check a loader's options, and divide them into what the plan needs and what the workers need."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from shmloader import checks, ranks
from shmloader.arrays import round_up
from shmloader.buckets import Buckets
from shmloader.columns.padding import Padding, Rule, covers
from shmloader.errors import ConfigError
from shmloader.options import Pad, Partition, Ragged, Timeout, WhenStarved
from shmloader.plan import outline
from shmloader.plan.pipeline import late_transform
from shmloader.plan.settings import Settings, Shape
from shmloader.runtime import limits
from shmloader.sources import Source
from shmloader.sources.indexed import InSequence
from shmloader.sources.source import Mapped, Step
from shmloader.work.job import Job

Convert = Callable[[Iterable[Any]], Iterable[Any]]
"""Turns a run of batches into others."""


@dataclass(frozen=True)
class Setup:
    job: Job
    outline: outline.Outline
    settings: Settings

    def with_samplers_measured(self) -> "Setup | None":
        """The setup for the lengths that the samplers have now, if any has changed."""
        changed = {
            part.source: size
            for part in self.outline.parts()
            if isinstance(part, outline.Items) and part.sampled and part.size is not None
            if (size := len(self.job.sources[part.source])) != part.size
        }
        if not changed:
            return None
        whole = copy.deepcopy(self.outline)
        for part in whole.parts():
            if isinstance(part, outline.Items):
                part.size = changed.get(part.source, part.size)
        return replace(self, outline=whole)


class Recipe:
    """The options are checked at once. What depends on the machine or the rank waits for `setup`."""

    def __init__(self, source: Source, options: dict[str, Any], finish: Convert | None = None) -> None:
        self.source, self._finish = source, finish
        self.workers = worker_count(options["num_workers"])
        self.start_method: str = options["start_method"]
        checks.one_of("start_method", self.start_method, ("spawn", "fork"))
        self._partition: Partition | None = ranks.as_partition(options["partition"])
        self._memory = None if options["memory"] is None else checks.byte_count("memory", options["memory"])
        self._buckets: Buckets | None = options["buckets"]
        if not isinstance(self._buckets, Buckets | None):
            raise ConfigError(f'buckets must be a Buckets, such as Buckets("tokens"), not {self._buckets!r}')
        self._collate: Callable[..., Any] | None = options["collate"]
        self._map_batch: Callable[..., Any] | None = options["map_batch"]
        for name in ("collate", "map_batch"):
            if options[name] is not None:
                checks.function(name, options[name])
        padding = _padding(options["pad"], self._buckets)
        shape = _shape(options, padding)
        _refuse_meaningless(shape, options)
        stacks = not self._collate and (shape.batch_size or shape.has_token_budget)
        self._padding = padding if stacks else None
        timeout = options["timeout"]
        self._settings = Settings(
            shape,
            skip_errors=checks.integer("skip_errors", options["skip_errors"], 0),
            stacks=not (self._collate or self._map_batch),
            prefetch_samples=checks.optional_integer("prefetch_samples", options["prefetch_samples"], 0),
            prefetch_batches=checks.optional_integer("prefetch_batches", options["prefetch_batches"], 0),
            timeout=timeout if isinstance(timeout, Timeout) else Timeout(take=timeout),
        )
        if self._buckets and self._buckets.lengths is not None:
            _leaf_with_lengths(source.describe([], None), source, len(self._buckets.lengths))

    def setup(self) -> Setup:
        rank, world_size, even = ranks.resolve(self._partition)
        shape = replace(self._settings.shape, world_size=world_size, even=even)
        if shape.in_step and shape.counts_by_length:
            shape = replace(shape, ordered=True)  # each rank must foresee the others' batches
        settings = replace(
            self._settings,
            shape=shape,
            rank=rank,
            workers=self.workers,
            cores=limits.cores(),
            memory=limits.ring_limit(self._memory),
            free_memory=limits.free_memory() // limits.local_ranks(),
        )
        source, buckets = self.source.for_workers(), self._buckets
        given = buckets.lengths if buckets else None
        if buckets and callable(buckets.by) and given is None:
            source = source.then(Step("Buckets", buckets.by))
        fields = buckets.fields if buckets else ()
        parts: list[Source] = []
        whole = source.describe(parts, fields if given is None else None)
        if given is not None:
            _leaf_with_lengths(whole, source, len(given)).lengths = np.asarray(given)
        skips_errors = settings.skip_errors > 0
        job = Job(parts, fields, self._padding, self._collate, self._map_batch, skips_errors, self._finish)
        return Setup(job, whole, settings)

    def identity(self, setup: Setup) -> dict[str, Any]:
        """All that a saved position depends on. These names are part of the saved format."""
        settings, shape, padding = setup.settings, setup.settings.shape, self._padding or Padding()
        # Skipping may be turned on after a crash, unless that changes what the window holds.
        skipping_matters = late_transform(setup.outline, replace(settings, skip_errors=0)) is not None
        return {
            "source": self.source.identity(),
            "partition": {"world_size": shape.world_size, "even": shape.even},
            "reuse": asdict(shape.starved) if shape.starved else shape.reuse,
            "shuffle": shape.window or shape.shuffle,
            "seed": shape.seed,
            "buckets": self._buckets and self._buckets.identity(),
            "batch_size": shape.batch_size,
            "last_batch": shape.last_batch,
            "pad": {key: _described(rule) for key, rule in padding.named.items()},
            "pad for all fields": _described(padding.blanket),
            "collate": self._collate is not None,
            "batches_per_epoch": shape.batches_per_epoch,
            "samples_per_epoch": shape.samples_per_epoch,
            "skip_errors": skipping_matters and settings.skip_errors > 0,
        }


def _described(rule: Rule | None) -> Any:
    return asdict(rule) | {"value": str(rule.value)} if isinstance(rule, Pad) else rule and "Ragged"


def worker_count(option: Any) -> int | None:
    if isinstance(option, str) and option == "auto":
        return None
    if not checks.is_integer(option) or option < 0:
        raise ConfigError(f'num_workers must be "auto" or a count, with 0 for no processes, not {option!r}')
    return int(option)


def _shape(options: dict[str, Any], padding: Padding) -> Shape:
    shuffle, reuse, buckets = options["shuffle"], options["reuse"], options["buckets"]
    is_flag = isinstance(shuffle, bool | np.bool_)
    if not is_flag and (not checks.is_integer(shuffle) or shuffle < 0):
        raise ConfigError(f"shuffle must be True, False or the window's size in samples, not {shuffle!r}")
    if not isinstance(reuse, WhenStarved) and (not checks.is_integer(reuse) or reuse < 1):
        raise ConfigError(
            f"reuse must be how many times to serve each sample, or a WhenStarved, not {reuse!r}"
        )
    checks.one_of("last_batch", options["last_batch"], ("keep", "drop", "fill", "roll", "error"))
    return Shape(
        seed=checks.integer("seed", options["seed"], 0),
        shuffle=bool(shuffle),
        window=None if is_flag or not shuffle else int(shuffle),
        reuse=1 if isinstance(reuse, WhenStarved) else int(reuse),
        starved=reuse if isinstance(reuse, WhenStarved) else None,
        buckets=buckets and buckets.rule(_length_multiple(buckets, padding)),
        last_batch=options["last_batch"],
        ordered=checks.flag("ordered", options["ordered"]),
        batch_size=checks.optional_integer("batch_size", options["batch_size"]),
        batches_per_epoch=checks.optional_integer("batches_per_epoch", options["batches_per_epoch"]),
        samples_per_epoch=checks.optional_integer("samples_per_epoch", options["samples_per_epoch"]),
    )


def _refuse_meaningless(shape: Shape, options: dict[str, Any]) -> None:
    if shape.reuse > 1 and not shape.shuffle:
        raise ConfigError(
            "reuse needs shuffle, which spreads a sample's repeats over its window. Pass shuffle=True."
        )
    if shape.batches_per_epoch and shape.samples_per_epoch:
        raise ConfigError(
            "batches_per_epoch and samples_per_epoch both set an epoch's length. Pass one of them."
        )
    if options["collate"] and options["pad"] is not None:
        raise ConfigError(
            "collate takes the place of stacking and padding. Pad inside it, or use pad with map_batch."
        )
    if not shape.batch_size and not shape.has_token_budget:
        for name in ("buckets", "pad", "collate"):
            if options[name] is not None:
                raise ConfigError(
                    f"{name} needs batches: pass batch_size, or Buckets with max_tokens. Without them each "
                    "item is handed on as it is, and `map` can change it."
                )
    if shape.starved and shape.starved.buffer < shape.rows:
        raise ConfigError(
            f"WhenStarved's buffer of {shape.starved.buffer} cannot fill a batch_size of {shape.rows}. "
            f"Pass a larger one, such as WhenStarved(buffer={10 * shape.rows})."
        )


def _padding(option: Any, buckets: Buckets | None) -> Padding:
    if option is True:
        raise ConfigError("pad takes the value to pad with, such as pad=0. To pad with True, pass Pad(True).")

    def rule(value: Any) -> Rule:
        return Ragged() if value is Ragged else value if isinstance(value, Pad | Ragged) else Pad(value)

    named = {str(key): rule(value) for key, value in option.items()} if isinstance(option, Mapping) else {}
    blanket = None if option is None or isinstance(option, Mapping) else rule(option)
    for field in buckets.fields if buckets else ():
        if not any(covers(key, (field,)) for key in named):
            named[field] = blanket or Pad()
    return Padding(blanket or (Pad() if buckets and callable(buckets.by) else None), named)


def _length_multiple(buckets: Buckets, padding: Padding) -> int:
    """What a token budget must round lengths up to a multiple of, so as to cover every field's padding."""
    rules = [padding.rule_for((field,)) for field in buckets.fields] or [padding.blanket]
    pads = [rule for rule in rules if isinstance(rule, Pad)]
    multiple = math.lcm(*(_along_length(pad.multiple) for pad in pads if not pad.to))
    return round_up(max((_along_length(pad.to) for pad in pads), default=1), multiple)


def _along_length(setting: int | tuple[int | None, ...] | None) -> int:
    return (next(iter(setting), 1) if isinstance(setting, tuple) else setting) or 1


def _leaf_with_lengths(whole: outline.Outline, source: Source, count: int) -> outline.Indexed:
    leaf = whole.parent if isinstance(whole, outline.Mapped) and whole.one_to_one else whole
    if not isinstance(leaf, outline.Indexed):
        raise ConfigError(
            "Buckets' lengths go with the indices of a sequence, arrays or chunks. A generator, a mix, "
            "a filter or a flat_map has none, so leave `lengths` out."
        )
    stored = source.parent if isinstance(source, Mapped) else source
    data: Sized = stored.data if isinstance(stored, InSequence) else stored
    if len(data) != count:
        raise ConfigError(
            f"Buckets has {count} lengths for {len(data)} samples. Give one for each, in order."
        )
    return leaf
