"""An error on its way to the caller, in its place in the stream."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from shmloader.columns import pickling
from shmloader.errors import ConfigError, LoaderError, WorkerError

_PACKAGE = f"{PurePath(__file__).parents[1]}/"


class Origin(NamedTuple):
    """Which sample of which source. Only the caller can put it in words."""

    source: int
    shard: int | None
    position: int


@dataclass
class Failure:
    summary: str
    pickled: bytes
    """Opaque to the coordinator, which must not import the user's code."""
    trace: str = ""
    origin: Origin | None = None
    where: str = ""
    skippable: bool = True
    original: BaseException | None = field(default=None, repr=False)
    """Kept until the failure leaves its process, so that a debugger can see the frames."""
    _raised: BaseException | None = field(default=None, repr=False)

    @classmethod
    def of(cls, error: BaseException, origin: Origin | None = None, where: str = "") -> "Failure":
        trace = _trace(error) if error.__traceback__ else ""
        if isinstance(error, StopIteration) or not isinstance(error, Exception):
            # Raised as it is, it would end the caller's loop or program as if all were well.
            kind = RuntimeError if isinstance(error, StopIteration) else WorkerError
            cause, error = error, kind(f"the loader's function raised {error!r}")
            error.__cause__ = cause
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(summary, _pickle(error), trace, origin, where, not isinstance(error, ConfigError), error)

    @classmethod
    def fatal(cls, error: LoaderError, origin: Origin | None = None) -> "Failure":
        failure = cls.of(error, origin)
        failure.skippable = False
        return failure

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "original": None, "_raised": None}

    def exception(self, origin: str = "") -> BaseException:
        """The error to raise, given the origin in words."""
        if self._raised is None:
            self._raised = self._annotated(" ".join(filter(None, (self.where, origin))))
        return self._raised

    def _annotated(self, place: str) -> BaseException:
        error = self.original
        if error is None:
            error = WorkerError(self.summary)
            with contextlib.suppress(Exception):
                error = pickle.loads(self.pickled)
        notes = []
        if isinstance(error, LoaderError) and place and len(error.args) == 1:
            error.args = (f"{error.args[0]} ({place})",)
        elif place:
            notes.append(f"Raised {place}.")
        if self.trace and self.original is None:
            notes.append(f"In the worker process:\n{self.trace.rstrip()}")
        if notes:  # not by `add_note`, which a frozen dataclass refuses
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), *notes]
        return error


def is_ours(file: str) -> bool:
    """Whether a frame is the loader's own. Those that only lead to the user's code are not shown."""
    return file.startswith((_PACKAGE, "<shmloader"))


def _trace(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if frames is None and isinstance(error, LoaderError):
        return ""  # its message says all
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__))


def _pickle(error: Exception) -> bytes:
    """The exception as its own type, even if it takes special arguments or holds what cannot be sent."""
    with contextlib.suppress(Exception):
        data = pickling.dumps(error)
        if str(pickle.loads(data)) == str(error):
            return data
    with contextlib.suppress(Exception):
        attributes = {name: _sendable(value) for name, value in vars(error).items()}
        args = _built_in(type(error)).__reduce__(error)[1]  # unlike `args`, these have an OSError's file
        return pickling.dumps(_Rebuilt(type(error), tuple(map(_sendable, args)), attributes))
    return b""


def _sendable(value: Any) -> Any:
    try:
        pickle.loads(pickling.dumps(value))
    except Exception:
        return repr(value)
    return value


class _Rebuilt(NamedTuple):
    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, tuple(self)


def _built_in(kind: type[BaseException]) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    _built_in(kind).__init__(error, *args)
    vars(error).update(attributes)
    return error
