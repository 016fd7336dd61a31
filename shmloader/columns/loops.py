"""The capture loop, compiled for one schema: it is the only Python work that is done for every sample."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from shmloader.columns.leaves import Arrays, Leaf
from shmloader.columns.table import Schema
from shmloader.columns.tree import Tree

DONE = object()


class Style(NamedTuple):
    """How arrays are copied."""

    direct: frozenset[int] = frozenset()
    """The leaves that go straight to a store."""
    strided: bool = False
    """Whether arrays may be other than C-contiguous, which takes an extra copy."""

    def grabs(self, leaf: Leaf, number: int) -> Sequence[str]:
        if not isinstance(leaf, Arrays):
            return leaf.grab()
        if number in self.direct:
            return (f"put({leaf.array()}, {number})", "{v}.shape")
        return leaf.grab(self.strided)


@lru_cache(maxsize=256)
def compile_loop(schema: Schema, style: Style) -> Callable[..., Any]:
    """`loop(samples, stop, put, *writes, *appends)` returns the first sample that does not fit, or DONE.

    It takes a `write` for each leaf, and an `append` for each expression that the leaves grab.
    """
    constants: dict[str, Any] = {"DONE": DONE}
    checks: list[str] = []
    grabs: list[str] = []
    leaves = enumerate(schema.leaves)

    def require(condition: str) -> None:
        checks.append(f"if not ({condition}): return s")

    def visit(tree: Tree, v: str) -> None:
        if tree is None:
            i, leaf = next(leaves)
            constants.update({f"c{i}{name}": value for name, value in leaf.constants().items()})
            require(leaf.matches().format(v=v, c=f"c{i}"))
            grabs.extend(grab.format(v=v, c=f"c{i}", write=f"write{i}") for grab in style.grabs(leaf, i))
            return
        children = {f"{v}_{i}": key for i, key in enumerate(tree.keys)}
        constants[f"{v}_type"], constants[f"{v}_keys"] = tree.type, tree.keys
        require(f"type({v}) is {v}_type")
        if issubclass(tree.type, tuple):
            checks.append(f"[{', '.join(children)}] = {v}")
        elif issubclass(tree.type, dict):
            require(f"tuple({v}) == {v}_keys" if tree.type is OrderedDict else f"len({v}) == {len(children)}")
            checks.extend(f"{child} = {v}[{key!r}]" for child, key in children.items())
        else:
            require(f"len(getattr({v}, '__dict__', ())) <= {len(children)}")
            checks.extend(f"{child} = getattr({v}, {key!r})" for child, key in children.items())
        for child, name in zip(tree.children, children, strict=True):
            visit(child, name)

    visit(schema.tree, "s")
    grabs = grabs or ["None"]
    parameters = [f"write{i}" for i in range(len(schema.leaves))] + [f"append{i}" for i in range(len(grabs))]
    source = [
        f"def capture(samples, stop, put, {', '.join(parameters)}):",
        "  for s in samples:",
        "    try:",
        *(f"      {check}" for check in checks),
        # A store's place is used up by a `put`, so those come after all else that can fail.
        *(f"      g{i} = {grab}" for i, grab in sorted(enumerate(grabs), key=lambda each: "put(" in each[1])),
        "    except Exception: return s",
        # Nothing is appended until all is grabbed, so that a misfit leaves no half of a sample.
        *(f"    append{i}(g{i})" for i in range(len(grabs))),
        "    if stop: break",
        "  return DONE",
    ]
    exec(compile("\n".join(source), "<shmloader capture>", "exec"), constants)
    loop: Callable[..., Any] = constants["capture"]
    return loop
