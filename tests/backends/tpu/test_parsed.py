"""Ops that only MLIR text or the builder has, against the interpreter."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random

TEXT = """
func.func private @twice(%v: vector<6xf32>) -> vector<6xf32> {
  %y = arith.addf %v, %v : vector<6xf32>
  return %y : vector<6xf32>
}

func.func @carried(%a: memref<4x6xf32>, %n: i32) -> (vector<6xf32>, i32, tensor<2xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1 : i32
  %rows = memref.dim %a, %c0 : memref<4x6xf32>
  %is_valid = arith.cmpi sge, %n, %one : i32
  cf.assert %is_valid, "n must be positive"
  %first = vector.load %a[%c0, %c0] : memref<4x6xf32>, vector<6xf32>
  %r:2 = scf.for %i = %c1 to %rows step %c1 iter_args(%p = %first, %q = %first)
      -> (vector<6xf32>, vector<6xf32>) {
    %row = vector.load %a[%i, %c0] : memref<4x6xf32>, vector<6xf32>
    %sum = vector.reduction <add>, %row : vector<6xf32> into f32
    %head = vector.extract %row[0] : f32 from vector<6xf32>
    %is_less = arith.cmpf ult, %sum, %head : f32
    %next = scf.if %is_less -> vector<6xf32> {
      %doubled = func.call @twice(%p) : (vector<6xf32>) -> vector<6xf32>
      scf.yield %doubled : vector<6xf32>
    } else {
      %changed = vector.insert %sum, %p[%i] : f32 into vector<6xf32>
      scf.yield %changed : vector<6xf32>
    }
    scf.yield %q, %next : vector<6xf32>, vector<6xf32>
  }
  vector.store %r#0, %a[%c1, %c0] : memref<4x6xf32>, vector<6xf32>
  %power = scf.while (%x = %one) : (i32) -> i32 {
    %goes_on = arith.cmpi slt, %x, %n : i32
    scf.condition(%goes_on) %x : i32
  } do {
  ^bb0(%x: i32):
    %larger = arith.shli %x, %one : i32
    scf.yield %larger : i32
  }
  %outer = vector.outerproduct %r#0, %r#1 : vector<6xf32>, vector<6xf32>
  %u = vector.extract %outer[1, 2] : f32 from vector<6x6xf32>
  %v = vector.extract %outer[2, 1] : f32 from vector<6x6xf32>
  %pair = tensor.from_elements %u, %v : tensor<2xf32>
  return %r#1, %power, %pair : vector<6xf32>, i32, tensor<2xf32>
}

func.func @in_memory(%a: memref<4x6xf32>, %n: i32) {
  %b = memref.alloc() : memref<6x4xf32>
  %c = memref.alloc() : memref<4x4xf32>
  %start = arith.sitofp %n : i32 to f32
  linalg.fill ins(%start : f32) outs(%c : memref<4x4xf32>)
  linalg.transpose ins(%a : memref<4x6xf32>) outs(%b : memref<6x4xf32>) permutation = [1, 0]
  linalg.matmul ins(%a, %b : memref<4x6xf32>, memref<6x4xf32>) outs(%c : memref<4x4xf32>)
  %part = memref.subview %a[0, 1] [4, 4] [1, 1]
      : memref<4x6xf32> to memref<4x4xf32, strided<[6, 1], offset: 1>>
  memref.copy %c, %part : memref<4x4xf32> to memref<4x4xf32, strided<[6, 1], offset: 1>>
  memref.dealloc %b : memref<6x4xf32>
  return
}
"""


def compiled(backend, **options):
    runner = mb.ModelRunner(TEXT, backend=backend, **options)
    runner.compile()
    return runner


@pytest.fixture(scope="module")
def runner(options):
    return compiled("tpu", **options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["carried", "in_memory"])
def test_matches_the_interpreter(runner, name, seed):
    ours, theirs = random(4, 6, seed=seed), random(4, 6, seed=seed)
    results = runner.invoke(name, ours, 100) or ()
    expected = compiled("interpreter").invoke(name, theirs, 100) or ()
    for result, wanted in zip([ours, *results], [theirs, *expected], strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6)


def test_a_failed_assertion(runner):
    with pytest.raises(mb.BackendError, match="n must be positive"):
        runner.invoke("carried", random(4, 6), 0)
