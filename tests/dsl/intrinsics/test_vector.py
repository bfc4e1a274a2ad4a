"""The vector layer, `mb.generic` and value ranges, with the C++ ModelBuilder's own tests."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, agree, random, refuses

vector = mb.vector


@pytest.mark.smoke
def test_dot_product():
    def dot(a, b):
        return vector.contract(vector.load(a, 0, 4), vector.load(b, 0, 4))

    assert agree(dot, np.float32([0, 3, 6, 9]), np.float32([0, 2, 4, 6]), twin=np.dot) == 84
    agree(dot, *random(2, 4), twin=np.dot)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("n", "lanes", "first", "last"),
    [(1, (3,), 2, 4), (2, (3,), 5, 7), (2, (5,), 7, 11), (1, (2, 3), 2, 7), (3, (3, 5), 32, 46)],
)
def test_vector_add_on_memrefs_of_vectors(n, lanes, first, last, backend):
    b = mb.ModelBuilder()
    type_ = b.get_memref_type([n], b.get_vector_type(lanes, b.f32))
    with b.scope(b.make_function("add", args=[type_] * 3)) as (x, y, out):
        out[n - 1] = x[n - 1] + y[n - 1]
    runner, out = mb.ModelRunner(b, backend), np.zeros((n, *lanes), np.float32)
    counting = np.arange(1, out.size + 1, dtype=np.float32).reshape(out.shape)
    runner.invoke("add", np.ones_like(out), counting, out)
    assert out[-1].ravel().tolist() == list(range(first, last + 1))
    x, y = random(2, n, *lanes)
    runner.invoke("add", x, y, out)
    np.testing.assert_array_equal(out, [*np.zeros_like(out[1:]), x[-1] + y[-1]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_matmul_over_vector_elements(backend):
    b, shapes = mb.ModelBuilder(), [(4, 16), (16, 8), (4, 8)]
    types = [b.get_memref_type([-1, -1], b.get_vector_type(shape, b.f32)) for shape in shapes]
    with b.scope(b.make_function("matmul", args=types)) as (x, w, out):
        mb.generic(vector.contract, [(x, "mk"), (w, "kn")], [(out, "mn")])
    x, w, out = random(2, 3, 4, 16), random(3, 2, 16, 8), random(2, 2, 4, 8)
    wanted = out + np.einsum("mkab,knbc->mnac", x, w)
    mb.ModelRunner(b, backend).invoke("matmul", x, w, out)
    np.testing.assert_allclose(out, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("a", "b", "lanes", "read_a", "write_b", "read_b", "v", "w"),
    [
        ((5,), (6,), (4,), (3,), (1,), (4,), [0, 0, 42, 42], [42, 1, 13, 13]),
        ((5,), (7,), (4,), (3,), (4,), (5,), [0, 0, 42, 42], [0, 42, 13, 13]),
        ((4, 5), (6,), (4,), (3, 3), (1,), (3,), [0, 0, 42, 42], [42, 42, 1, 13]),
        ((3, 4), (4, 5), (2, 3), (2, 3), (1, 3), (0, 3),
         [[0, 42, 42], [42, 42, 42]], [[1, 1, 13], [0, 42, 13]]),
    ],
)  # fmt: skip
def test_padded_transfers(a, b, lanes, read_a, write_b, read_b, v, w):
    def transfer(a, b, read_a, write_b, read_b):
        v = vector.load(a, read_a, lanes, padding=42)
        vector.store(v, b, write_b)
        return v, vector.load(b, read_b, lanes, padding=13)

    def window(array, at):
        spans = [slice(i, i + n) for i, n in zip(at[-len(lanes) :], lanes, strict=True)]
        return array[(*at[: -len(lanes)], *spans)]

    def twin(a, b, read_a, write_b, read_b):
        v = window(np.pad(a, (0, 4), constant_values=42), read_a)
        target = window(b, write_b)
        target[...] = v[tuple(map(slice, target.shape))]
        return v, window(np.pad(b, (0, 4), constant_values=13), read_b)

    places = (read_a, write_b, read_b)
    found = agree(transfer, np.zeros(a, "f"), np.ones(b, "f"), *places, twin=twin)
    assert [x.tolist() for x in found] == [v, w]
    agree(transfer, random(*a), random(*b, seed=1), *places, twin=twin)


@pytest.mark.parametrize("dtype", ["f4", "f2", "i4", "u1"])
def test_numpy_works_on_vectors(dtype):
    def compute(v):
        return [
            v * v[0] + 1, v // 2, np.where(v > 1, v, v[:, :1]), np.tanh(v), v.astype(float),
            v.sum(), v.max(0), v.mean(1, keepdims=True), v.argmin(1), (v > 0).any(),
            v.T, v.reshape(5, 3), v[1, 2], v[1:, None, 3], v @ v.T, v @ v[0], np.outer(v[0], v[1]),
        ]  # fmt: skip

    agree(
        lambda x: compute(vector.load(x, (0, 0), x.shape)), random(3, 5, dtype=dtype), twin=compute
    )


def test_the_vector_functions():
    def compute(x, at):
        v = vector.load(x, (0, 0), (2, 4))
        return [
            vector.outerproduct(v[0], v[1], vector.broadcast(1, (4, 4), np.float32)),
            vector.contract(v, v, subscripts="ij,ik->kj"),
            vector.fma(v, v, vector.iota((2, 4), np.float32, axis=0)),
            vector.extract(vector.transpose(v), at[0]),
            vector.shape_cast(v, 8),
        ]

    def twin(x, at):
        return [np.outer(*x) + 1, x.T @ x, x * x + np.float32([[0], [1]]), x[:, at[0]], x.ravel()]

    agree(compute, random(2, 4), np.array([-2]), twin=twin)


@pytest.mark.parametrize("size", [7, 8, 33])
def test_a_vector_loop_with_a_ragged_end(size):
    def scale(x, out):
        for i in mb.prange(0, len(x), 8):
            vector.store(2 * vector.load(x[::-1], i, 8, padding=0), out, i)

    agree(scale, *random(2, size), twin=lambda x, out: np.copyto(out, 2 * x[::-1]))


def test_a_huge_vector_becomes_loops():
    def square(x):
        v = vector.load(x, (0, 0), x.shape)
        return (v @ v + v).sum(0)

    agree(square, random(256, 256), twin=lambda x: (x @ x + x).sum(0), rtol=1e-4)
    if "cpu" in BACKENDS:
        small, large = (mb.kernel(square).lower(random(n, n), stage="llvm") for n in (128, 512))
        assert len(large) < 2 * len(small)


@pytest.mark.parametrize("backend", BACKENDS)
def test_print(backend, capfd):
    mb.kernel(lambda: vector.print(vector.iota(3)), backend=backend)()
    assert capfd.readouterr().out == "[0 1 2]\n"


def test_generic_reduces_in_order_and_updates_several_outputs():
    def compute(a, b):
        decayed, low, total = np.zeros((3, 2), "f"), np.full(3, np.inf, "f"), np.zeros(3, "f")
        mb.generic(lambda x, y, c: c / 2 + x * y, [(a, "ik"), (b.T, "jk")], [(decayed, "ij")])
        mb.generic(lambda x, m, s: (min(m, x), s + x), [(a, "ij")], [(low, "i"), (total, "i")])
        return decayed, low, total

    def twin(a, b):
        return (a * np.float32([0.125, 0.25, 0.5, 1])) @ b, a.min(1), a.sum(1)

    agree(compute, random(3, 4), random(4, 2), twin=twin)


def test_value_ranges_work_pair_by_pair():
    def compute(a, b):
        a = mb.ValueRange(a)
        return [
            list(x) for x in (a + b, a - b, a.min(b), a.max(b), a.affine_min(b), a.affine_max(b))
        ]

    found = agree(compute, (1, 7), (4, 2))
    assert found == [[5, 9], [-3, 5], [1, 2], [4, 7], [1, 2], [4, 7]]


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (mb.BoundsError, "4 lanes from index 3", lambda x: vector.load(x, 3, 4)),
        (mb.BoundsError, "from index -1", lambda x: vector.load(x, x.argmin() * 0 - 1, 4, 0)),
        (mb.ShapeError, "cannot place", lambda x: vector.load(x, 0, (2, 2))),
        (mb.ShapeError, "cannot contract", lambda x: vector.iota(3) @ vector.iota(4)),
        (mb.TraceError, "mb.vector.load", lambda x: x + vector.iota(5)),
        (mb.TraceError, "needs a vector", lambda x: vector.store(x, x, 0)),
        (mb.ShapeError, "range of 2 values with one of 1", lambda x: mb.ValueRange(x[:2]) + [1]),  # noqa: RUF005
        (mb.ShapeError, "sizes 2 and 5", lambda x: mb.generic(min, [(x[:2], "i")], [(x, "i")])),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, random(5))
