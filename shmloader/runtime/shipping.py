"""Get the user's functions and data into the workers.

The job is pickled into an anonymous file, followed by the bytes of its large arrays. Workers map
that file copy-on-write, so the arrays exist once however many workers there are.
"""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import mmap
import os
import pickle
import struct
import sys
import threading
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from shmloader.arrays import round_up
from shmloader.columns.pickling import Pickler, share_class
from shmloader.columns.tensors import is_tensor
from shmloader.randomness import Dice, global_generators, is_generator
from shmloader.runtime.captured import reduce_array, unsendable
from shmloader.runtime.discovery import generators_in
from shmloader.work.job import Job

_LARGE_ARRAY = 64 << 10
_CACHED = type(functools.cache(int))
_HEADER = struct.Struct("<QQ")

is_unpacking = False
"""Whether this process is importing the user's modules for a worker."""
_kept_classes: list[type] = []
_dumping = threading.RLock()
"""Cloudpickle's list of the modules that go by value is global."""


@dataclass
class _Notes:
    """What the pickler met on its way through the job."""

    generators: list[Any] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)
    """Those that a worker imports."""
    classes: dict[str, type] = field(default_factory=dict)
    """Those that go by value, by their tokens."""
    top_level: list[tuple[str, str, Any]] = field(default_factory=list)
    """What goes by value from the top of a module, after that module and its name there."""
    cells: dict[str, Any] = field(default_factory=dict)
    """The `linecache` entries of a notebook's code, for tracebacks."""

    def dice(self) -> Dice:
        held = {f"held {i}": generator for i, generator in enumerate(self.generators)}
        return Dice(generators_in(self.modules) | held)


class _JobPickler(Pickler):
    def __init__(self, file: Any) -> None:
        self.buffers: list[memoryview] = []
        super().__init__(file, 5, partial(_keep_apart, self.buffers))
        self.notes = _Notes()
        self.seen: list[Any] | None = None
        self._by_value: list[ModuleType] = []
        self._checked: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if self.seen is not None:
            self.seen.append(value)
        kind = type(value)
        if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject:
            return reduce_array(value)
        if kind is CodeType:  # cloudpickle would drop the file's name, which tracebacks need
            if not os.path.exists(file := value.co_filename) and (lines := linecache.getlines(file)):
                self.notes.cells[file] = (0, None, lines, file)
            return marshal.loads, (marshal.dumps(value),)
        if kind is _CACHED and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return _cached, (value.__wrapped__, value.cache_parameters())  # it would go by name
        if is_generator(value):
            for name, generator in global_generators().items():
                if value is generator:  # as `from random import shuffle` brings along
                    return _global_generator, (name,)
            self.notes.generators.append(value)
        elif isinstance(value, type | FunctionType | ModuleType):
            self._note_code(value)
        return self.reduce_common(value)

    def _note_code(self, value: Any) -> None:
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if name not in self._checked and name in sys.modules:
            self._checked.add(name)
            if _is_importable(name):
                self.notes.modules.add(name)
            elif name != "__main__" and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._by_value.append(sys.modules[name])
        if isinstance(value, ModuleType):
            return
        top_level: dict[str, object] = getattr(sys.modules.get(name), "__dict__", {})
        if name not in self.notes.modules and top_level.get(qualified := value.__qualname__) is value:
            self.notes.top_level.append((name, qualified, value))
        if isinstance(value, type) and (name not in self.notes.modules or "<locals>" in value.__qualname__):
            self.notes.classes[share_class(value, os.urandom(16).hex())] = value

    def dump_job(self, job: Job) -> None:
        with _dumping:
            try:
                self.dump(job)
                self._note_aliases()
                # The pickler's memo makes what the notes refer to the same objects as those in the job.
                self.dump(tuple(part.copy() for part in vars(self.notes).values()))
            finally:
                for module in self._by_value:
                    cloudpickle.unregister_pickle_by_value(module)

    def _note_aliases(self) -> None:
        """After `from module import rng`, the job's generator must be the module's in a worker too."""
        held = set(map(id, self.notes.generators))
        for module in sorted(self.notes.modules) if held else ():
            members = list(vars(sys.modules[module]).items())
            self.notes.top_level += [(module, name, value) for name, value in members if id(value) in held]


class _Surveyor(_JobPickler):
    """Visits what the pickler would, but copies no data and minds nothing that cannot be pickled."""

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            return int, ()
        try:
            reduced = super().reducer_override(value)
            if (
                reduced is NotImplemented
                and not isinstance(value, type | FunctionType)
                and type(value) not in self.dispatch_table
            ):
                reduced = value.__reduce_ex__(5)
        except Exception:
            return int, ()
        return (int, ()) if isinstance(reduced, str) else reduced


def survey(job: Job) -> Dice:
    """The dice of a job that stays in this process, or in forks of it."""
    with open(os.devnull, "wb") as nowhere:
        surveyor = _Surveyor(nowhere)
        with contextlib.suppress(Exception):
            surveyor.dump_job(job)
    return surveyor.notes.dice()


def pack(job: Job, descriptor: int) -> None:
    data = io.BytesIO()
    pickler = _JobPickler(data)
    try:
        pickler.dump_job(job)
    except Exception as error:
        pickler = _JobPickler(io.BytesIO())
        pickler.seen = []
        with contextlib.suppress(Exception):
            pickler.dump_job(job)
        raise unsendable(pickler.seen, error) from error
    sizes = np.array([len(buffer) for buffer in pickler.buffers], np.int64)
    with open(descriptor, "wb", closefd=False) as file:
        file.writelines([_HEADER.pack(data.tell(), len(sizes)), sizes.tobytes(), data.getvalue()])
        for buffer in pickler.buffers:
            file.seek(round_up(file.tell(), mmap.PAGESIZE))
            file.write(buffer)


def map_job(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))


def unpack(packed: memoryview) -> tuple[Job, Dice]:
    global is_unpacking
    size, count = _HEADER.unpack_from(packed)
    start = _HEADER.size + 8 * count
    buffers, at = [], start + size
    for nbytes in packed[_HEADER.size : start].cast("q"):
        at = round_up(at, mmap.PAGESIZE)
        buffers.append(packed[at : (at := at + nbytes)])
    unpickler = pickle.Unpickler(io.BytesIO(packed[start : start + size]), buffers=buffers)
    is_unpacking = True
    try:
        job, notes = unpickler.load(), _Notes(*unpickler.load())
    finally:
        is_unpacking = False
    for token, cls in notes.classes.items():
        share_class(cls, token)
    _kept_classes.extend(notes.classes.values())
    linecache.cache.update(notes.cells)
    for module, name, value in notes.top_level:
        setattr(_stand_in_for(module), name, value)
    return job, notes.dice()


def _stand_in_for(module: str) -> ModuleType:
    """Plain pickle, as the user's own `multiprocessing.Pool` uses it, looks a function up in its module."""
    if package := module.rpartition(".")[0]:
        _stand_in_for(package)
    return sys.modules.setdefault(module, ModuleType(module))


def _keep_apart(large: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    is_small = len(buffer.raw()) < _LARGE_ARRAY
    if not is_small:
        large.append(buffer.raw())
    return is_small


def _cached(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _global_generator(name: str) -> Any:
    importlib.import_module(name)
    return global_generators()[name]


def _is_importable(module: str) -> bool:
    """Whether a fresh interpreter with this one's path would find the module."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top == "__main__":
        return top != "__main__"
    if not getattr(sys.modules[module], "__file__", None) and getattr(sys.modules.get(top), "__file__", None):
        return True  # a compiled part of a package
    finders = [finder for finder in sys.meta_path if "pytest" not in type(finder).__module__]
    return any(finder.find_spec(top, None) for finder in finders if hasattr(finder, "find_spec"))
