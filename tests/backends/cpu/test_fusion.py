"""Fusion and reuse of memory, at sizes that are vectorised, blocked and threaded."""

import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def in_place(x):
    x -= x.mean(-1, keepdims=True)
    x /= abs(x).max(-1, keepdims=True)
    return abs(x).sum(-1)


def neighbouring_rows(x):
    weights = np.exp(-abs(x))
    return weights[1:] / weights[:-1].sum(-1, keepdims=True)


def shifted_over_itself(x):
    x[1:] = x[:-1] + x[1:].sum(-1, keepdims=True)
    x[..., :-1] = x[..., 1:]


def rows_and_columns(x):
    weights = np.exp(-abs(x))
    return weights / weights.sum(-1, keepdims=True) / weights.sum(0), weights


def old_value_outlives_a_write(x):
    before = np.tanh(x)
    total = x.sum(-1)
    x[::2] = 0
    return before + x, total


PROGRAMS = [
    softmax,
    layer_norm,
    in_place,
    neighbouring_rows,
    shifted_over_itself,
    rows_and_columns,
    old_value_outlives_a_write,
    lambda x: softmax(x.T).T,
    lambda x: softmax(x)[..., ::-1].cumsum(-1),
    lambda x: (x.T + 1, np.tanh(x.T), x.T[::-1] * x.T),
    lambda x: (x.sum(), x.sum(0), x.max(0), x.argmin(0), x.argmax(), (x > 0).sum(-1)),
    lambda x: (x[..., :3].sum(), x[::2, ::3].max(), x.T.sum(0), x.reshape(-1)[1:].sum()),
]


@pytest.mark.parametrize("shape", [(301, 517), (9000, 11), (3, 40001), (7, 45, 130)])
@pytest.mark.parametrize("function", PROGRAMS)
def test_static(function, shape):
    agree(function, random(*shape), backends=["cpu"])


@pytest.mark.parametrize("function", PROGRAMS)
def test_dynamic(function):
    compiled = mb.kernel(function).compile(mb.spec((None, None), np.float64))
    for shape in [(2, 3), (33, 64), (301, 517), (9000, 11), (3, 40001)]:
        ours, theirs = (random(*shape, dtype=np.float64) for _ in range(2))
        got, wanted = compiled(ours), function(theirs)
        pairs = zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]
        for a, b in [*pairs, (ours, theirs)]:
            if b is not None:
                np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("function", [softmax, layer_norm])
def test_rows_stay_in_cache(function):
    text = mb.kernel(function).lower(mb.spec((2048, 1024), np.float32), stage="fused")
    heading, *stages, last = text.splitlines()
    temporaries = [stage.split()[0].rstrip(":") for stage in stages]
    assert heading == f"rows [2048], keeping {' '.join(temporaries)} to itself"
    assert last.startswith("  out0: f32[2048, 1024] =")


def test_the_listing_of_a_softmax():
    assert mb.kernel(softmax).lower(mb.spec((2048, 1024), np.float32), stage="fused") == (
        "rows [2048], keeping t0 t1 t2 to itself\n"
        "  t0: f32[2048] = maximumf along [1024] of {}(in0)\n"
        "  t1: f32[2048, 1024] = {subf exp}(in0, t0)\n"
        "  t2: f32[2048] = addf along [1024] of {}(t1)\n"
        "  out0: f32[2048, 1024] = {divf}(t1, t2)\n"
    )


@pytest.mark.parametrize("function", [softmax, layer_norm])
def test_rows_are_threaded_and_need_no_heap(function):
    text = mb.kernel(function).lower(mb.spec((2048, 1024), np.float32))
    assert "@mb_parallel" in text and "@mb_allocate" not in text


@pytest.mark.parametrize("shape", [(20_000_000,), (3_000_000, 3), (3, 3_000_000)])
def test_long_sums_are_blocked(shape):
    x = np.full(shape, 0.1, np.float32)
    axis = int(np.argmax(shape))
    np.testing.assert_allclose(mb.kernel(lambda x: x.sum(axis))(x), max(shape) * 0.1, rtol=1e-5)


def test_a_copy_made_inside_a_loop_is_not_used_after_it():
    def function(x, at):
        doubled, out = x + x, np.zeros((3, at.shape[0]), x.dtype)
        for i in mb.range(3):
            out[i] = doubled[at] * i
        return out, doubled

    def twin(x, at):
        return 2 * x[at] * np.arange(3, dtype=x.dtype)[:, None], 2 * x

    agree(function, random(5000), np.array([4, -1, 77]), twin=twin)


def test_an_empty_view_inside_a_written_array():
    def function(out, nothing):
        out += nothing.sum() + 1

    out = np.zeros(8)
    mb.kernel(function)(out, out[3:3])
    assert (out == 1).all()


def test_an_absurd_array_is_refused_even_though_it_would_be_fused_away():
    compiled = mb.kernel(lambda x: np.ones((x.shape[0],) * 3).sum()).compile(mb.spec((None,), bool))
    assert compiled(np.zeros(3, bool)) == 27
    with pytest.raises(MemoryError):
        compiled(np.zeros(10**7, bool))


@pytest.mark.parametrize("shape", [(2051, 1027), (259, 8200)])
def test_reductions_down_long_rows(shape):
    agree(lambda a: (a[:, 0] @ a, a.max(0), a @ a[0]), random(*shape), backends=["cpu"])


@pytest.mark.parametrize("shape", [(75, 43), (70, 2), (70, 3), (41, 5), (35, 2, 33)])
@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
def test_fortran_order_is_turned_on_the_way_to_the_result(shape, dtype):
    a, b, c = (random(*shape, dtype=dtype, seed=seed) for seed in range(3))

    def mixed(a, b, c):
        return a * b + c, a == b, np.where(a == c, b, 3), np.exp(a * 0.01) / (1 + np.exp(b * 0.01))

    agree(mixed, np.asfortranarray(a), np.asfortranarray(b), c, backends=["cpu"])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4"])
def test_narrow_integers_divide_exactly_in_vectors(dtype):
    info = np.iinfo(dtype)
    ends = [info.min, info.min + 1, -1, 0, 1, 2, 3, info.max // 3, info.max - 1, info.max]
    a, b = np.meshgrid(*[np.array(ends).astype(dtype)] * 2)
    agree(lambda a, b: (a // b, a % b, np.fmod(a, b)), a, b, backends=["cpu"])


@pytest.mark.parametrize("shape", [(3, 700), (300, 131), (9, 70_001)])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_any_and_all_stop_early_but_miss_nothing(shape, is_dynamic):
    def truths(a, x):
        return (
            a.any(),
            a.any(0),
            (~a).all(1),
            (x == 0).all(0),
            (x > 0).any(1),
            a[:, :99].T @ a[:, -40:],
        )

    specs = (mb.spec(("m", "n") if is_dynamic else shape, dtype) for dtype in (bool, "f4"))
    kernel = mb.kernel(truths).compile(*specs)
    for places in [], [0], [-1], [shape[1] - 1, shape[1] + 127], slice(None, None, 5), slice(None):
        a = np.zeros(shape, bool)
        a.reshape(-1)[places] = True
        np.testing.assert_equal(kernel(a, a.astype("f4")), truths(a, a.astype("f4")))


@pytest.mark.parametrize("shape", [(20_003, 3), (17_000, 9), (37, 1100)])
@pytest.mark.parametrize("dtype", ["c8", "c16", "i8"])
def test_products_with_few_results(shape, dtype):
    def products(a):
        return a[:, :9].T @ a[:, :9], a @ a[0], a[:, 0] @ a, np.vdot(a[1:], a[:-1])

    a = (random(*shape, dtype=dtype) * 2).round()  # so that the sums are exact
    a = a % 7 if dtype == "i8" else a
    np.testing.assert_equal(mb.kernel(products)(a), products(a))
    dynamic = mb.kernel(products).compile(mb.spec(("m", "n"), dtype))
    np.testing.assert_equal(dynamic(a), products(a))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_of_every_size_become_int64(dtype):
    x = (2.0 ** np.arange(-2, 63)[:, None] * np.linspace(1, 1.99, 16)).astype(dtype).ravel()
    agree(lambda x: (x.astype(int), (-x).astype(int)), x, backends=["cpu"])


@pytest.mark.parametrize("dtype", ["?", "u1", "f8"])
def test_the_search_for_a_position_ends_at_the_first(dtype):
    def firsts(a):
        wrapping = np.where(a[0] > 0, np.arange(a.shape[1]).astype("i1"), 127).min()
        falling = np.where(a[0] > 0, np.arange(a.shape[1])[::-1], 2**63 - 1).min()
        return a.argmax(), a.argmax(1), a[:, :-3].argmin(), wrapping, falling

    kernel, size = mb.kernel(firsts), 70_003
    for places in [], [0, 200], [127, 128, 900], [size - 1], [size - 40, size + 5], slice(size + 9):
        a = np.zeros((2, size), dtype)
        a.reshape(-1)[places] = 1
        np.testing.assert_equal(kernel(a), firsts(a))


def test_reductions_of_a_block_in_fortran_order():
    a = np.asfortranarray(random(37, 21, 19, dtype=float))
    agree(lambda a: (a.var(2), a.argmax(1), a - a.max(2, keepdims=True)), a, backends=["cpu"])
