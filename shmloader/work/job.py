"""All of the user's code and data that a worker needs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from shmloader.columns.padding import Padding
from shmloader.sources import Source


@dataclass
class Job:
    sources: list[Source]
    """By the numbers in the plan's outline."""
    length_fields: tuple[str, ...]
    padding: Padding | None
    """None if samples are not stacked."""
    collate: Callable[[list[Any]], Any] | None
    map_batch: Callable[[Any], Any] | None
    skips_errors: bool
    finish: Callable[[Iterable[Any]], Iterable[Any]] | None = None
    """A framework's last step on each run of batches."""
