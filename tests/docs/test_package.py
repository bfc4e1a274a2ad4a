"""The built wheel, installed outside the checkout beside a third party's back end."""

import os
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.docs.test_manual import BLOCK, ROOT

pytestmark = pytest.mark.smoke

PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "abacus"
version = "1"

[project.entry-points."modelbuilder.backends"]
abacus = "abacus"
broken = "abacus_driver"
"""

ABACUS = '''
"""A back end for functions that only add and multiply."""

import modelbuilder as mb

RULES = {"arith.addf": lambda a, b: a + b, "arith.mulf": lambda a, b: a * b}


def evaluate(block, arguments):
    values = dict(zip(block.arguments, arguments))
    *ops, end = (op.operation for op in block.operations)
    for op in ops:
        operands = [values[x] for x in op.operands]
        if op.name == "linalg.generic":
            (values[op.result],) = evaluate(op.regions[0].blocks[0], operands)
        elif op.name == "tensor.empty":
            values[op.result] = None
        elif op.name in RULES:
            values[op.result] = RULES[op.name](*operands)
        else:
            raise mb.UnsupportedError(f"an abacus has no {op.name}")
    return [values[x] for x in end.operands]


class Executable:
    def __init__(self, module):
        self.module = module

    def run(self, name, arguments):
        (function,) = (f for f in self.module.body if f.sym_name.value == name)
        return evaluate(function.entry_block, arguments)


def lower(module):
    return "beads"


compile = Executable
'''


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python in a new environment. That borrows this one's dependencies, so needs no index."""
    home = tmp_path_factory.mktemp("installed")
    (plugin := home / "plugin").mkdir()
    (plugin / "pyproject.toml").write_text(PROJECT)
    (plugin / "abacus.py").write_text(ABACUS)
    for project in (ROOT, plugin):
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home]
        subprocess.run(build, cwd=project, check=True)
    venv.create(home / "env", symlinks=True)
    executable = home / "env/bin/python"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    install = [sys.executable, "-m", "pip", "--python", executable, "install", "--no-index"]
    subprocess.run([*install, "--no-deps", *home.glob("*.whl")], env=environment, check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home / "env"}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def run(*arguments):
        command = [executable, *arguments]
        return subprocess.check_output(command, cwd=home, env=environment, text=True)

    assert Path(run("-c", "import modelbuilder as m; print(m.__file__)")).is_relative_to(packages)
    return run


def test_the_wheel_has_the_sources_the_type_marker_and_the_licence(python):
    listing = "import importlib.metadata as m; print(*m.files('modelbuilder'))"
    files = set(python("-c", listing).split())
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("modelbuilder/**/*.py")}
    assert {file for file in files if file.endswith(".py")} == sources
    assert "modelbuilder/py.typed" in files
    assert any(file.endswith("licenses/LICENSE") for file in files)


def test_the_first_example_of_the_readme_runs(python):
    example = BLOCK.search((ROOT / "README.md").read_text())[2]
    assert "modelbuilder" in example
    python("-c", example)


def test_a_back_end_is_found_through_its_entry_point(python):
    program = """
import numpy as np, modelbuilder as mb
square = mb.kernel(lambda x, y: x * x + y, backend="abacus")
print(square(np.arange(3.0), np.ones(3)), square.lower(np.ones(3), np.ones(3)))
"""
    assert python("-c", program) == "[1. 2. 5.] beads\n"


def test_the_report_says_which_back_ends_work_and_why_not(python):
    rows = dict(re.findall(r"^  (\S+) +(.*)", python("-m", "modelbuilder"), re.MULTILINE))
    assert re.match(r"\d+\.\d+", rows["modelbuilder"])
    assert {rows[name] for name in ("cpu", "interpreter", "xla", "abacus")} == {"works"}
    assert rows["broken"] == "no: ModuleNotFoundError: No module named 'abacus_driver'"
    assert rows["rocm"] == "works" or rows["rocm"].startswith("no: JAX has found no rocm device")
