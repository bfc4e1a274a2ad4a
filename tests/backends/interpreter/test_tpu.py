"""The earlier forms of Mosaic's ops. Today's are tested through `mb.tpu`."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random

X, INDICES = random(8, 8), np.arange(64, dtype=np.int32).reshape(8, 8) * 3 % 8
V, WORDS = "vector<8x8xf32>", "vector<8x8xi32>"
SHEARED = np.stack([np.roll(row, 1 + 2 * i) for i, row in enumerate(X)])


@pytest.mark.parametrize(
    "options", [{"backend": "interpreter"}, {"backend": "tpu", "simulate": True}], ids=str
)
@pytest.mark.parametrize(
    ("name", "operands", "attributes", "expected"),
    [
        ("matmul", "xxx", "transpose_lhs = true, transpose_rhs = false", X.T @ X + X),
        ("matmul", "xxx", "transpose_lhs = false, transpose_rhs = true", X @ X.T + X),
        ("iota", "", "dimension = 0 : i32", np.indices((8, 8))[0]),
        ("rotate", "x", "amount = 3 : si32, dimension = 0 : si32", np.roll(X, 3, 0)),
        ("rotate", "x", "amount = 1, dimension = 1, stride = 2, stride_dimension = 0", SHEARED),
        ("dynamic_gather", "xi", "dimension = 0 : i32", X[INDICES[0]]),
        ("dynamic_gather", "xi", "dimension = 1 : i32", X[:, INDICES[0]]),
    ],
)
def test_earlier_forms(options, name, operands, attributes, expected):
    values = ", ".join(f"%{x}" for x in operands)
    types = ", ".join(V if x == "x" else WORDS for x in operands)
    result = V if operands else WORDS
    text = f"""
    func.func @f(%x: {V}, %i: {WORDS}) -> {result} {{
      %y = "tpu.{name}"({values}) {{{attributes}}} : ({types}) -> {result}
      return %y : {result}
    }}"""
    runner = mb.ModelRunner(text, **options)
    runner.compile()
    np.testing.assert_allclose(runner.invoke("f", X, INDICES), expected, atol=1e-5)
