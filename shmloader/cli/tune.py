"""Try worker counts, and show the rate, waiting and memory of each.

TARGET is a path, glob or URL of data files, or module:name. The name is that of anything that a
Loader takes, or of a function with no arguments that returns such a thing.
"""

import importlib
import inspect
import operator
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shmloader as sl
from shmloader.chunks.chunkset import LAYOUTS
from shmloader.cli.common import Report, words
from shmloader.errors import ConfigError, LoaderError
from shmloader.tuning.report import new_figure


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="data files, or module:name")
    add("--batch-size", type=int, default=32, metavar="N", help="0 hands on each item as it is (default: 32)")
    add("--shuffle", action="store_true", help="shuffle, with the default window")
    add("--buckets", metavar="FIELD", help="batch samples by this field's length")
    add("--step-time", type=float, default=0.0, metavar="SECONDS", help="your loop's time for a batch")
    add("--seconds", type=float, default=20.0, help="about how long to take (default: 20)")
    add("--workers", type=counts, metavar="A,B", help="the counts to try (default: found as it goes)")
    add("--plot", type=Path, metavar="FILE", help="draw the table into this image")
    add("--layout", choices=LAYOUTS, default="auto", help="of other programs' MessagePack")


def counts(text: str) -> list[int]:
    """argparse puts this function's name into its message for a bad value."""
    return list(map(int, words(text)))


def run(arguments: Namespace) -> Report:
    if arguments.plot:
        _check_plot(arguments.plot)
    try:
        tuning = sl.tune(
            _source(arguments.target, arguments.layout),
            step_time=arguments.step_time,
            seconds=arguments.seconds,
            workers=arguments.workers,
            batch_size=arguments.batch_size or None,
            pad=0 if arguments.batch_size else None,
            shuffle=arguments.shuffle,
            buckets=sl.Buckets(arguments.buckets) if arguments.buckets else None,
            partition=(0, 1),
        )
    except LoaderError:
        raise
    except Exception as error:  # the target's own code
        notes = (note.partition("\n")[0] for note in getattr(error, "__notes__", ())[:1])
        raise LoaderError(
            " ".join([f"{arguments.target}: {type(error).__name__}: {error}", *notes])
        ) from error
    if arguments.plot:
        tuning.plot(arguments.plot)
    return tuning.as_dict() | {"text": str(tuning)}


def describe(report: Report) -> str:
    return str(report["text"])


def _check_plot(path: Path) -> None:
    """Before the trials, whose time would else be lost."""
    formats = new_figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ConfigError(f"--plot needs a name that ends in .png, .svg, .pdf or the like, not {path}")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot cannot be written: there is no folder {path.parent}")


def _source(target: str, layout: Any) -> Any:
    named = re.fullmatch(r"([\w.]+|.+\.py):([\w.]+)", target)
    if not named or os.path.exists(target):
        return sl.from_chunks(target, layout=layout)
    module, name = named.groups()
    folder, module = os.path.split(module.removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    thing = operator.attrgetter(name)(importlib.import_module(module))
    if inspect.isfunction(thing) and not inspect.isgeneratorfunction(thing):
        made = thing()
        thing = thing if isinstance(made, Iterator) else made
    if isinstance(thing, sl.Loader):
        raise ConfigError(f"{target} is a Loader. Name its source, or call shmloader.tune with its options.")
    return thing
