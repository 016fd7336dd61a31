"""Keep only some fields of each sample."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from shmloader.chunks.schemas import decode_schema
from shmloader.chunks.values import OBJECTS, row_type
from shmloader.columns.capture import table_of
from shmloader.columns.table import Schema, Table
from shmloader.columns.tree import ROOT, Names, Node, Tree, child_names, leaf_names, open_container, walk
from shmloader.errors import ConfigError

Fields = tuple[str, ...] | None


class NoSuchField(Exception):
    def __init__(self, field: str, known: Iterable[Names]) -> None:
        names = [names[0] for names in known if names[0]]
        have = f"Its fields are {names}." if names else "It has no fields, so leave `fields` out."
        super().__init__(f"`fields` names {field!r}, which a sample lacks. {have}")


class Selection(NamedTuple):
    schema: Schema
    columns: tuple[int, ...]
    buried: Fields = None
    """Set if some fields lie within a column of values, and are still to be picked from each sample."""


def checked_fields(fields: Any) -> Fields:
    if fields is None:
        return None
    names = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str | bytes) else [fields]
    if not names or not all(isinstance(name, str | int | bytes) and name != "" for name in names):
        raise ConfigError(f"fields must be a list of field names such as ['x', 'meta.id'], not {fields!r}")
    return tuple(sorted(set(map(str, names))))


@lru_cache(maxsize=1024)
def stored_selection(encoded_schema: bytes, fields: Fields) -> Selection:
    return select(decode_schema(encoded_schema), fields)


def select(schema: Schema, fields: Fields) -> Selection:
    """The columns that the fields need."""
    if fields is None:
        return Selection(schema, tuple(range(len(schema.leaves))))
    found: set[str] = set()
    holders: list[int] = []
    columns: list[int] = []

    def visit(tree: Tree, names: Names, numbers: Iterator[int], chosen: bool) -> tuple[Tree, bool]:
        found.update(names)
        chosen = chosen or _is_named(names, fields)
        if tree is not None:
            children = _children(names, tree.type, zip(tree.keys, tree.children, strict=True))
            visited = {key: visit(child, name, numbers, chosen) for key, child, name in children}
            kept = {key: child for key, (child, keep) in visited.items() if keep}
            return _narrowed(tree.type, kept), chosen or bool(kept)
        number = next(numbers)
        if schema.leaves[number] == OBJECTS and (within := _within(names, fields)):
            found.update(within)
            holders.append(number)
        if chosen:
            columns.append(number)
        return None, chosen

    tree, _ = visit(schema.tree, ROOT, count(), False)
    for field in fields:
        if field not in found:
            raise NoSuchField(field, leaf_names(schema.tree))
    if holders:
        return select(schema, None)._replace(buried=fields)
    return Selection(Schema(tree, tuple(schema.leaves[i] for i in columns)), tuple(columns))


def pick(table: Table, fields: Fields) -> Table:
    selection = select(table.schema, fields)
    table = Table(selection.schema, table.count, [table.columns[i] for i in selection.columns])
    return pick_from_samples(table, selection.buried) if selection.buried else table


def pick_from_samples(table: Table, fields: tuple[str, ...]) -> Table:
    def picked(value: Any, names: Names) -> Any:
        opened = open_container(value)
        if opened is None or _is_named(names, fields):
            return value
        kept = {
            key: picked(child, name)
            for key, child, name in _children(names, opened[0], opened[1].items())
            if _is_named(name, fields) or _within(name, fields)
        }
        return _narrowed(opened[0], dict.fromkeys(kept)).build(list(kept.values()))

    samples = table.samples()
    for sample in samples:
        if lacking := set(fields).difference(*(names for names, _, _ in walk(sample))):
            raise NoSuchField(min(lacking), (names for names, _, is_leaf in walk(sample) if is_leaf))
    narrowed = table_of((picked(sample, ROOT) for sample in samples), OBJECTS)
    assert narrowed is not None
    return narrowed


def _children(
    names: Names, container: type, items: Iterable[tuple[Any, Any]]
) -> list[tuple[Any, Any, Names]]:
    return [(key, child, child_names(names, container, key, at)) for at, (key, child) in enumerate(items)]


def _is_named(names: Names, fields: tuple[str, ...]) -> bool:
    return any(name in fields for name in names)


def _within(names: Names, fields: tuple[str, ...]) -> list[str]:
    return [field for field in fields if any(not name or field.startswith(name + ".") for name in names)]


def _narrowed(container: type, children: dict[Any, Tree]) -> Node:
    keys = tuple(range(len(children)) if container is tuple else children)
    if container is not tuple and issubclass(container, tuple):
        container = row_type(keys)
    return Node(container, keys, tuple(children.values()))
