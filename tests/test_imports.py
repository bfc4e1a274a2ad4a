"""Imports point one way. The language and the back ends share the IR, and nothing else."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {  # what is not listed is what users call, and may import anything
    "errors": set(),
    "ir": {"errors"},
    "elementary": {"errors", "ir"},
    "fusion": {"errors", "ir"},
    "dsl": {"errors", "ir"},
    "system": set(),
    "backends": {"errors", "system", "ir", "elementary", "fusion"},
}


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


def layer(name):
    return [*name.split("."), ""][1]


@pytest.mark.parametrize("importer", sorted(MAY_IMPORT))
def test_no_module_imports_from_a_layer_above_it(importer):
    names = {name for module, name in imports() if layer(module) == importer}
    assert names
    ours = {layer(name) for name in names if name.split(".")[0] == "modelbuilder"}
    assert ours <= {importer, *MAY_IMPORT[importer]}


def test_one_module_imports_mlir():
    importers = {module for module, name in imports() if name.split(".")[0] == "iree"}
    assert importers == {"modelbuilder.ir.mlir"}


@pytest.mark.smoke
def test_importing_the_package_loads_nothing_slow_or_optional():
    command = [sys.executable, "-c", "import sys, modelbuilder; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert "modelbuilder.nn" in loaded
    assert not loaded & {"hypothesis", "jax", "libtpu", "scipy", "torch", "wgpu"}
