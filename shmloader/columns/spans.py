"""Settle how each field is padded in each batch, from that batch's own rows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from shmloader.columns.column import Column
from shmloader.columns.padding import Allocate, Padding, Rule, mask_of
from shmloader.columns.regular import shape_error
from shmloader.columns.tree import Names, describe
from shmloader.errors import SampleError
from shmloader.options import Pad


class Span:
    """A field's smallest and largest shape in each batch, and its rule there."""

    def __init__(self, column: Column, names: Names, bounds: list[int]) -> None:
        self.column, self.names, self.bounds = column, names, bounds
        if isinstance(column.shape, tuple):
            self.low = self.high = [list(column.shape)] * (len(bounds) - 1)
        else:
            self.low = np.minimum.reduceat(column.shape, bounds[:-1]).tolist()
            self.high = np.maximum.reduceat(column.shape, bounds[:-1]).tolist()
        self.rules: list[Rule | None] = [None] * len(self.low)

    def require_a_rule(self) -> None:
        if all(self.rules) or self.low == self.high:
            return
        for start, low, high, rule in zip(self.bounds, self.low, self.high, self.rules, strict=False):
            if rule is None and low != high:
                shapes = self.column.shapes()[start:]
                raise shape_error(
                    self.names, shapes[0].tolist(), shapes[(shapes != shapes[0]).any(axis=1)][0].tolist()
                )


def choose_rules(padding: Padding, spans: dict[int, Span]) -> None:
    blanket = padding.blanket
    for span in spans.values():
        named = padding.rule_for(span.names)
        if named:
            span.rules = [named] * len(span.low)
        elif blanket:
            span.rules = [
                blanket if low != high else None for low, high in zip(span.low, span.high, strict=True)
            ]
    if blanket is None or not spans:
        return
    for batch in range(len(next(iter(spans.values())).rules)):
        alike = {i: span.high[batch] for i, span in spans.items() if span.rules[batch] is None}
        padded = [
            span.high[batch][0] if span.low[batch][0] == span.high[batch][0] else -1
            for span in spans.values()
            if span.rules[batch]
        ]
        for i in padding.also_padded(padded, alike):
            spans[i].rules[batch] = blanket


def add_extras(
    pad: Pad, span: Span, shapes: Sequence[Sequence[int]], allocate: Allocate, extras: dict[str, Any]
) -> None:
    each_shape = span.column.shapes() if pad.mask or pad.lengths else np.empty(0, np.int64)
    for key, is_mask in ((pad.mask, True), (pad.lengths, False)):
        if key is None:
            continue
        series = extras.setdefault(key, [None] * len(shapes))
        for batch, (a, b) in enumerate(pairwise(span.bounds)):
            if span.rules[batch] is None:
                continue
            rows = each_shape[a:b]
            extra = (
                mask_of(rows, shapes[batch], pad.side == "left", allocate) if is_mask else rows[:, 0].copy()
            )
            if series[batch] is not None and not np.array_equal(series[batch], extra):
                raise SampleError(
                    f"{describe(span.names)} and another field of different "
                    f"lengths both add the key {key!r}. "
                    "Give each its own: pad={field: Pad(mask=..., lengths=...)}."
                )
            series[batch] = extra
