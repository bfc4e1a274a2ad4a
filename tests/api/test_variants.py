"""A kernel's variants share its constants, and only so many are kept."""

import gc
import sys
import types
import weakref

import numpy as np
import pytest

import modelbuilder as mb
from modelbuilder.ir import blobs
from tests.helpers import agree, random

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")


def test_variants_share_captured_arrays_and_their_packed_form():
    w, table = random(96, 128), random(8192)
    kernel = mb.kernel(lambda x, i: (x @ w, mb.asarray(table)[i]))
    compiled = [kernel.compile(random(rows, 96), np.arange(3)) for rows in (48, 60, 72)]
    held = [[x.ctypes.data for x in c._variant.executable.code.constants] for c in compiled]
    assert len(held[0]) == 2
    assert held[0] == held[1] == held[2]


@pytest.mark.parametrize("dtype", ["float32", "uint8", "complex64", "bool", "bfloat16"])
def test_a_large_constant_has_the_value_that_it_had_when_traced(dtype):
    w = random(20_000, dtype=dtype)
    x, kernel = random(20_000, dtype=dtype, seed=1), mb.kernel(lambda x: x * w + w)
    before = kernel(x)
    w[:] = w[::-1].copy()
    agree(kernel, x)
    np.testing.assert_array_equal(kernel(x), before)


def test_text_with_a_large_constant_runs_without_its_kernel():
    w = random(5000, seed=2)
    text = mb.kernel(lambda x: x + w).mlir(w)
    gc.collect()
    assert not any(name in text for name in blobs._bytes)
    np.testing.assert_array_equal(mb.ModelRunner(text).invoke("lambda", w), 2 * w)


def test_old_variants_are_freed(monkeypatch):
    monkeypatch.setattr(sys.modules[mb.Kernel.__module__], "_MOST_VARIANTS", 2)
    w, made = random(5000), []
    kernel = mb.kernel(lambda x: x.sum() * mb.asarray(w + len(x)))
    gc.collect()
    before = len(blobs._bytes)
    for size in (1, 2, 3, 4, 1):
        np.testing.assert_allclose(kernel(np.ones(size)), size * (w + size), 1e-6)
        made.append(weakref.ref([*kernel._ages][-1].executable.code._library))
    gc.collect()
    assert [library() is not None for library in made] == [False, False, False, True, True]
    assert len(blobs._bytes) == before + 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda state: state.losses.append(1.0), r"'state.losses\[15\]' is new"),
        (lambda state: setattr(state, "tag", state.tag + "!"), "constant 'state.tag' has changed"),
    ],
)
def test_the_warning_names_what_keeps_changing(change, reason):
    kernel = mb.kernel(lambda state: len(state.losses) + len(state.tag), backend="interpreter")
    state = types.SimpleNamespace(losses=[], tag="")

    def train():
        for _ in range(16):
            change(state)
            kernel(state)

    with pytest.warns(UserWarning, match=reason):
        train()
