"""Functions that call themselves."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random

HALVES = """
!part = memref<?xf64, strided<[?], offset: ?>>
func.func private @total(%x: !part) -> f64 {
  %0 = arith.constant 0 : index
  %1 = arith.constant 1 : index
  %n = memref.dim %x, %0 : !part
  %one = arith.cmpi eq, %n, %1 : index
  %sum = scf.if %one -> f64 {
    %only = memref.load %x[%0] : !part
    scf.yield %only : f64
  } else {
    %2 = arith.constant 2 : index
    %odd = arith.divui %n, %2 : index
    %even = arith.subi %n, %odd : index
    %a = memref.subview %x[0] [%even] [2] : !part to !part
    %b = memref.subview %x[1] [%odd] [2] : !part to !part
    %p = func.call @total(%a) : (!part) -> f64
    %q = func.call @total(%b) : (!part) -> f64
    %r = arith.addf %p, %q : f64
    scf.yield %r : f64
  }
  return %sum : f64
}
func.func @main(%x: memref<?xf64>) -> f64 {
  %all = memref.cast %x : memref<?xf64> to !part
  %sum = func.call @total(%all) : (!part) -> f64
  return %sum : f64
}"""


def test_views_keep_their_offsets_and_strides():
    x = random(37, dtype=float)
    np.testing.assert_allclose(mb.ModelRunner(HALVES, "cpu").invoke("main", x), x.sum())


def smoothing(same):
    """Two functions that call each other, with a constant, a temporary and a check."""
    b, weights = mb.ModelBuilder(), random(5000, dtype=float)
    row = b.get_memref_type([5000], b.f64)
    first, second = (b.make_function(name, [], [row, row, b.index]) for name in "fg")
    with b.scope(first) as (x, y, n):
        x[1:] = y[:-1] * weights[1:] + x[n]
        with mb.if_(n > 0):
            b.call(second, x, y, n - 1)
    with b.scope(second) as (x, y, n):
        b.call(first, y, x, n)
    with b.scope(b.make_function("main", [], [row, row, b.index])) as (x, y, n):
        b.call(first, x, x if same else y, n)
    return b


@pytest.mark.parametrize("same", [False, True])
def test_arguments_may_be_the_same_array(same):
    results = []
    for backend in ("interpreter", "cpu"):
        runner = mb.ModelRunner(smoothing(same), backend)
        results.append(arrays := random(2, 5000, dtype=float))
        runner.invoke("main", *arrays, 5)
        with pytest.raises(mb.BoundsError, match="index 5000 is out"):
            runner.invoke("main", *arrays.copy(), 5000)
    np.testing.assert_allclose(*results)
