"""Imports point one way: the top level, then backends, then dsl, then MLIR."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["dsl", "backends"]  # from the bottom; whatever is in neither is above both


def imports():
    """Each (module, name that it imports), also from inside functions."""
    for path in sorted((ROOT / "modelbuilder").rglob("*.py")):
        *package, stem = path.relative_to(ROOT).with_suffix("").parts
        module = ".".join([*package, stem])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(source, ".".join(package))
                yield from ((module, f"{source}.{alias.name}") for alias in node.names)


def height(name):
    part = [*name.split("."), ""][1]
    return LAYERS.index(part) if part in LAYERS else len(LAYERS)


def test_no_module_imports_from_a_layer_above_it():
    ours = [pair for pair in imports() if pair[1].split(".")[0] == "modelbuilder"]
    assert ("modelbuilder.backends.protocol", "modelbuilder.dsl.mlir") in ours
    assert [(module, name) for module, name in ours if height(name) > height(module)] == []


def test_one_module_imports_mlir():
    importers = {module for module, name in imports() if name.split(".")[0] == "iree"}
    assert importers == {"modelbuilder.dsl.mlir"}


@pytest.mark.smoke
def test_importing_the_package_loads_nothing_slow_or_optional():
    command = [sys.executable, "-c", "import sys, modelbuilder; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert "modelbuilder.nn" in loaded
    assert not loaded & {"hypothesis", "jax", "libtpu", "scipy", "torch", "wgpu"}
