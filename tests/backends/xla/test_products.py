"""Narrow factors stay narrow, and a convolution is a convolution."""

import re

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random

pytest.importorskip("jax")
BF16 = ml_dtypes.bfloat16


def products(function, *args, **options):
    """Each dot or convolution of the program for a GPU, with the types of its factors and sum."""
    text = mb.kernel(function).lower(*args, backend="rocm", **options)
    found = re.findall(r"stablehlo\.(dot_general|convolution).* : (\(.*)", text)
    return [(name, *re.findall(r"[<x]([a-z]+\d+)>", types)) for name, types in found]


def widened(dtype):
    return lambda a, b: a.astype(dtype).reshape(2, 3, -1)[:, 1:] @ b.T.astype(dtype)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("function", "left", "right", "types"),
    [
        (lambda a, b: a @ b.T, "f2", "f2", "f16 f16 f32"),
        (lambda a, b: a @ b.T, BF16, BF16, "bf16 bf16 f32"),
        (widened("f4"), BF16, BF16, "bf16 bf16 f32"),
        (widened("f4"), BF16, "i1", "bf16 bf16 f32"),
        (widened("i4"), "i1", "i1", "i8 i8 i32"),
        (widened("i8"), "i1", "i1", "i8 i8 i32"),
        (widened("f4"), BF16, "f2", "f32 f32 f32"),
        (widened("i4"), "u1", "i1", "i32 i32 i32"),
        (widened("f8"), "f2", "f2", "f64 f64 f64"),
        (lambda a, b: (a.astype("f4") / 3) @ b.T, "f2", "f2", "f32 f32 f32"),
    ],
)
def test_the_types_of_a_product(function, left, right, types):
    args = random(6, 40, dtype=left), random(5, 40, dtype=right)
    assert products(function, *args) == [("dot_general", *types.split())]
    agree(function, *args, backends=["xla"])


def test_a_long_sum_of_bytes_is_not_narrowed_to_32_bits():
    x = np.full(2**17, -128, "i1")
    assert agree(lambda x: x.astype("i8") @ x.astype("i8"), x, backends=["xla"]) == 2**31


def test_precision_rounds_the_factors_of_matrix_products():
    def function(a, b):
        return a @ b, a @ b[:, 0]

    a, b = random(6, 40), random(40, 5)
    assert [x[1] for x in products(function, a, b, precision="bfloat16")] == ["bf16", "f32"]
    found, _ = mb.kernel(function, backend="xla", precision="bfloat16")(a, b)
    np.testing.assert_allclose(
        found, a.astype(BF16).astype("f4") @ b.astype(BF16).astype("f4"), 1e-5, 1e-5
    )
    with pytest.raises(mb.BackendError, match="no precision 'half'"):
        mb.kernel(function, backend="xla", precision="half")(a, b)


@pytest.mark.parametrize(
    ("image", "window", "dtype", "options"),
    [
        ((2, 9, 8), (3, 3), "f4", {}),
        ((9, 8), (3, 2), "f8", {"padding": "same", "stride": 2}),
        ((2, 2, 9, 12), (1, 3), "f2", {"padding": 2, "dilation": (1, 3), "stride": (2, 3)}),
        ((1, 3, 3), (3, 3), BF16, {}),
    ],
)
def test_a_convolution_is_a_convolution(image, window, dtype, options):
    def function(x, w):
        return mb.nn.conv2d(np.concatenate([x, x[..., ::-1]], -1), w, **options)

    args = random(*image, 2, dtype=dtype), random(*window, 4, 5, dtype=dtype)
    ((name, factor, *_),) = products(function, *args)
    assert (name, int(factor[-2:])) == ("convolution", 8 * args[0].itemsize)
    agree(function, *args, backends=["xla"])


@pytest.mark.parametrize(
    ("starts", "name"),
    [((1, 3, 5), "convolution"), ((0, 1, 3), "dot_general"), ((2, 1, 0), "dot_general")],
)
def test_patches_that_are_joined_by_hand(starts, name):
    def function(x, w):
        return np.concatenate([x[::2, i : i + 8 : 2] for i in starts], -1) @ w

    args = random(3, 14, 2), random(6, 4)
    assert products(function, *args)[0][0] == name
    agree(function, *args, backends=["xla"])
