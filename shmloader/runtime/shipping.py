"""Get the user's functions and data into the workers.

The job is pickled into an anonymous file, followed by the bytes of its large arrays. Workers map
that file copy-on-write, so the arrays exist once however many workers there are.
"""

import contextlib
import importlib
import io
import mmap
import os
import pickle
import struct
import sys
import uuid
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from shmloader.arrays import Array, address_of, bytes_of, round_up, view_as
from shmloader.columns.pickling import Pickler, share_class
from shmloader.columns.tensors import is_tensor
from shmloader.errors import ConfigError
from shmloader.randomness import Dice, global_generators, is_generator
from shmloader.runtime.discovery import generators_in
from shmloader.sources.source import name_of
from shmloader.work.job import Job

_LARGE_ARRAY = 64 << 10
_HEADER = struct.Struct("<QQ")

is_unpacking = False
"""Whether this process is importing the user's modules for a worker."""
mapped_files: set[str] = set()
"""Those of the job's memory maps. Each keeps a descriptor, but never reads through it."""
_kept_classes: list[type] = []


class _JobPickler(Pickler):
    """Also notes the job's random generators, classes and modules."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, 5, self._keep_apart)
        self.buffers: list[memoryview] = []
        self.generators: list[Any] = []
        self.classes: dict[str, type] = {}
        self.modules: set[str] = set()
        self.by_value: list[ModuleType] = []
        self.seen: list[Any] | None = None
        self._checked: set[str] = set()

    def _keep_apart(self, buffer: pickle.PickleBuffer) -> bool:
        if len(buffer.raw()) >= _LARGE_ARRAY:
            self.buffers.append(buffer.raw())
        return len(buffer.raw()) < _LARGE_ARRAY

    def reducer_override(self, value: Any) -> Any:
        if self.seen is not None:
            self.seen.append(value)
        kind = type(value)
        if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject:
            return _reduce_array(value)
        if is_generator(value):
            for name, generator in global_generators().items():
                if value is generator:  # as `from random import shuffle` brings along
                    return _global_generator, (name,)
            self.generators.append(value)
        elif isinstance(value, type | FunctionType | ModuleType):
            self._note_code(value)
        return self.reduce_common(value)

    def _note_code(self, value: Any) -> None:
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if name not in self._checked and name in sys.modules:
            self._checked.add(name)
            if _is_importable(name):
                self.modules.add(name)
            elif name != "__main__" and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.by_value.append(sys.modules[name])
        if isinstance(value, type) and (name not in self.modules or "<locals>" in value.__qualname__):
            self.classes[share_class(value, uuid.uuid4().hex)] = value

    def dump_job(self, job: Job) -> None:
        try:
            self.dump(job)
            self.dump(
                (list(self.generators), dict(self.classes), set(self.modules))
            )  # the memo keeps them the same objects
        finally:
            for module in self.by_value:
                cloudpickle.unregister_pickle_by_value(module)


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
    return _dice(surveyor.generators, surveyor.modules)


def pack(job: Job, descriptor: int) -> None:
    data = io.BytesIO()
    pickler = _JobPickler(data)
    try:
        pickler.dump_job(job)
    except Exception as error:
        raise _unsendable(job, error) from error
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
        job, (generators, classes, modules) = unpickler.load(), unpickler.load()
    finally:
        is_unpacking = False
    for token, cls in classes.items():
        share_class(cls, token)
    _kept_classes.extend(classes.values())
    return job, _dice(generators, modules)


def _dice(generators: list[Any], modules: set[str]) -> Dice:
    return Dice(generators_in(modules) | {f"held {i}": generator for i, generator in enumerate(generators)})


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


def _reduce_array(array: Array) -> tuple[Any, ...]:
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # Mode "c" may have edits that the file lacks.
    if (
        isinstance(whole, np.memmap)
        and whole.filename
        and whole.mode != "c"
        and array.size
        and os.path.exists(whole.filename)
    ):
        start = address_of(array) - address_of(whole)  # a slice's own `offset` is its parent's
        file = (os.fspath(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes)
        return _reopen, (*file, type(array), array.shape, array.dtype, start, array.strides)
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return np.transpose, (array.T,)
    contiguous = array if array.flags.c_contiguous else array.copy()
    return view_as, (pickle.PickleBuffer(bytes_of(np.asarray(contiguous)).data), array.dtype, array.shape)


def _reopen(
    path: str,
    mode: Any,
    offset: int,
    size: int,
    kind: type[Array],
    shape: Any,
    dtype: Any,
    start: int,
    strides: Any,
) -> Array:
    mapped_files.add(os.path.realpath(path))
    whole = np.memmap(path, np.uint8, mode, offset, (size,))
    array = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        vars(array).update(vars(whole))
    return array


def _unsendable(job: Job, error: Exception) -> ConfigError:
    pickler = _JobPickler(io.BytesIO())
    pickler.seen = []
    with contextlib.suppress(Exception):
        pickler.dump_job(job)
    culprit = pickler.seen[-1]
    holder = next(
        (
            f" ({name})"
            for owner in reversed(pickler.seen)
            for name, value in _variables(owner)
            if value is culprit
        ),
        "",
    )
    return ConfigError(
        f"{culprit!r:.200}{holder} cannot be sent to a worker process: {error}. Create or open it inside the "
        'function that uses it, or pass start_method="fork" to inherit it, or num_workers=0.'
    )


def _variables(owner: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, FunctionType):
        names = owner.__code__.co_freevars
        for name, cell in zip(names, owner.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f"`{name}` in {name_of(owner)}", cell.cell_contents
        yield from ((f"`{name}` in {name_of(owner)}", value) for name, value in owner.__globals__.items())
    elif not isinstance(owner, type | ModuleType):
        yield from (
            (f"`{type(owner).__name__}.{name}`", value)
            for name, value in getattr(owner, "__dict__", {}).items()
        )
