"""Several sources as one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from shmloader import checks
from shmloader.errors import ConfigError
from shmloader.plan import outline
from shmloader.sources.coerce import as_source
from shmloader.sources.source import Source


@dataclass(frozen=True, eq=False, repr=False)
class Mixed(Source):
    sources: tuple[Source, ...]
    weights: list[float] | None
    stop: str

    def __repr__(self) -> str:
        return f"mix({list(self.sources)}, weights={self.weights}, stop={self.stop!r})"

    def for_workers(self) -> Source:
        return replace(self, sources=tuple(source.for_workers() for source in self.sources))

    def _describe(
        self, number: int, parts: list[Source], length_fields: Sequence[str] | None
    ) -> outline.Outline:
        children = [source.describe(parts, length_fields) for source in self.sources]
        return outline.Mixed(number, children, self.weights, self.stop)

    def identity(self) -> dict[str, Any]:
        sources = {f"source {i}": source.identity() for i, source in enumerate(self.sources)}
        return {"kind": "mix", "weights": self.weights, "stop": self.stop, **sources}


def mix(
    sources: Iterable[Any],
    weights: Iterable[float] | None = None,
    *,
    stop: Literal["all", "first", "never"] | None = None,
) -> Source:
    """Samples from several sources, in turn or drawn by weight.

    Args:
        sources: Sources, or anything else that `Loader` takes.
        weights: One for each source. They need not add up to 1.
        stop: End when "all" have ended (the default without weights), when the "first" ends, or
            "never": each restarts, reshuffled. Weights need "first" or "never".
    """
    if isinstance(sources, Source | str | dict) or not isinstance(sources, Iterable):
        raise ConfigError("mix takes a list of sources: mix([one, other])")
    children = tuple(map(as_source, sources))
    if not children:
        raise ConfigError("mix needs at least one source")
    checks.one_of("mix's stop", stop, ("all", "first", "never", None))
    if weights is None:
        return Mixed(children, None, stop or "all")
    shares = [
        checks.number("each of mix's weights", w)
        for w in (weights if isinstance(weights, Iterable) else [weights])
    ]
    if len(shares) != len(children) or not sum(shares):
        raise ConfigError(
            f"mix needs a weight for each of its {len(children)} sources, not all 0, but got {shares}"
        )
    if stop not in ("first", "never"):
        raise ConfigError(
            'weights cannot hold once a source has ended, so mix needs stop="first" or stop="never"'
        )
    return Mixed(children, shares, stop)
