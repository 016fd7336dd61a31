"""The containers of a sample, apart from the values in them."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Optional

Names = tuple[str, ...]
"""Every spelling of one field's dotted path. Messages use the first."""

ROOT: Names = ("",)


class Node(NamedTuple):
    """A container. A child of None is a leaf."""

    type: type
    keys: tuple[Any, ...]
    children: tuple[Optional["Node"], ...]

    def build(self, values: Sequence[Any]) -> Any:
        if self.type is dict or self.type is OrderedDict:
            return self.type(zip(self.keys, values, strict=True))
        if issubclass(self.type, tuple):
            return tuple.__new__(self.type, values)
        # A dataclass. Its `__post_init__` has run on the sample, and may not suit a batch.
        instance: Any = object.__new__(self.type)
        for key, value in zip(self.keys, values, strict=True):
            object.__setattr__(instance, key, value)
        return instance


Tree = Node | None


def open_container(value: Any) -> tuple[type, dict[Any, Any]] | None:
    """The type that a batch of such values has and the value's fields, or None for a leaf."""
    if isinstance(value, Mapping):
        return dict, dict(value)
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):
            return type(value), dict(zip(value._fields, value, strict=True))
        return tuple, dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def child_names(names: Names, container: type, key: Any, position: int) -> Names:
    by_position_too = issubclass(container, tuple) and key != position
    steps = (key, position) if by_position_too else (key,)
    return tuple(f"{name}.{step}" if name else str(step) for name in names for step in steps)


def describe(names: Names) -> str:
    return f"field {names[0]!r}" if names[0] else "the sample"


def leaf_names(tree: Tree, names: Names = ROOT) -> Iterator[Names]:
    if tree is None:
        yield names
        return
    for position, (key, child) in enumerate(zip(tree.keys, tree.children, strict=True)):
        yield from leaf_names(child, child_names(names, tree.type, key, position))


def walk(value: Any, names: Names = ROOT) -> Iterator[tuple[Names, Any, bool]]:
    """Every container and leaf of a value, parents first, and whether it is a leaf."""
    opened = open_container(value)
    yield names, value, opened is None
    if opened is not None:
        for position, (key, child) in enumerate(opened[1].items()):
            yield from walk(child, child_names(names, opened[0], key, position))


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """The value with each leaf converted. Lists count as containers here."""
    if type(value) is list:
        return [map_leaves(convert, item) for item in value]
    opened = open_container(value)
    if opened is None:
        return convert(value)
    container, fields = opened
    return Node(container, tuple(fields), ()).build([map_leaves(convert, item) for item in fields.values()])


def graft(tree: Tree, branches: Iterator[Tree]) -> Tree:
    """The tree with each leaf replaced by the next of `branches`."""
    if tree is None:
        return next(branches)
    return tree._replace(children=tuple(graft(child, branches) for child in tree.children))


@lru_cache(maxsize=256)
def builder(tree: Tree) -> Callable[..., Any]:
    """A function from leaf values to the whole. It is compiled because it runs for every sample."""
    constants: dict[str, Any] = {}
    arguments: list[str] = []

    def constant(value: Any) -> str:
        constants[name := f"c{len(constants)}"] = value
        return name

    def expression(node: Tree) -> str:
        if node is None:
            arguments.append(f"v{len(arguments)}")
            return arguments[-1]
        parts = [expression(child) for child in node.children]
        if node.type is dict:
            pairs = (f"{constant(key)}: {part}" for key, part in zip(node.keys, parts, strict=True))
            return "{" + ", ".join(pairs) + "}"
        values = "(" + "".join(f"{part}, " for part in parts) + ")"
        return values if node.type is tuple else f"{constant(node.build)}({values})"

    body = expression(tree)
    build: Callable[..., Any] = eval(f"lambda {', '.join(arguments)}: {body}", constants)
    return build
