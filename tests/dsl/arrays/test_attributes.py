"""`.flat`, `.item`, `.shape`, `.view`, `.real` and `.imag`, read and written."""

import itertools

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random, refuses

X, Z = random(3, 4), random(3, 4, dtype=complex)


def test_flat_and_item():
    def function(x, at):
        y, t = x.copy(), x.copy()
        y.flat[::5] = 0
        y.flat[at] += 1
        t.T.flat[at[0]] = 7
        t[:, ::2].flat[1:4] = y.flat[:3]
        x[1:].flat = 2
        part = y.flat[2:6]
        part[0] = 9
        items = x.item(5), x.item(1, -1), x.item((0, 1)), t.T.item(at[1])
        return y, t, part, t.T.flat[at], t.T.flat[-2], len(x.flat), list(t.T.flat), items

    agree(function, X, np.array([1, -3]))


def test_setting_the_shape():
    def function(x):
        y = x * 2
        row = y[1]
        y.shape = (2, -1)
        row += 1
        return y

    agree(function, X, twin=lambda x: (x * 2 + [[0], [1], [0]]).astype(x.dtype).reshape(2, 6))
    refuses(mb.UnsupportedError, "an argument", lambda x: setattr(x, "shape", -1), X)


def test_writing_real_and_imaginary_parts():
    def function(z, x):
        real = z.real
        z.imag = x
        z.real += 1
        z.imag[1:][0, ::2] = np.inf
        z.real[x > 0] = 5
        z[0] *= 2
        real[2, 1] -= z.imag[0, 0]
        x.real = 3
        return real, z.imag

    agree(function, Z, X)
    refuses(mb.TraceError, "real array", lambda x: setattr(x, "imag", 0), X)


def test_parts_in_a_loop():
    def function(z, loop=mb.range):
        real = z.real
        for i in loop(1, 3):
            real[i] += real[i - 1]
            z.imag[i, 0] = real[i, 1]

    agree(function, Z, twin=lambda z: function(z, range))


@pytest.mark.parametrize("rows", [0, 2])
def test_views_as_another_dtype(rows):
    kinds = [np.uint8, np.int16, np.float32, np.int64, np.complex64, np.complex128]
    data = np.random.default_rng(0).integers(0, 100, (rows, 32), np.uint8)

    def views(x, flags):
        pairs = itertools.permutations(kinds, 2)
        return [x.view(a).view(b) for a, b in pairs], flags.view(np.int8), flags.view(np.uint32)

    agree(views, data, data > 50, rtol=0, atol=0)
    refuses(mb.ShapeError, "groups of 2", lambda x: x[0, :3].view(float), X)
