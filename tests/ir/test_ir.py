"""The ops that array code becomes, which every back end builds on."""

import re

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import random


def ops(function, *args):
    """The names of the ops in order, apart from constants and terminators."""
    names = re.findall(r"^ +(?:%\S+ = )?(\w+\.\w+|call)", mb.kernel(function).mlir(*args), re.M)
    noise = r"func\.func|arith\.constant|tensor\.empty|\w+\.yield"
    return " ".join(name for name in names if not re.fullmatch(noise, name))


def assign(x):
    x[1] = x[0]


def loop(x):
    for i in mb.range(2):
        x[i, 0] = 1


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: np.tanh(x @ x), "linalg.fill linalg.matmul linalg.generic math.tanh"),
        (lambda x: x.T[::2] + 1, "tensor.extract_slice linalg.generic arith.addf"),
        (lambda x: x.sum(0), "linalg.fill linalg.generic arith.addf"),
        (assign, "tensor.extract_slice tensor.insert_slice"),
        (loop, "call scf.for memref.store bufferization.to_tensor"),
    ],
)
def test_ops(function, wanted):
    assert ops(function, random(4, 4)) == wanted


def test_attributes_say_what_the_types_do_not():
    text = mb.kernel(lambda x: x // 2).mlir(mb.spec(("n",), np.uint8))
    assert 'tensor<?xi8> {mb.dims = ["n"], mb.dtype = "uint8", mb.name = "x"}' in text
    assert "arith.divui" in text


def test_ops_carry_the_users_line():
    b = mb.ModelBuilder()
    with b.scope(b.make_function("f", [b.f32], [b.f32])) as (x,):
        result, line = x * x, (lambda: 0).__code__.co_firstlineno
        b.ret(result)
    assert f'test_ir.py":{line}:' in b.module.operation.get_asm(enable_debug_info=True)
