"""Sources that can only be read from the start."""

import dis
import inspect
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shmloader import checks
from shmloader.errors import ConfigError
from shmloader.plan import outline
from shmloader.sources.identity import digest_of
from shmloader.sources.source import Source, name_of


@dataclass(frozen=True, eq=False, repr=False)
class Generated(Source):
    fn: Callable[..., Iterable[Any]]
    shards: Sequence[Any] | None = None
    batched: bool = False
    interleave: int = 1
    max_per_shard: int | Callable[[np.random.Generator], int] | None = None
    replay: bool = True

    def __repr__(self) -> str:
        shards = "" if self.shards is None else f", shards={len(self.shards)}"
        return f"from_generator({name_of(self.fn)}{shards})"

    def open(self, shard: int) -> Iterator[Any]:
        samples = self.fn() if self.shards is None else self.fn(self.shards[shard])
        if isinstance(samples, dict | str | bytes) or not (
            isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
        ):
            raise ConfigError(
                f"{name_of(self.fn)} returned a {type(samples).__name__}, but must yield samples "
                "or return an iterable of them"
            )
        return iter(samples)

    def _describe(
        self, number: int, parts: list[Source], length_fields: Sequence[str] | None
    ) -> outline.Outline:
        shards = 1 if self.shards is None else len(self.shards)
        is_endless = False if self.max_per_shard else _looks_endless(self.fn) or None
        return outline.Shards(
            number, shards, self.interleave, self.replay, isinstance(self.fn, Live), is_endless
        )

    def identity(self) -> dict[str, Any]:
        return {
            "kind": "generator",
            "number of shards": None if self.shards is None else len(self.shards),
            "shards": digest_of(self.shards),
            "batched": self.batched,
            "interleave": self.interleave,
            "max_per_shard": "a function" if callable(self.max_per_shard) else self.max_per_shard,
        }

    def locate(self, shard: int | None, position: int) -> str:
        of_shard = "" if self.shards is None or shard is None else f" of shard {self.shards[shard]!r:.300}"
        return f"at position {position}{of_shard}"


@dataclass
class Live:
    """An iterator that is already running, which only the caller's process can go on with."""

    iterator: Iterator[Any] | None = field(repr=False)

    def __call__(self) -> Iterator[Any]:
        iterator, self.iterator = self.iterator, None
        if iterator is None:
            raise ConfigError(
                "the source is a live iterator, which gives one pass, and that pass is over. "
                "For more epochs pass the function that makes it: Loader(read), not Loader(read())."
            )
        return iterator

    def __reduce__(self) -> tuple[Any, ...]:
        return Live, (None,)


def from_generator(
    fn: Callable[..., Iterable[Any]],
    shards: int | Iterable[Any] | None = None,
    *,
    batched: bool = False,
    interleave: int = 32,
    max_per_shard: int | Callable[[np.random.Generator], int] | None = None,
    replay: bool = True,
) -> Source:
    """The samples of `fn(shard)` for each shard, or of one `fn()`, once an epoch.

    Args:
        fn: A generator function, or any function that returns an iterable.
        shards: What to call it with, such as paths. A number `n` means `range(n)`. Shards run in parallel.
        batched: Each item holds many samples along axis 0.
        interleave: How many shards are open at once. Samples are taken from them in turn, so 1 chains them.
        max_per_shard: Close a shard after this many samples. A function gets a random generator and returns
            the number.
        replay: False for a generator that cannot repeat itself, such as a queue's reader.
    """
    if isinstance(fn, Iterator):
        raise ConfigError(
            "from_generator takes the function, not its result: from_generator(read), not "
            "from_generator(read()). To give it arguments, use `shards` or a lambda."
        )
    if isinstance(fn, Iterable) and not callable(fn):
        raise ConfigError(
            f"from_generator takes a function, not a {type(fn).__name__}. Pass that to Loader as it is, "
            "or use from_generator(lambda: iterable)."
        )
    checks.function("from_generator's fn", fn)
    if inspect.isasyncgenfunction(fn) or inspect.iscoroutinefunction(fn):
        raise ConfigError(f"{name_of(fn)} is async. Wrap it in a plain generator that runs the event loop.")
    if checks.is_integer(shards):
        shards = range(checks.integer("shards", shards, 0))
    elif isinstance(shards, str | bytes | os.PathLike | set | frozenset) or not isinstance(
        shards, Iterable | None
    ):
        raise ConfigError(
            f"shards must be a count, or a list in a fixed order such as sorted(paths), not {shards!r:.80}"
        )
    listed = shards if isinstance(shards, range | None) else tuple(shards)
    _check_arguments(fn, listed is not None)
    if listed is not None and not listed:
        logging.getLogger("shmloader").warning(
            "from_generator(%s) has no shards, so it gives no samples. If they come from a glob, check "
            "its pattern and the working directory.",
            name_of(fn),
        )
    if not callable(max_per_shard):
        max_per_shard = checks.optional_integer("max_per_shard", max_per_shard)
    batched, replay = checks.flag("batched", batched), checks.flag("replay", replay)
    return Generated(fn, listed, batched, checks.integer("interleave", interleave), max_per_shard, replay)


def _looks_endless(fn: Any) -> bool:
    """Whether it is a generator with no way to return, or uses one of itertools' endless iterators."""
    fn = getattr(fn, "func", fn)
    if not inspect.isfunction(fn):
        return False
    operations = [instruction.opname for instruction in dis.get_instructions(fn)]
    never_returns = inspect.isgeneratorfunction(fn) and not {"RETURN_VALUE", "RETURN_CONST"} & set(operations)
    names = set(fn.__code__.co_names)
    is_imported = "itertools" in names
    return never_returns or any(
        name in names and (is_imported or fn.__globals__.get(name) is getattr(itertools, name))
        for name in ("count", "cycle")
    )


def _check_arguments(fn: Callable[..., Any], has_shards: bool) -> None:
    try:
        inspect.signature(fn).bind(*[None] * has_shards)
    except TypeError as error:
        call = "with one argument, the shard" if has_shards else "with no argument, as no `shards` are given"
        remedy = "Have it take its shard" if has_shards else "Use from_generator(fn, shards=[...])"
        raise ConfigError(
            f"{name_of(fn)} is called {call}, but: {error}. {remedy}, and bind other arguments with a "
            "lambda or functools.partial."
        ) from None
    except ValueError:
        pass  # some builtins have no signature
