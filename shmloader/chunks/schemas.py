"""A table's schema as bytes, in terms that need neither the user's classes nor torch."""

from functools import lru_cache
from typing import Any

from shmloader.chunks import values
from shmloader.chunks.dtypes import decode_dtype, encode_dtype
from shmloader.chunks.limits import inside
from shmloader.columns.leaves import PYTHON_DTYPES, Arrays, Blobs, Leaf, Lists, Nones, Numbers, Texts
from shmloader.columns.table import Schema
from shmloader.columns.tree import Node, Tree

_MOST_AXES = 63  # NumPy's limit, less the batch axis

_PLAIN_LEAVES: dict[str, Leaf] = {
    **{kind.__name__: Numbers(dtype) for kind, dtype in PYTHON_DTYPES.items()},
    "ints": Lists(PYTHON_DTYPES[int]),
    "floats": Lists(PYTHON_DTYPES[float]),
    "str": Texts(),
    "bytes": Blobs(),
    "nil": Nones(),
    "value": values.OBJECTS,
}
KIND_NAMES = {leaf: name for name, leaf in _PLAIN_LEAVES.items()}


def encode_schema(schema: Schema) -> bytes:
    """The nodes in the order of a walk, parents first."""
    leaves = iter(schema.leaves)
    nodes: list[list[Any]] = []

    def visit(tree: Tree, depth: int) -> None:
        if tree is None:
            nodes.append(_encode_leaf(next(leaves)))
            return
        kind = "tuple" if tree.type is tuple else "named" if issubclass(tree.type, tuple) else "map"
        nodes.append([kind, list(tree.keys)])
        for child in tree.children:
            visit(child, inside(depth))

    visit(schema.tree, 0)
    return values.dumps(nodes)


@lru_cache(maxsize=1024)
def decode_schema(encoded: bytes) -> Schema:
    nodes = values.loads(encoded)[::-1]
    leaves: list[Leaf] = []

    def visit(depth: int) -> Tree:
        kind, *details = nodes.pop()
        if kind not in ("map", "tuple", "named"):
            leaves.append(_decode_leaf(kind, *details))
            return None
        keys = tuple(dict.fromkeys(details[0]))
        container = dict if kind == "map" else tuple if kind == "tuple" else values.row_type(keys)
        return Node(container, keys, tuple([visit(inside(depth)) for _ in keys]))

    tree = visit(0)
    if nodes:
        raise ValueError("the schema has more nodes than its containers hold")
    return Schema(tree, tuple(leaves))


def _encode_leaf(leaf: Leaf) -> list[Any]:
    if isinstance(leaf, Arrays):
        return ["array", encode_dtype(leaf.dtype), leaf.ndim]
    if isinstance(leaf, Numbers) and leaf.numpy:
        return ["scalar", encode_dtype(leaf.dtype)]
    return [KIND_NAMES[leaf]]


def _decode_leaf(kind: str, plain_dtype: Any = None, ndim: int = 0) -> Leaf:
    if kind not in ("array", "scalar"):
        return _PLAIN_LEAVES[kind]
    dtype = decode_dtype(plain_dtype)
    if not dtype.itemsize or dtype.shape or type(ndim) is not int or not 0 <= ndim <= _MOST_AXES:
        raise ValueError(f"no column has the dtype {dtype} and {ndim} axes")
    return Arrays(dtype, ndim) if kind == "array" else Numbers(dtype, numpy=True)
