"""The rule table, the stages that `lower` shows, and constants on their way into LLVM."""

import re

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_float_constants_arrive_exactly(dtype):
    limits = ml_dtypes.finfo(dtype)
    numbers = [0.1, -0.0, 1 / 3, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
    scalars = [dtype(number) for number in numbers]
    results = mb.kernel(lambda keep, x: [np.where(keep, x, s) for s in scalars])(
        np.zeros(19, bool), np.ones(19, dtype)
    )
    for result, scalar in zip(results, scalars, strict=True):
        assert result.tobytes() == np.full(19, scalar).tobytes()


def test_doubles_round_to_half_just_once():
    x = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, 65519.999999, 2**-25 + 2**-60, np.nan])
    got = mb.kernel(lambda x: x.astype(np.float16))(x)
    np.testing.assert_array_equal(got, x.astype(np.float16))


@pytest.mark.parametrize(
    ("stage", "mark"),
    [("loops", r"vector<\d+xf32>"), ("llvm", r"fadd <\d+ x float>"), ("asm", "add")],
)
def test_stages(stage, mark):
    assert re.search(mark, mb.kernel(lambda x: x + x).lower(np.ones(100, np.float32), stage=stage))


def test_proved_bounds_leave_no_check():
    def stencil(a, out):
        for i in mb.range(1, a.shape[0] - 1):
            out[i] = a[i - 1] + a[i + 1]

    spec = mb.spec(("n",), np.float32)
    assert "mb.check" not in mb.kernel(stencil).mlir(spec, spec)
    assert "mb.check" in mb.kernel(stencil).mlir(spec, mb.spec(("m",), np.float32))


def test_compensated_summation_is_not_reordered():
    @mb.kernel
    def kahan(x):
        total, lost = mb.var(0, np.float32), mb.var(0, np.float32)
        for i in mb.range(x.shape[0]):
            term = x[i] - lost.value
            before = total.value
            total.value += term
            lost.value = (total.value - before) - term
        return total.value

    assert kahan(np.full(10**6, 0.1, np.float32)) == np.float32(100000)


@pytest.mark.parametrize("backend", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    "access",
    [
        "memref.store %one, %a[%i] : memref<?xf32>",
        "affine.store %one, %a[symbol(%i)] : memref<?xf32>",
        """%v = vector.broadcast %one : f32 to vector<1xf32>
           vector.store %v, %a[%i] : memref<?xf32>, vector<1xf32>""",
        """%s = memref.subview %a[%i][1][1]
               : memref<?xf32> to memref<1xf32, strided<[1], offset: ?>>
           linalg.fill ins(%one : f32) outs(%s : memref<1xf32, strided<[1], offset: ?>>)""",
    ],
)
def test_indices_in_text_are_checked(access, backend):
    text = f"""func.func @f(%a: memref<?xf32>, %i: index) {{
        %one = arith.constant 1.0 : f32
        {access}
        return }}"""
    runner, memory = mb.ModelRunner(text, backend), np.zeros(6, np.float32)
    runner.invoke("f", memory[1:4], 2)
    for index in (-1, 3, 2**40):
        with pytest.raises(mb.BoundsError):
            runner.invoke("f", memory[1:4], index)
    assert memory.tolist() == [0, 0, 0, 1, 0, 0]


def test_a_small_array_stored_in_pieces_out_of_order():
    def function(a, b):
        a[[0, 0, 2, -3]] = 0.5
        return b - np.roll(b, 2, 2)

    agree(function, random(4, 6, 4, dtype=np.float64), random(4, 6, 4, dtype=np.float64, seed=1))
