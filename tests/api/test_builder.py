"""The C++ class's programs, ported."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import BACKENDS, random

on_each = pytest.mark.parametrize("backend", BACKENDS)
WIDTHS = [784, 256, 256, 10]
LAYERS = list(itertools.pairwise(WIDTHS))


@pytest.fixture
def b():
    return mb.ModelBuilder()


def mnist_on_buffers(b):
    def memref(*shape):
        return b.get_memref_type(shape, b.f32)

    weights = [t for k, n in LAYERS for t in (memref(k, n), memref(n))]
    f = b.make_function("mnist", [], [memref(-1, 784), *weights, memref(-1, 10)])
    with b.scope(f) as (x, *weights, out):
        hidden = [b.alloc(memref(-1, 256), x.shape[0]) for _ in range(2)]
        for w, bias, target in zip(weights[::2], weights[1::2], [*hidden, out], strict=True):
            target.fill(b.constant_f32(0))
            x = b.fc_bias_tanh((x, w, target), bias)
        for buffer in hidden:
            b.dealloc(buffer)


def mnist_on_tensors(b):
    def tensor(*shape):
        return b.get_ranked_tensor_type(shape, b.f32)

    weights = [t for k, n in LAYERS for t in (tensor(k, n), tensor(n))]
    f = b.make_function("mnist", [tensor(None, 10)], [tensor(None, 784), *weights])
    with b.scope(f) as (x, *weights):
        for w, bias in zip(weights[::2], weights[1::2], strict=True):
            init = mb.zeros((x.shape[0], w.shape[1]), np.float32)
            x = b.fc_bias_tanh_tensors(tensor(None, w.shape[1]), (x, w), init, bias)
        b.ret(x)


@on_each
@pytest.mark.parametrize(
    "build", [pytest.param(mnist_on_buffers, marks=pytest.mark.smoke), mnist_on_tensors]
)
def test_mnist(b, backend, build):
    build(b)
    runner = mb.ModelRunner(b, backend)

    def run(x, weights):
        if build is mnist_on_tensors:
            return runner.invoke("mnist", x, *weights)
        runner.invoke("mnist", x, *weights, out := np.full((len(x), 10), np.nan, "f4"))
        return out

    shapes = [shape for k, n in LAYERS for shape in ((k, n), (n,))]
    found = run(np.full((3, 784), 0.03246, "f4"), [np.full(s, 0.1123, "f4") for s in shapes])
    np.testing.assert_allclose(found, np.full((3, 10), 3177.93), rtol=1e-5)

    weights = [random(*shape, seed=i) / 32 for i, shape in enumerate(shapes)]
    for batch in (0, 1, 3, 37):
        expected = x = random(batch, 784)
        for w, bias in zip(weights[::2], weights[1::2], strict=True):
            product = expected.astype(float) @ w
            expected = product + 0.5 * np.tanh(0.5 * (product + bias)) + 0.5
        np.testing.assert_allclose(run(x, weights), expected, 1e-4, 1e-4)


@on_each
def test_the_layer_accumulates_and_checks_dynamic_sizes(b, backend):
    matrix, row = b.get_memref_type([-1, -1], b.f64), b.get_memref_type([-1], b.f64)
    with b.scope(b.make_function("layer", [], [matrix, matrix, row, matrix])) as (x, w, bias, out):
        b.fc_bias_tanh((x, w, out), bias)
    runner = mb.ModelRunner(b, backend)
    x, w, bias, start = (random(*s, dtype=float) for s in [(3, 5), (5, 4), (4,), (3, 4)])
    runner.invoke("layer", x, w, bias, out := start.copy())
    np.testing.assert_allclose(out, b.fused_bias_tanh(start + x @ w, bias))
    for wrong in [(x, w[1:], bias), (x, w, bias[:1]), (x[1:], w, bias)]:
        with pytest.raises(mb.ShapeError):
            runner.invoke("layer", *wrong, out := start.copy())
        np.testing.assert_array_equal(out, start)


@on_each
def test_dot_product(b, backend):
    vector = b.get_vector_type([4], b.f32)
    with b.scope(b.make_function("dot", [b.f32], [b.get_memref_type([], vector), vector])) as (
        x,
        y,
    ):
        b.ret(mb.vector.contract(x[()], y, b.constant_f32(0)))
    steps = np.arange(4, dtype="f4")
    assert mb.ModelRunner(b, backend).invoke("dot", 3 * steps, 2 * steps) == 84


@on_each
@pytest.mark.parametrize(
    ("n", "lanes", "first"),
    [(1, [3], 2), (2, [3], 5), (2, [5], 7), (1, [2, 3], 2), (3, [3, 5], 32)],
)
def test_vector_add(b, backend, n, lanes, first):
    vectors = b.get_memref_type([n], b.get_vector_type(lanes, b.f32))
    with b.scope(b.make_function("add", [], [vectors] * 3)) as (x, y, out):
        last = b.constant_index(n - 1)
        out[last] = x[last] + y[last]
    x, out = np.ones((n, *lanes), "f4"), np.zeros((n, *lanes), "f4")
    mb.ModelRunner(b, backend).invoke("add", x, x.cumsum().reshape(x.shape), out)
    assert out[-1].ravel().tolist() == list(range(first, first + x[0].size))
    assert not out[:-1].any()


@on_each
def test_matmul_over_vector_elements(b, backend):
    shapes = [(2, 3, 4, 5), (3, 2, 5, 3), (2, 2, 4, 3)]
    types = [b.get_memref_type(s[:2], b.get_vector_type(s[2:], b.f32)) for s in shapes]
    with b.scope(b.make_function("matmul", [], types)) as (x, y, out):
        mb.generic(mb.vector.contract, [(x, "ik"), (y, "kj")], [(out, "ij")])
    x, y, start = (random(*shape) for shape in shapes)
    mb.ModelRunner(b, backend).invoke("matmul", x, y, out := start.copy())
    np.testing.assert_allclose(out, start + np.einsum("ikab,kjbc->ijac", x, y), atol=1e-4)


@on_each
def test_loop_nests_over_value_ranges(b, backend):
    matrix = b.get_memref_type([-1, -1], b.i32)
    with b.scope(b.make_function("number_tiles", [], [matrix])) as (x,):
        for corner in mb.loop_nest([0, 0], x.shape, [2, 3]):
            end = (mb.ValueRange(corner) + [2, 3]).affine_min(x.shape)  # noqa: RUF005
            for i, j in mb.loop_nest(corner, end, [1, 1]):
                x[i, j] = 10 * corner[0] + corner[1]
    mb.ModelRunner(b, backend).invoke("number_tiles", x := np.zeros((3, 4), "i4"))
    assert x.tolist() == [[0, 0, 0, 3], [0, 0, 0, 3], [20, 20, 20, 23]]


@on_each
def test_constants_and_tanhf(b, backend):
    with b.scope(b.make_function("f", [b.f32, b.f64, b.index, b.i8], [b.f32])) as (x,):
        b.ret(b.call_tanhf(x) + b.constant_f32(0.1), b.constant_f64(0.1), b.constant_index(-3), 7)
    found = mb.ModelRunner(b, backend).invoke("f", 0.5)
    assert [x.dtype for x in found] == ["f4", "f8", "i8", "i1"]
    assert found == (pytest.approx(np.tanh(0.5) + 0.1), 0.1, -3, 7)


@on_each
def test_calls(b, backend):
    row, values = b.get_memref_type([-1], b.f32), b.get_ranked_tensor_type([-1], b.f32)
    with b.scope(bump := b.make_function("bump", [], [row])) as (x,):
        x += 1
    with b.scope(square := b.make_function("square", [values], [values])) as (x,):
        b.ret(x * x)
    with b.scope(b.make_function("main", [b.f32], [b.get_memref_type([4], b.f32)])) as (x,):
        b.call(bump, x)
        with pytest.raises(mb.TraceError, match="not a slice"):
            b.call(bump, x[1::2])
        x[1::2] += 1
        b.ret(b.call(square, x).sum())
    x = np.zeros(4, "f4")
    assert mb.ModelRunner(b, backend).invoke("main", x) == 10
    assert x.tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize("backend", ["interpreter", "cpu"])
def test_a_function_may_call_itself(b, backend):
    with b.scope(factorial := b.make_function("factorial", [b.i64], [b.i64])) as (n,):
        result = mb.var(1, np.int64)
        with mb.if_(n > 1):
            result.value = n * b.call(factorial, n - 1)
        b.ret(result.value)
    assert mb.ModelRunner(b, backend).invoke("factorial", 5) == 120


@on_each
def test_returning_an_allocation(b, backend):
    row = b.get_memref_type([-1], b.i32)
    with b.scope(b.make_function("sevens", [row], [b.index])) as (n,):
        result = b.alloc(row, n)
        result.fill(7)
        b.ret(result)
    assert mb.ModelRunner(b, backend).invoke("sevens", 3).tolist() == [7, 7, 7]


@on_each
def test_print_memref(b, backend, capfd):
    with b.scope(b.make_function("show", [], [b.get_memref_type([-1, 2], b.f32)])) as (x,):
        b.call_print_memref_f32(x)
    mb.ModelRunner(b, backend).invoke("show", np.array([[1, 2.5]], "f4"))
    assert capfd.readouterr().out == "rank = 2 sizes = 1 2 data =\n[[1.  2.5]]\n"


@on_each
def test_odd_names(b, backend):
    names = ["a b", 'q"\\', "größe", "0", "malloc", "free", "tanhf", "main", "a.b", "x" * 999]
    for number, name in enumerate(names):
        with b.scope(b.make_function(name, [b.f32], [b.get_memref_type([-1], b.f32)])) as (x,):
            b.ret(np.cumsum(x)[-1] + number)
    runner = mb.ModelRunner(b, backend)
    assert [runner.invoke(name, np.ones(2, "f4")) for name in names] == list(range(2, 12))


def test_a_name_from_the_type(b):
    f = b.make_function(lambda type_: f"id_{type_.inputs[0]}", [b.f64], [b.f64])
    assert b.symbol_table["id_f64"] == f


def test_types(b):
    assert str(b.get_memref_type([-1, None, 3], b.i8, 1)) == "memref<?x?x3xi8, 1>"
    assert str(b.get_memref_type([], b.get_vector_type([2], np.float16))) == "memref<vector<2xf16>>"
    assert str(b.get_ranked_tensor_type([-1], mb.ModelBuilder().f64)) == "tensor<?xf64>"


@pytest.mark.parametrize(
    ("misuse", "error", "match"),
    [
        (lambda b: b.get_vector_type([-1], b.f32), mb.ShapeError, "vector"),
        (lambda b: b.get_vector_type([0], b.f32), mb.ShapeError, "vector"),
        (lambda b: b.get_memref_type([-2], b.f32), mb.ShapeError, "not a shape"),
        (lambda b: b.get_memref_type([1], np.uint8), mb.UnsupportedError, "no sign"),
        (lambda b: b.get_memref_type([1], b.get_memref_type([1], b.f32)), mb.TraceError, "element"),
        (lambda b: b.get_ranked_tensor_type([1], b.get_vector_type([1], b.f32)), TypeError, "elem"),
        (lambda b: b.make_function(""), mb.TraceError, "printable"),
        (lambda b: b.make_function("a\0b"), mb.TraceError, "printable"),
        (lambda b: b.make_function("mb.check"), mb.TraceError, "reserved"),
        (lambda b: [b.make_function("f") for _ in "12"], mb.TraceError, "already taken"),
        (lambda b: b.make_function("f", b.f32), mb.TraceError, "list of types"),
        (lambda b: b.make_function("f", [None]), mb.TraceError, "not a type"),
        (lambda b: b.constant_f32(1), mb.TraceError, "being traced"),
        (lambda b: b.scope("f").__enter__(), mb.TraceError, "expected a function"),
    ],
)
def test_misuse(b, misuse, error, match):
    with pytest.raises(error, match=match) as caught:
        misuse(b)
    assert caught.value.where.file == __file__


def use_after_free(b, f, x):
    b.dealloc(buffer := b.alloc(b.get_memref_type([1], b.f32)))
    buffer[0] = x


@pytest.mark.parametrize(
    ("misuse", "match"),
    [
        (lambda b, f, x: None, "has 1 results, but 0 were returned"),
        (lambda b, f, x: b.ret(x.astype(float)), "must be f32, but is f64"),
        (lambda b, f, x: (b.ret(x), x + x), "nothing can follow"),
        (lambda b, f, x: b.call(f), "takes 1 arguments, but got 0"),
        (lambda b, f, x: b.scope(f).__enter__(), "already has a body"),
        (lambda b, f, x: mb.ModelBuilder().constant_f32(1), "scope of another"),
        (lambda b, f, x: b.call(mb.ModelBuilder().make_function("g")), "another builder"),
        (lambda b, f, x: b.emit_call_to_registered_symbol("f", [b.f64], [x]), "is declared as"),
        (lambda b, f, x: b.emit_call_to_registered_symbol("f", [b.f32], [x > 0]), "must be f32"),
        (lambda b, f, x: b.fc_bias_tanh((x, x), x), "fc_args"),
        (use_after_free, "dealloc"),
    ],
)
def test_a_body_that_fails_can_be_built_again(b, misuse, match):
    f = b.make_function("f", [b.f32], [b.f32])
    with pytest.raises(mb.TraceError, match=match), b.scope(f) as (x,):
        misuse(b, f, x)
    with b.scope(f) as (y,):
        with pytest.raises(mb.TraceError, match="outside the function"):
            x + y
        b.ret(-y)
    assert mb.interpret(f, 2.0) == [-2]


def scaler(factor):
    b = mb.ModelBuilder()
    row = b.get_ranked_tensor_type([-1], b.f32)
    with b.scope(f := b.make_function("scale", [row], [row])) as (x,):
        for _ in range(20):  # long enough for threads to interleave
            x = x + 0
        b.ret(x * factor)
    return b, f


@on_each
def test_builders_in_several_threads(backend):
    def run(factor):
        return mb.ModelRunner(scaler(factor)[0], backend).invoke("scale", np.ones(3, "f4"))[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == list(range(8))


@on_each
def test_parts_outlive_their_builder(backend):
    function, op, module = scaler(2)[1], scaler(3)[1].operation, scaler(4)[0].module
    (runner := mb.ModelRunner(scaler(5)[0], backend)).compile()
    element = mb.ModelBuilder().f32
    gc.collect()
    for factor in range(5):  # reuses whatever memory was freed
        scaler(factor)
    x = np.ones(1, "f4")
    assert [mb.interpret(f, x)[0] for f in (function, op)] == [2, 3]
    assert [r.invoke("scale", x) for r in (mb.ModelRunner(module, backend), runner)] == [4, 5]
    assert "@scale" in str(op.parent)
    assert str(element) == "f32"
