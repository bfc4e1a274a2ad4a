"""Every function, on the extreme values of every dtype, with and without a wider `out=`.

An expansion that computes in its operand's type where NumPy does not shows only at the extremes.
Expansions are the same for every back end, so the interpreter runs them.
"""

import contextlib
import inspect
import operator
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import modelbuilder as mb
from modelbuilder.dsl.core.dispatch import IMPLEMENTATIONS, display_name
from modelbuilder.ir import scalar_ops

DTYPES = [np.dtype(code) for code in "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()]
# For each dtype of a result, that of the `out` to try.
WIDER = {"?": "i8", "i1": "f8", "u1": "i8", "i2": "i8", "u2": "f8", "i4": "i8", "u4": "u8"}
WIDER |= {"i8": "f8", "u8": "f8", "f2": "f4", "f4": "f8", "c8": "c16"}
WIDER = {np.dtype(narrow): wide for narrow, wide in WIDER.items()}
AT, MASK = np.array([2, 0, 2]), np.array([True, False, True])


def extremes(dtype):
    """Two 3x3 arrays. Sums, differences and products of their elements leave the dtype."""
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = [high, low, high - 1, high, high // 2, 1, 0, high, low + 1]
    else:
        high = float(np.finfo(dtype).max)
        high = high if dtype == np.float16 else high**0.5 / 16  # wide types may add in any order
        values = np.multiply([0.9, -0.8, 0.7, 0.95, 0.5, 1 / high, 0, 0.6, -0.85], high)
        values = values + 0.5j * values[::-1] if dtype.kind == "c" else values
    a = np.array(values, dtype).reshape(3, 3)
    return a, a.T[::-1].copy()


def each(*functions, call):
    return dict.fromkeys(functions, call)


def rising(x):
    return np.array([x.min(), x.max() / 2, x.max()], x.dtype)


# How to call the functions that take more than as many arrays as they need.
CALLS = {
    **each(np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray,
           call=lambda f, a, b: f(a)),
    **each(np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack,
           np.linalg.multi_dot, call=lambda f, a, b, **out: f([a, b], **out)),
    **each(np.split, np.array_split, np.vsplit, np.hsplit, np.repeat, np.tile, np.reshape,
           call=lambda f, a, b: f(a, 9 if f is np.reshape else 3)),
    **each(np.roll, np.delete, np.expand_dims, np.pad, call=lambda f, a, b: f(a, 1)),
    **each(np.convolve, np.correlate, np.outer, np.linalg.outer, np.polyval, np.meshgrid,
           call=lambda f, a, b, **out: f(a[0], b[0], **out)),
    **each(np.swapaxes, np.moveaxis, call=lambda f, a, b: f(a, 0, 1)),
    **each(np.round, np.around,
           call=lambda f, a, b, **out: f(a // 2 if a.itemsize > 2 else a, -1, **out)),
    **each(np.broadcast_arrays, np.result_type, np.dot, np.inner, np.vdot,
           call=lambda f, a, b, **out: f(a, b, **out)),
    **each(np.atleast_1d, np.atleast_2d, np.atleast_3d, call=lambda f, a, b: f(a)),
    **each(np.compress, np.extract, call=lambda f, a, b, **out: f(MASK, a[0], **out)),
    **each(np.quantile, np.nanquantile, np.percentile, np.nanpercentile,
           call=lambda f, a, b, **out: f(a, 0.3, **out)),
    **each(np.union1d, np.intersect1d, np.setxor1d, np.setdiff1d, call=lambda f, a, b: f(a, b[0])),
    **each(np.fft.ifft2, np.fft.irfft2, np.fft.hfft,
           call=lambda f, a, b: f(a)),  # NumPy ignores their `out`
    np.insert: lambda f, a, b: f(a, AT, b, 0),
    np.resize: lambda f, a, b: (f(a, (4, 4)), f(a, 2), f(a[:0], 2)),
    np.put: lambda f, a, b: (f(a, [4, -1, 0], b[0, :2]), f(b.T, AT[:2], a[0, 0]), a, b),
    np.place: lambda f, a, b: (f(a, b != b.max(), b[0, :2]), a),
    np.choose: lambda f, a, b, **out: f(AT, [a, b[0], a[0, 0]], **out),
    np.rollaxis: lambda f, a, b: (f(a[None], 2), f(a[None], 0, 3), f(a[None], 0, -1)),
    np.dsplit: lambda f, a, b: f(a[None], 3),
    np.ediff1d: lambda f, a, b: (f(a), f(a, b[0], b[1, 1])),
    np.logspace: lambda f, a, b: f(a[1, 2], a[2, 0], 4),
    np.geomspace: lambda f, a, b: (f(a[0, 0], a[1, 2], 4), f(a[0, 0], 2, 3, False)),
    np.vander: lambda f, a, b: f(a[0]),
    np.ravel_multi_index: lambda f, a, b: f(a[:2], (300, 7), "wrap"),
    np.partition: lambda f, a, b: f(a, 1),
    np.argpartition: lambda f, a, b: np.take_along_axis(a, f(a, 1), 1),
    np.unique_values: lambda f, a, b: np.sort(f(a)),
    operator.getitem: lambda f, a, b: a[AT],
    operator.setitem: lambda f, a, b: (f(a, AT[:2], b[0]), a),
    np.copyto: lambda f, a, b: (f(a, b), a),
    np.putmask: lambda f, a, b: (f(a, b == b.max(), b), a),
    np.put_along_axis: lambda f, a, b: (f(a, AT[None], b[:1], 0), a),
    np.fill_diagonal: lambda f, a, b: (f(a, b[0]), a),
    np.take: lambda f, a, b, **out: f(a, AT, **out),
    np.take_along_axis: lambda f, a, b: f(a, AT[None], 0),
    np.full: lambda f, a, b: f(2, a[0, 0]),
    np.arange: lambda f, a, b: f(a[0, 0] - 2, a[0, 0]),
    np.linspace: lambda f, a, b: (f(a[0, 0], a[0, 1], 4), f(a[0, 0], 0, 3), f(-1, a[0, 0], 3)),
    np.broadcast_to: lambda f, a, b: f(a, (2, 3, 3)),
    sliding_window_view: lambda f, a, b: f(a, 2, 0),
    np.einsum: lambda f, a, b, **out: f("ik,jk", a, b, **out),
    np.astype: lambda f, a, b: f(a, complex),
    np.can_cast: lambda f, a, b: f(a, np.int16),
    np.where: lambda f, a, b: f(MASK, a, b),
    np.select: lambda f, a, b: f([MASK, ~MASK], [a, b]),
    np.clip: lambda f, a, b, **out: f(a, b[2], b[0], **out),
    np.trim_zeros: lambda f, a, b: f(a[2]),
    np.cumulative_sum: lambda f, a, b, **out: f(a, axis=0, **out),
    np.gradient: lambda f, a, b: (f(a), f(a, b[0, 0])),
    np.trapezoid: lambda f, a, b: (f(a), f(a, b)),
    np.average: lambda f, a, b: (f(a), f(a, weights=b)),
    np.searchsorted: lambda f, a, b: f(rising(a), b),
    np.digitize: lambda f, a, b: f(b, rising(a)),
    np.interp: lambda f, a, b: f(b, rising(a), a[0]),
    np.bincount: lambda f, a, b: f(AT, a[0]),
    np.histogram: lambda f, a, b: (f(a, 3), f(a, 2, weights=b), f(a, 2, density=True)),
    np.unravel_index: lambda f, a, b: f(a % 100, (2, 300)),
    np.linalg.cholesky: lambda f, a, b: f(np.diag(a[1, :2])),
    np.linalg.matrix_power: lambda f, a, b: f(a, 3),
}  # fmt: skip
# These compute nothing from the elements of an array.
NO_ELEMENTS = {np.empty, np.zeros, np.ones, np.empty_like, np.indices, np.eye, np.identity, np.tri}
NO_ELEMENTS |= {np.ix_}
# LAPACK computes these, in floats. Its signs and orders are not unique.
LAPACK = {np.linalg.qr, np.linalg.svd, np.linalg.eig, np.linalg.eigh, np.linalg.eigvals}

UFUNCS = [getattr(np, name) for name in scalar_ops.RULES if hasattr(np, name)]
TOTALS = [np.add, np.multiply, np.maximum, np.fmin, np.bitwise_or, np.logical_xor, np.logaddexp]
METHODS = [getattr(ufunc, method) for ufunc in TOTALS for method in ("reduce", "accumulate")]
FUNCTIONS = list(dict.fromkeys([*IMPLEMENTATIONS, *UFUNCS, *METHODS]))


def name_of(function):
    owner = getattr(function, "__self__", None)
    is_method = isinstance(owner, np.ufunc)
    return f"np.{owner.__name__}.{function.__name__}" if is_method else display_name(function)


def call_of(function):
    if function in CALLS:
        return CALLS[function]
    count = 1 if function in METHODS else getattr(function, "nin", None)
    if count is None:
        parameters = inspect.signature(IMPLEMENTATIONS[function]).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        count = max(sum(x.default is x.empty for x in named), 1)
    return lambda f, a, b, **out: f(*(a, b, a)[:count], **out)


def leaves(result):
    parts = result if isinstance(result, tuple | list) else None
    return [np.asarray(result)] if parts is None else [x for part in parts for x in leaves(part)]


def in_numpy(run, arrays):
    """The results, or None if NumPy refuses."""
    with np.errstate(all="ignore"), warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        return leaves(run(*(x.copy() for x in arrays)))


def is_close(found, wanted, rtol):
    if wanted.dtype.kind not in "fc":
        return found == wanted
    with np.errstate(all="ignore"):
        found, wanted = found.astype(complex), wanted.astype(complex)
        scale = np.median(abs(wanted[np.isfinite(wanted)])) if np.isfinite(wanted).any() else 0
        return np.isclose(found, wanted, rtol, rtol * scale, equal_nan=True)


def compare(run, *arrays, narrow=None):
    """Checks `run`, and returns NumPy's results, or None if one of the two refuses the call."""
    if (wanted := in_numpy(run, arrays)) is None:
        return None
    try:
        found = leaves(mb.kernel(run, backend="interpreter")(*(x.copy() for x in arrays)))
    except mb.ModelBuilderError:
        return None
    dtype = arrays[0].dtype
    # float16 accumulates in float32, so it may be right where NumPy's own overflows.
    exact = dtype == np.float16 and in_numpy(
        run, [x.astype(np.promote_types(x.dtype, "f8")) for x in arrays]
    )
    for ours, theirs, better in zip(found, wanted, exact or wanted, strict=True):
        floats = [x for x in (dtype, theirs.dtype, narrow or dtype) if x.kind in "fc"]
        rtol = max((float(np.finfo(x).eps) for x in floats), default=0) ** 0.75 * 2
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), dtype
        with np.errstate(all="ignore"):
            agrees = is_close(ours, theirs, rtol) | is_close(ours, better.astype(ours.dtype), rtol)
        if theirs.dtype.kind in "fc":  # which way a product overflows depends on its order
            agrees |= ~np.isfinite(ours) & ~np.isfinite(theirs) & (theirs.itemsize > 2)
        assert np.all(agrees), f"{[x.dtype.name for x in arrays]}: {ours}, but NumPy has {theirs}"
    return wanted


on_each = pytest.mark.parametrize(
    "function", [f for f in FUNCTIONS if f not in NO_ELEMENTS | LAPACK], ids=name_of
)


@on_each
def test_extreme_values_give_numpys_answer_or_an_error(function):
    call, answers = call_of(function), 0
    for dtype in DTYPES:
        arrays = extremes(dtype)
        if (results := compare(lambda a, b: call(function, a, b), *arrays)) is None:
            continue
        answers += 1
        if len(results) == 1 and results[0].dtype in WIDER:
            out = np.zeros(results[0].shape, WIDER[results[0].dtype])
            run = lambda a, b, out: call(function, a, b, out=out)  # noqa: E731
            compare(run, *arrays, out, narrow=results[0].dtype)
    assert answers, "nothing was compared: add a call that works to CALLS"


def overwritten(call):
    def run(a, b):
        result = call(a, b)
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, np.ndarray | mb.Tensor):
                part[...] = 7
        return a, b

    return run


@on_each
def test_a_result_is_a_view_only_where_numpys_is(function):
    call = call_of(function)
    compare(overwritten(lambda a, b: call(function, a, b)), *extremes(np.dtype("f8")))


@pytest.mark.parametrize("dtype", ["?", "i2", "f4"])
@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: (a[np.array(1)], a[:, np.array(1)], b[b.argmax(0)[0, ...]]),
        lambda a, b: a[b.argmax(0)[0]],
        lambda a, b: a.conj(),
        lambda a, b: (a.real, b.view()),
        lambda a, b: (a.astype(a.dtype), b.astype(b.dtype, copy=False)),
        lambda a, b: (a.flatten(), b.ravel()),
        lambda a, b: (np.einsum("ij->ji", a), b.clip(None, 1), b**1, b.sum(())),
        lambda a, b: (np.diff(a, 0), np.rot90(b, 4)),
        lambda a, b: (np.roll(a, 0), np.tile(a, 1), np.pad(a, 0), np.concatenate([b]), b.repeat(1)),
        lambda a, b: (np.linalg.matrix_power(a, 1), np.delete(b, [])),
        lambda a, b: a.round(),
    ],
)
def test_views_and_copies_of_methods_and_idle_calls(call, dtype):
    assert compare(overwritten(call), *extremes(np.dtype(dtype))) is not None
