"""Ordinary kernels as generated GPU kernels: on Vulkan, and in the simulator."""

import re

import numpy as np
import pytest

import modelbuilder as mb
from tests.backends.gpu.helpers import layouts, on_each, options_of
from tests.helpers import agree, random, refuses


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def layer(x, w, bias):
    return np.tanh(x @ w + bias)


def kernels_of(function, *args):
    text = mb.kernel(function, backend="vulkan").lower(*args, stage="kernels")
    return re.findall(r"gpu.func @([a-z]+)_", text)


@pytest.mark.parametrize(
    ("function", "shapes", "kinds"),
    [
        (lambda x, b: np.tanh(x + b), [(64, 300), (300,)], ["pointwise"]),
        (softmax, [(64, 300)], ["rows"]),
        (softmax, [("n", "m")], ["rows"]),
        (layer_norm, [(8, 8, 768)], ["rows"]),
        (layer, [(64, 100), (100, 70), (70,)], ["product"]),
        (lambda x: (x * x).sum(), [(10**6,)], ["reduction"] * 2),
        (lambda x: x.sum(0), [(10**5, 40)], ["reduction"] * 2),
        (np.cumsum, [(10**5,)], ["scan", "serial", "scan"]),
    ],
)
def test_what_becomes_a_kernel(function, shapes, kinds):
    assert kernels_of(function, *(mb.spec(shape, np.float32) for shape in shapes)) == kinds


@pytest.mark.slow
@on_each
@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 70), (2, 1100)])
def test_rows(backends, shape):
    agree(lambda x: (softmax(x), layer_norm(x), x.argmax(-1)), random(*shape), backends=backends)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_a_long_chain_over_rows_fits_in_workgroup_memory(dtype):
    def function(x):
        for _ in range(10):
            x = np.exp(x / x.sum(1, keepdims=True))
        return x

    sizes = [layout.workgroup_bytes for layout in layouts(function, mb.spec((33, 1400), dtype))]
    assert 2**14 < max(sizes) <= 2**15


@on_each
def test_reductions_in_two_passes(backends):
    x = random(300, 9)
    agree(lambda x: (x.sum(0), x.max(), (x > 0).sum(0), x.T.prod(1)), x / 2, backends=backends)


@on_each
def test_products_and_their_epilogues(backends):
    def function(x, w, bias):
        plain = x @ w
        return np.tanh(plain + bias), plain

    agree(function, random(2, 11, 21), random(21, 19), random(19), backends=backends)


@on_each
def test_long_scans(backends):
    x = random(2, 700, dtype="i4")
    agree(lambda x: (np.cumsum(x, 1), np.cumsum(x[0, :512])), x, backends=backends)


@pytest.mark.slow
@on_each
def test_long_scatters_keep_their_order(backends):
    def function(at, x):
        last, total = np.zeros_like(x[:7]), np.ones_like(x[:7])
        last[at] = x
        np.add.at(total, at, x)
        return last, total

    agree(function, random(600, dtype="u1") % 6, random(600, dtype="i8"), backends=backends)


def escape_times(c, limit):
    counts = mb.zeros(c.shape, np.int32)
    for i in mb.prange(c.shape[0]):
        z, n = mb.var(0j), mb.var(0)
        for _ in mb.while_(lambda z=z, n=n: (abs(z.value) < 2) & (n.value < limit)):
            z.value = z.value * z.value + c[i]
            n.value += 1
        counts[i] = n.value
    return counts


@on_each
def test_a_thread_for_each_step_of_a_parallel_loop(backends):
    c = np.linspace(-2 + 0.3j, 0.5 + 0.4j, 70)
    assert kernels_of(escape_times, c, 20) == ["pointwise", "loop"]
    agree(escape_times, c, 20, backends=backends)


@on_each
def test_threads_have_arrays_of_their_own(backends):
    def function(x):
        for i in mb.prange(x.shape[0]):
            x[i, : i + 70] = x[i, : i + 70][::-1] + x[i, :i].sum()

    agree(function, random(20, 90), backends=backends)


@on_each
def test_a_loop_over_elements_is_one_thread_and_a_loop_over_arrays_is_not(backends):
    def function(x):
        for i in mb.range(1, x.shape[0]):
            x[i] += x[i - 1] / 2
        for _ in mb.range(3):
            x[1:] = x[1:] - x[:-1]

    assert kernels_of(function, random(300))[:2] == ["serial", "pointwise"]
    agree(function, random(300), backends=backends)


@on_each
def test_a_search_that_ends_early(backends):
    def function(x, wanted):
        for i in range(len(x)):
            if x[i] == wanted:
                return i
        raise KeyError("not found")

    kernel = mb.kernel(function, **options_of(backends))
    assert kernel(np.arange(1, 41), 31) == 30
    with pytest.raises(KeyError, match="not found"):
        kernel(np.arange(1, 41), 41)


@on_each
def test_a_list_that_grows_is_refused_at_its_line(backends):
    def function(x):
        found = []
        for value in x:
            if value > 0:
                found.append(value)
        return sum(found)

    error = refuses(mb.UnsupportedError, "change its size", function, random(40), backends=backends)
    assert "found.append" in str(error)


@on_each
def test_one_compilation_serves_every_size(backends):
    def function(x, w):
        return softmax(x @ w), x.sum(0), np.cumsum(x, 0)

    specs = mb.spec(("n", "k"), np.float32), mb.spec(("k", 5), np.float32)
    compiled = mb.kernel(function).compile(*specs, **options_of(backends))
    for n, k in [(0, 2), (2, 0), (3, 17)]:
        args = random(n, k), random(k, 5)
        for found, expected in zip(compiled(*args), function(*args), strict=True):
            np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("backends", ["vulkan", "simulated"], indirect=True)
def test_sizes_that_depend_on_the_data(backends):
    agree(lambda x: (x[x > 0], x[:, x[0] < 0] * 2), random(3, 100), backends=backends)


@on_each
def test_a_failed_check_names_its_line_and_spares_the_arguments(backends):
    def function(x, at):
        for i in mb.prange(at.shape[0]):
            x[at[i]] = 0

    x, at = np.ones(40), np.arange(40)
    at[33] = 2**40
    with pytest.raises(mb.BoundsError, match=f"index {2**40} is out of bounds") as caught:
        mb.kernel(function, **options_of(backends))(x, at)
    assert caught.value.where == (__file__, function.__code__.co_firstlineno + 2)
    assert x.all()


@on_each
def test_routines_and_printing_run_between_kernels(backends, capsys):
    def function(a):
        mb.print("trace {}", np.trace(a).real.round())
        return np.linalg.inv(a + 9 * np.eye(3))[1:] * 2

    a = random(3, 3, dtype="c16")
    found = mb.kernel(function, **options_of(backends))(a)
    np.testing.assert_allclose(found, np.linalg.inv(a + 9 * np.eye(3))[1:] * 2)
    assert str(np.trace(a).real.round()) in capsys.readouterr().out


def mandelbrot(out, limit):
    height, width = out.shape
    for i in mb.prange(height):
        y = 2 * i / height - 1
        for j in mb.prange(width):
            c, z, n = complex(2.5 * j / width - 2, y), 0j, 0
            while n < limit:
                z = z * z + c
                if z.real * z.real + z.imag * z.imag > 4:
                    break
                n += 1
            out[i, j] = n


def triangle(out):
    for i in mb.prange(out.shape[0]):
        for j in mb.prange(i):
            out[i, j] += j


def scaled_by_the_first(out):
    for i in mb.prange(out.shape[0]):
        first = out[i, 0]
        for j in mb.prange(out.shape[1]):
            out[i, j] += first


@pytest.mark.slow
@on_each
def test_nested_parallel_loops_share_one_grid(backends):
    out = np.ones((18, 70), "i4")
    text = mb.kernel(mandelbrot, backend="vulkan").lower(out, 9, stage="kernels")
    assert f"constant {out.size} : index" in text
    agree(mandelbrot, out, 9, backends=backends)
    agree(triangle, np.ones((70, 70), "i4"), backends=backends)
    agree(scaled_by_the_first, out, backends=backends)


@on_each
def test_reductions_of_a_parallel_loop(backends):
    def function(x):
        total, count, top, columns = 0.0, 0, -np.inf, np.zeros(3)
        for i in mb.prange(x.shape[0]):
            if x[i, 0] > 0:
                total += np.sqrt(x[i, 0])
                count += 1
            top = max(top, x[i, 1])
            columns += x[i]
        return total, count, top, columns

    agree(function, random(300, 3, dtype="f8"), backends=backends)
