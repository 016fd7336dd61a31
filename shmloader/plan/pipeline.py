"""The chain of stages for one pass over a source.

    generators   Interleave -> Transformed -> Screen -> Window
    sequences    Indices    -> Transformed -> Screen -> Window, for buckets or reuse
    chunks       Stretches  -> Loaded -> Window -> Transformed -> Screen -> Window, for buckets or reuse

Stages that have nothing to do are left out. A mix has such a chain, up to the screen, for each source.
"""

import math
from dataclasses import replace
from functools import partial

from shmloader.plan.context import LAST_WINDOW, Context, Pass
from shmloader.plan.indexed import Indices, Sampled
from shmloader.plan.interleave import Interleave
from shmloader.plan.loaded import Loaded
from shmloader.plan.mix import Mix
from shmloader.plan.outline import Arrays, Chunks, Indexed, Items, Mapped, Mixed, Outline, Shards
from shmloader.plan.passes import Passes
from shmloader.plan.placement import Placement
from shmloader.plan.screen import Screen
from shmloader.plan.settings import STORED_WINDOW_SAMPLES, WINDOW_BYTES, WINDOW_SAMPLES, Settings
from shmloader.plan.stream import Opener, Position, Stream
from shmloader.plan.transformed import Transformed
from shmloader.plan.window import Window, WindowRule


def late_transform(outline: Outline, settings: Settings) -> int | None:
    """The source whose samples are made only as their batch is, if any.

    With lengths given in advance, the window can hold indices and not samples.
    """
    shape = settings.shape
    if not isinstance(outline, Mapped | Items) or outline.known_lengths() is None:
        return None
    return outline.source if shape.reuse == 1 and not shape.starved and not settings.skip_errors else None


def is_foreseeable(outline: Outline, settings: Settings) -> bool:
    """Whether a dry run cuts the same batches as a real one."""
    shape, parts = settings.shape, list(outline.parts())
    if (
        outline.count() is None
        or settings.skip_errors
        or any(isinstance(p, Items) and p.sampled for p in parts)
    ):
        return False
    if shape.buckets and outline.known_lengths() is None:
        return False
    stored = isinstance(outline, Arrays) or all(isinstance(part, Chunks | Mixed) for part in parts)
    sizes_matter = shape.window is None and _has_last_window(outline, settings)
    return stored or not sizes_matter or late_transform(outline, settings) is not None


def open_pass(context: Context, outline: Outline, epoch: int, position: Position, rows_before: int) -> Stream:
    run, shape, settings = Pass(context, epoch), context.shape, context.settings
    serves_once = shape.reuse == 1 and not shape.starved
    placeable = serves_once and not shape.buckets and settings.stacks and shape.ordered
    placement = Placement(context, rows_before) if placeable else None
    late = late_transform(outline, settings) is not None
    stored = outline.parent if late and isinstance(outline, Mapped) else outline
    measure = shape.buckets is not None and outline.known_lengths() is None
    rows: Opener
    if isinstance(stored, Chunks):
        # Unshuffled rows lie side by side as they are read.
        rows = partial(Loaded, run, stored, measure, placement if shape.shuffle else None)
    elif isinstance(stored, Indexed) and (late or (isinstance(stored, Arrays) and not measure)):
        rows = _indices(run, stored)
    else:
        rows = _samples(run, outline, measure, placement, WINDOW_BYTES)
    rows = partial(Screen, run, rows)
    if _has_last_window(outline, settings):
        most = STORED_WINDOW_SAMPLES if isinstance(stored, Chunks | Arrays) else WINDOW_SAMPLES
        in_ring = not isinstance(stored, Arrays) and not (late and isinstance(stored, Items))
        rule = _window_rule(run, LAST_WINDOW, most, WINDOW_BYTES)
        rows = partial(Window, run, replace(rule, reuse=shape.reuse, in_ring=in_ring), placement, rows)
    return rows(position)


def _has_last_window(outline: Outline, settings: Settings) -> bool:
    shape = settings.shape
    if shape.buckets or shape.reuse > 1:
        return True
    one_to_one = isinstance(outline, Mapped) and outline.one_to_one
    before = outline.parent if isinstance(outline, Mapped) else outline
    is_shuffled = isinstance(before, Indexed) and not (isinstance(before, Items) and before.sampled)
    if isinstance(outline, Chunks) or (isinstance(outline, Mapped) and not one_to_one):
        is_shuffled = False  # chunks have had no window yet, and one sample's many outputs lie side by side
    return shape.shuffle and not is_shuffled


def _window_rule(run: Pass, source: int, most_rows: int, most_bytes: int) -> WindowRule:
    shape = run.context.shape
    return WindowRule(
        source, shape.window or most_rows, None if shape.window else most_bytes, 1, shape.shuffle, True
    )


def _samples(
    run: Pass, outline: Outline, measure: bool, placement: Placement | None, window_bytes: int
) -> Opener:
    """A stream of the source's samples in the ring, shuffled as far as its order can do that."""
    if isinstance(outline, Shards):
        return partial(Interleave, run, outline, measure, placement)
    if isinstance(outline, Mixed):
        share = window_bytes // len(outline.children)
        chain = _endless if outline.stop == "never" else _samples
        return partial(
            Mix, run, outline, [chain(run, child, measure, None, share) for child in outline.children]
        )
    if isinstance(outline, Chunks):
        rows: Opener = partial(Loaded, run, outline, measure, None)
        rule = _window_rule(run, outline.source, STORED_WINDOW_SAMPLES, window_bytes)
        return partial(Window, run, rule, None, rows) if run.context.shape.shuffle else rows
    before = outline.parent if isinstance(outline, Mapped) else outline
    rows = (
        _indices(run, before)
        if isinstance(before, Arrays | Items)
        else _samples(run, before, False, None, window_bytes)
    )
    return partial(Transformed, run, outline, measure, placement, rows)


def _endless(run: Pass, outline: Outline, measure: bool, placement: None, window_bytes: int) -> Opener:
    def restart(number: int, position: Position, rows_before: int) -> Stream:
        again = replace(run, restarts=(*run.restarts, number))
        return _samples(again, outline, measure, placement, window_bytes)(position)

    return partial(Passes, restart, 0, math.inf)


def _indices(run: Pass, outline: Indexed) -> Opener:
    return partial(Sampled if isinstance(outline, Items) and outline.sampled else Indices, run, outline)
