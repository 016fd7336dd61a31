"""Batch samples of like length together, so that little is wasted on padding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from shmloader import checks
from shmloader.arrays import Ints, bounds_of
from shmloader.errors import ConfigError
from shmloader.plan.cuts import BucketRule, Cut, by_bucket, by_length, even_sizes
from shmloader.sources.identity import digest_of


@dataclass(frozen=True)
class BucketPlan:
    """How some lengths would be batched in one window. It prints as a table."""

    batch_count: int
    padding: float
    """The fraction of the batches' values that are padding."""
    edges: list[int] | None = None
    counts: list[int] | None = None
    """The samples in each bucket.

    If some are longer than the last edge, there is one more count than edges.
    """
    batch_sizes: list[int] | None = None

    def __str__(self) -> str:
        lines = [f"{self.batch_count:,} batches, {self.padding:.1%} padding"]
        if self.edges is not None and self.counts is not None and self.batch_sizes is not None:
            rows = zip([*self.edges, "longer"], self.counts, self.batch_sizes, strict=False)
            lines += [
                "".join(f"{cell:>12}" for cell in row) for row in [("edge", "samples", "batch size"), *rows]
            ]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Buckets:
    """Batch samples of like length together, within each window.

    Args:
        by: A field, whose first axis is the length; several, of which the longest counts; or a
            function of the sample. The fields are padded with 0 unless `pad` says otherwise.
        scheme: "sorted" orders each window by length and cuts it. The others space fixed buckets.
        count: How many fixed buckets to make when there are no `edges`.
        edges: The inclusive upper bounds of fixed buckets. A longer sample goes to one more bucket.
        ratio: Enlarge short fixed buckets' batches to `top_edge / edge * ratio * batch_size`.
        max_tokens: The most rows times padded length in a batch. A longer sample goes alone.
        lengths: A sequence's lengths, if you have them. Then `len(loader)` is known.
    """

    by: str | int | Sequence[str | int] | Callable[[Any], int]
    _: KW_ONLY
    scheme: Literal["sorted", "constant", "linear", "exponential"] | None = None
    count: int = 10
    edges: Sequence[int] | None = None
    ratio: float = 0.0
    max_tokens: int | None = None
    lengths: Sequence[int] | Ints | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.by) and not self.fields:
            raise ConfigError(
                f"Buckets' `by` must be a field, a tuple of fields or a function, not {self.by!r}"
            )
        checks.one_of("Buckets' scheme", self.scheme, ("sorted", "constant", "linear", "exponential", None))
        if self.scheme == "sorted" and (self.edges is not None or self.ratio):
            raise ConfigError('`edges` and `ratio` are for fixed buckets, so leave out scheme="sorted"')
        self.rule()
        if self.lengths is not None:
            object.__setattr__(self, "lengths", _lengths("Buckets' lengths", self.lengths))

    @property
    def fields(self) -> tuple[str, ...]:
        names = self.by if isinstance(self.by, tuple | list) else [self.by]
        return tuple(map(str, names)) if all(isinstance(name, str | int) for name in names) else ()

    def rule(self, multiple: int = 1) -> BucketRule:
        edges = None if self.edges is None else _lengths("Buckets' edges", self.edges)
        if edges is not None and (not len(edges) or (np.diff(edges) <= 0).any()):
            raise ConfigError(f"Buckets' edges must be lengths in rising order, not {self.edges!r}")
        return BucketRule(
            self.scheme or ("constant" if edges is not None or self.ratio else "sorted"),
            checks.integer("Buckets' count", self.count),
            None if edges is None else tuple(edges.tolist()),
            checks.number("Buckets' ratio", self.ratio),
            checks.optional_integer("Buckets' max_tokens", self.max_tokens),
            multiple,
        )

    def identity(self) -> dict[str, Any]:
        """What a saved position depends on."""
        rule = {name: value for name, value in asdict(self.rule()).items() if name != "multiple"}
        lengths = None if self.lengths is None else digest_of(self.lengths)
        return {"by": self.fields or "a function", **rule, "lengths": lengths}

    def plan(self, lengths: Iterable[int], batch_size: int | None = None) -> BucketPlan:
        """What these buckets make of samples of these lengths, without loading any."""
        rule, each = self.rule(), _lengths("lengths", lengths)
        if batch_size is not None or not rule.max_tokens:
            batch_size = checks.integer("batch_size", batch_size)
        edges = rule.edges_for(each) if rule.is_fixed else []
        cut = _cut(rule, each, edges, batch_size)
        if not rule.is_fixed:
            return BucketPlan(len(cut.sizes), _wasted(each, cut))
        sizes = rule.batch_sizes(edges, batch_size or 1)
        if rule.max_tokens:
            fitting = np.maximum(rule.max_tokens // np.maximum([*edges, each.max(initial=1)], 1), 1)
            sizes = np.minimum(fitting, sizes) if batch_size else fitting
        counts = np.bincount(np.searchsorted(edges, each), minlength=len(edges)).tolist()
        return BucketPlan(len(cut.sizes), _wasted(each, cut), edges, counts, sizes[: len(counts)].tolist())


def _cut(rule: BucketRule, lengths: Ints, edges: list[int], batch_size: int | None) -> Cut:
    """The batches of an epoch that is one window."""
    if rule.max_tokens or batch_size is None:
        return rule.by_tokens(lengths, edges, batch_size)
    if rule.is_fixed:
        full, left = by_bucket(lengths, 0, edges, rule.batch_sizes(edges, batch_size))
        return Cut(np.r_[full.order, left.order], np.r_[full.sizes, left.sizes[left.sizes > 0]])
    count = len(lengths)
    kept = count - count % batch_size
    return Cut(np.r_[by_length(lengths[:kept]), kept:count], even_sizes(count, batch_size))


def _wasted(lengths: Ints, cut: Cut) -> float:
    if not lengths.any():
        return 0.0
    longest = np.maximum.reduceat(lengths[cut.order], bounds_of(cut.sizes)[:-1])
    return 1 - int(lengths.sum()) / int(longest @ cut.sizes)


def _lengths(name: str, values: Any) -> Ints:
    array = np.asarray(
        values if hasattr(values, "__array__") or not isinstance(values, Iterable) else list(values)
    )
    if array.ndim != 1 or (len(array) and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ConfigError(f"{name} must be a list of integers that are not negative, not {values!r:.80}")
    return array.astype(np.int64)
