"""Imports run one way, and the pure parts touch no process, socket or clock."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import shmloader

PACKAGE = Path(shmloader.__file__).parent
BASE = {"arrays", "checks", "errors", "finalizing", "options"}
LAYERS = {"columns": BASE, "chunks": BASE | {"columns"}, "plan": BASE | {"columns"}}
LAYERS["sources"] = LAYERS["chunks"] | {"chunks", "plan", "randomness"}
LAYERS["work"] = LAYERS["sources"] | {"sources"}
LAYERS["runtime"] = LAYERS["work"] | {"work"}
IMPURE = {
    "mmap",
    "multiprocessing",
    "os",
    "psutil",
    "select",
    "selectors",
    "signal",
    "socket",
    "subprocess",
    "time",
}


def imports_of(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    used = {name[1] for name in imports_of(layer) if name[0] == "shmloader"}
    assert layer in used
    assert used - {layer} <= LAYERS[layer]


@pytest.mark.parametrize("layer", ["plan", "columns"])
def test_the_pure_layers_import_nothing_impure(layer):
    used = {name[0] for name in imports_of(layer)}
    assert "numpy" in used
    assert not used & IMPURE


def test_importing_the_package_imports_no_extra():
    code = "import sys, shmloader; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "shmloader.loader" in loaded
    assert not {"torch", "jax", "fsspec", "matplotlib", "tqdm", "zstandard"} & set(loaded)
