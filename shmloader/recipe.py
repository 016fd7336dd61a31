"""Check a loader's options, and divide them into what the plan needs and what the workers need."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from shmloader import checks, ranks
from shmloader.buckets import Buckets
from shmloader.columns.padding import Padding, Rule, covers
from shmloader.errors import ConfigError
from shmloader.options import Pad, Partition, Ragged, Timeout, WhenStarved
from shmloader.plan import outline
from shmloader.plan.settings import Settings, Shape
from shmloader.runtime import limits
from shmloader.sources import Source
from shmloader.sources.indexed import InSequence
from shmloader.sources.source import Mapped, Step
from shmloader.work.job import Job


@dataclass(frozen=True)
class Setup:
    job: Job
    outline: outline.Outline
    settings: Settings


class Recipe:
    """The options are checked at once. What depends on the machine or the rank waits for `setup`."""

    def __init__(self, source: Source, options: dict[str, Any]) -> None:
        self.source = source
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
        self._padding: Padding | None = _padding(options["pad"], self._buckets)
        shape = _shape(options, self._padding)
        _refuse_meaningless(shape, options)
        if self._collate or not (shape.batch_size or shape.has_token_budget):
            self._padding = None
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
        settings = replace(
            self._settings,
            shape=shape,
            rank=rank,
            workers=self.workers,
            cores=limits.cores(),
            memory=limits.ring_limit(self._memory),
        )
        source, buckets = self.source, self._buckets
        given = buckets.lengths if buckets else None
        if buckets and callable(buckets.by) and given is None:
            source = source.then(Step("Buckets", buckets.by))
        fields = buckets.fields if buckets else ()
        parts: list[Source] = []
        whole = source.describe(parts, fields if given is None else None)
        if given is not None:
            _leaf_with_lengths(whole, source, len(given)).lengths = np.asarray(given)
        job = Job(parts, fields, self._padding, self._collate, self._map_batch, settings.skip_errors > 0)
        return Setup(job, whole, settings)

    def identity(self, settings: Settings) -> dict[str, Any]:
        """All that a saved position depends on."""
        options: dict[str, Any] = asdict(settings.shape) | {
            "pad": repr(self._padding),
            "collate": self._collate is not None,
        }
        options["shuffle"] = options.pop("window") or options["shuffle"]
        options["reuse"] = options.pop("starved") or options["reuse"]
        options["partition"] = {name: options.pop(name) for name in ("world_size", "even")}
        if self._buckets:
            options["buckets"]["by"] = self._buckets.fields or "a function"
        return {**options, "source": self.source.identity()}


def worker_count(option: Any) -> int | None:
    if isinstance(option, str) and option == "auto":
        return None
    if not checks.is_integer(option) or option < 0:
        raise ConfigError(f'num_workers must be "auto" or a count, with 0 for no processes, not {option!r}')
    return int(option)


def _shape(options: dict[str, Any], padding: Padding | None) -> Shape:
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
                raise ConfigError(f"{name} needs batches: pass batch_size, or Buckets with max_tokens")
    if shape.starved and shape.starved.buffer < shape.rows:
        raise ConfigError(
            f"WhenStarved's buffer of {shape.starved.buffer} cannot fill a batch_size of {shape.rows}"
        )


def _padding(option: Any, buckets: Buckets | None) -> Padding:
    def rule(value: Any) -> Rule:
        return Ragged() if value is Ragged else value if isinstance(value, Pad | Ragged) else Pad(value)

    named = {str(key): rule(value) for key, value in option.items()} if isinstance(option, Mapping) else {}
    blanket = None if option is None or isinstance(option, Mapping) else rule(option)
    for field in buckets.fields if buckets else ():
        if not any(covers(key, (field,)) for key in named):
            named[field] = blanket or Pad()
    return Padding(blanket or (Pad() if buckets and callable(buckets.by) else None), named)


def _length_multiple(buckets: Buckets, padding: Padding | None) -> int:
    """What padding rounds a length up to a multiple of.

    A length that is padded `to` a size is one of those.
    """
    rules = [padding.rule_for((field,)) for field in buckets.fields] or [padding.blanket] if padding else []
    settings = [rule.to or rule.multiple for rule in rules if isinstance(rule, Pad)]
    return max(((each[0] if isinstance(each, tuple) else each) or 1 for each in settings), default=1)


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
        raise ConfigError(f"Buckets has {count} lengths for {len(data)} samples")
    return leaf
