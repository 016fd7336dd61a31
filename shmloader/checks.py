"""Checks of users' arguments, which raise errors that name the argument."""

import math
import numbers
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from shmloader.errors import ConfigError

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, least: int = 1) -> int:
    if not is_integer(value) or value < least:
        raise ConfigError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def optional_integer(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else integer(name, value, least)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ConfigError(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise ConfigError(f"{name} must be a function, not {value!r:.80}")


def byte_count(name: str, value: Any) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", value.lower()) if isinstance(value, str) else None
    count = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else value
    if isinstance(count, float) and count.is_integer():
        count = int(count)
    if not is_integer(count) or count < 1:
        raise ConfigError(
            f"{name} must be a number of bytes, or a size such as '512MiB' or '2GB', not {value!r}"
        )
    return int(count)


def format_bytes(count: float) -> str:
    """A size that `byte_count` reads, rounded up."""
    power = max(0, min(4, int(math.log(max(count, 10) / 10, 1024))))
    return f"{math.ceil(count / 1024**power)}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
