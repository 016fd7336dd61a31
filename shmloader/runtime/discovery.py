"""Find the random generators at the top of the user's modules, which no pickle shows."""

import contextlib
import gc
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from shmloader.randomness import global_generators, is_generator

_DEPTH, _WIDTH = 4, 64
_OPAQUE = sys.stdlib_module_names - {"abc", "builtins", "types"}
_NOT_THE_USERS = sys.stdlib_module_names | {"__main__", "cloudpickle", "numpy", "shmloader", "torch"}


def generators_in(modules: Iterable[str]) -> dict[str, Any]:
    """By dotted name. The user's own modules that these import are searched too, but not libraries."""
    found: dict[str, Any] = {}
    seen = set(map(id, global_generators().values()))
    queue = sorted(modules)
    libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))

    def search(name: str, value: Any, depth: int) -> None:
        if id(value) in seen:
            return
        if is_generator(value):
            seen.add(id(value))
            found[name] = value
            return
        if type(value) in (ModuleType, FunctionType, type):
            home = value.__name__ if type(value) is ModuleType else value.__module__
            file = getattr(sys.modules.get(home), "__file__", None)
            if file and not file.startswith(libraries) and "site-packages" not in file and home not in queue:
                queue.append(home)
        for key, member in _members(value) if depth < _DEPTH else ():
            search(f"{name}.{key}", member, depth + 1)

    for module in queue:
        if module.partition(".")[0] not in _NOT_THE_USERS and module in sys.modules:
            for name, value in sorted(vars(sys.modules[module]).items()):
                if not name.startswith("__"):
                    search(f"{module}.{name}", value, 0)
    return found


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    members: Any = ()
    if kind is list or issubclass(kind, tuple):
        members = enumerate(islice(value, _WIDTH))
    elif kind is dict:
        members = value.items() if len(value) <= _WIDTH else ()
    elif kind is FunctionType:
        cells = gc.get_referents(*value.__closure__ or ())
        members = enumerate([*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *cells])
    elif kind is partial:
        members = enumerate([value.func, *value.args, *value.keywords.values()])
    elif kind is MethodType or kind.__name__ in ("builtin_function_or_method", "method"):
        members = [("self", value.__self__)] if type(value.__self__) is not ModuleType else ()
    elif kind is not ModuleType and kind.__module__.partition(".")[0] not in _OPAQUE:
        attributes = _attributes(value)
        members = attributes.items() if len(attributes) <= _WIDTH else ()
    yield from list(members)


def _attributes(value: Any) -> dict[str, Any]:
    """Not by `vars` or `getattr`, which would wake lazy proxies."""
    found = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            with contextlib.suppress(AttributeError):
                if type(slot) is MemberDescriptorType:
                    found[name] = slot.__get__(value)
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    return found
