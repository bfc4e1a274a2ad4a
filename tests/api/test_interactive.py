"""Kernels that have no source file: typed at Python's prompt, or in a notebook's cells."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SESSION = """
import numpy as np
import modelbuilder as mb

SCALE = 2
def scaled(x):
    return np.float32(x) * SCALE

@mb.kernel
def positives(x):
    out = np.zeros(len(x), np.float32)
    for i in mb.prange(len(x)):
        with mb.if_(x[i] > 0):
            out[i] = scaled(x[i])
    return out

print("first", positives(np.array([1.0, -1.0, 3.0])))

@mb.kernel
def positives(x):
    return np.maximum(x, 0) * SCALE * 10

print("redefined", positives(np.array([1.0, -1.0, 3.0])))

b = mb.ModelBuilder()
f = b.make_function("total", [b.f64], [b.get_memref_type([-1], b.f64)])
with b.scope(f) as (x,):
    total = mb.var(0.0)
    for i in mb.range(x.shape[0]):
        with mb.if_(x[i] > 1):
            total.value += x[i]
    b.ret(total.value)

print("builder", mb.ModelRunner(b).invoke("total", np.arange(4.0)))

@mb.kernel
def carried(x):
    total = []
    for i in mb.range(len(x)):
        total.append("more")
    return total

try:
    carried(np.ones(3))
except mb.TraceError as error:
    print("refused", error)

"""

NOTEBOOK = """
import sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in sys.stdin.read().split("\\n\\n"):
    shell.run_cell(cell).raise_error()
"""


def output_of(*arguments):
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    done = subprocess.run(command, input=SESSION, cwd=root, capture_output=True, text=True)
    text = done.stdout + done.stderr
    assert "Traceback" not in text
    for line in ("first [2. 0. 6.]", "redefined [20.  0. 60.]", "builder 5.0", "is changed inside"):
        assert line in text
    return text


@pytest.mark.smoke
def test_at_the_prompt():
    assert re.search(r"<stdin(-\d+)?>(-\d+)?:4", output_of("-i"))


def test_in_a_notebook_errors_quote_the_cell(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    assert ':5    total.append("more")' in output_of("-c", NOTEBOOK)
