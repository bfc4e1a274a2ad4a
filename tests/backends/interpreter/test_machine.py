"""The interpreter on modules that were parsed, and its rule table."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random


def parsed(body, arguments, result):
    text = f"func.func @f({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"
    return mb.ModelRunner(text, backend="interpreter")


def traced(function):
    b = mb.ModelBuilder()
    row = b.get_ranked_tensor_type([-1], b.f32)
    f = b.make_function("f", [row], [row])
    with b.scope(f) as (x,):
        b.ret(function(x))
    return f


@pytest.mark.parametrize(
    ("op", "a", "b", "wanted"),
    [
        ("arith.divsi", -7, 2, -3),
        ("arith.floordivsi", -7, 2, -4),
        ("arith.ceildivsi", 7, 2, 4),
        ("arith.divui", -2, 2, 127),
        ("arith.remsi", -7, 2, -1),
        ("arith.maxui", -1, 5, -1),
        ("arith.shrui", -128, 7, 1),
        ("arith.addi", 127, 1, -128),
        ("math.ipowi", -1, -3, -1),
    ],
)
def test_integers_are_signless(op, a, b, wanted):
    runner = parsed(f"%r = {op} %a, %b : i8", "%a: i8, %b: i8", "i8")
    assert runner.invoke("f", np.int8(a), np.int8(b)) == wanted


def test_a_named_op_with_affine_indices():
    x, taps, out = "tensor<6xf32>", "tensor<3xf32>", "tensor<4xf32>"
    body = f"%r = linalg.conv_1d ins(%x, %w : {x}, {taps}) outs(%y : {out}) -> {out}"
    runner = parsed(body, f"%x: {x}, %w: {taps}, %y: {out}", out)
    wanted = np.correlate(random(6), random(3)) + random(4)
    np.testing.assert_allclose(runner.invoke("f", random(6), random(3), random(4)), wanted, 1e-5)


def test_a_read_out_of_bounds_raises_where_numpy_would_wrap():
    runner = parsed(
        "%r = memref.load %x[%i] : memref<3xf32>", "%x: memref<3xf32>, %i: index", "f32"
    )
    with pytest.raises(mb.BoundsError, match="index -1"):
        runner.invoke("f", random(3), -1)


def test_an_op_without_a_rule_is_named():
    with pytest.raises(mb.UnsupportedError, match=r"(?s)math\.cttz.*custom_rules"):
        parsed("%r = math.cttz %a : i8", "%a: i8", "i8").invoke("f", np.int8(1))


@pytest.mark.smoke
def test_a_custom_rule_gets_whole_arrays():
    shapes = []

    def negated(op, x):
        shapes.append(x.shape)
        return [-x]

    (result,) = mb.interpret(traced(np.tanh), random(1000), custom_rules={"math.tanh": negated})
    np.testing.assert_array_equal(result, -random(1000))
    assert shapes == [(1000,)]


def test_a_result_shares_no_memory_with_an_argument():
    x = random(4)
    assert not np.shares_memory(mb.interpret(traced(lambda x: x[1:]), x)[0], x)
