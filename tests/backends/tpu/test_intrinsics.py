"""`mb.tpu`: NumPy, the interpreter, the simulator and the compiler agree on each op."""

import ml_dtypes
import numpy as np
import pytest

import modelbuilder as mb
from tests.helpers import agree, random, refuses

tpu = mb.tpu
PICKS = [5, -1, 0, 5, 2]


def order(x, axis):
    return (np.indices(x.shape, np.int32).sum(0, np.int32) * 7 - 3) % x.shape[axis] - 2


def sheared(x):
    return np.stack([np.roll(row, 3 + 2 * i) for i, row in enumerate(x)])


def box(x, n):
    mask = np.zeros(x.shape, bool)
    mask[1:n, 4:100] = True
    return mask


def both_axes(function):
    return lambda x, n: [function(x, n, axis) for axis in (0, 1)]


def lane_order(v, axis):
    return ((tpu.iota(v.shape, 0) + tpu.iota(v.shape, 1)) * 7 - 3) % v.shape[axis] - 2


# Each op on a vector and a traced integer, and the same in NumPy.
OPS = {
    "matmul": (
        lambda v, n: (
            tpu.matmul(v, v.T, 1.0),
            tpu.matmul(v, v, transpose_rhs=True),
            tpu.matmul(v, v, transpose_lhs=True),
        ),
        lambda x, n: (x @ x.T + 1, x @ x.T, x.T @ x),
    ),
    "iota": (
        both_axes(lambda v, n, axis: tpu.iota(v.shape, axis)),
        lambda x, n: list(np.indices(x.shape, np.int32)),
    ),
    "rotate": (
        both_axes(lambda v, n, axis: (tpu.rotate(v, n, axis), tpu.rotate(v, -3, axis))),
        both_axes(lambda x, n, axis: (np.roll(x, n, axis), np.roll(x, -3, axis))),
    ),
    "strided rotate": (
        lambda v, n: tpu.rotate(v, 3, 1, stride=2, stride_axis=0),
        lambda x, n: sheared(x),
    ),
    "gather": (
        both_axes(lambda v, n, axis: tpu.gather(v, PICKS, axis)),
        both_axes(lambda x, n, axis: np.take(x, PICKS, axis)),
    ),
    "dynamic_gather": (
        both_axes(lambda v, n, axis: tpu.dynamic_gather(v, lane_order(v, axis), axis)),
        both_axes(lambda x, n, axis: np.take_along_axis(x, order(x, axis), axis)),
    ),
    "concatenate": (
        both_axes(lambda v, n, axis: tpu.concatenate([v, -v], axis)),
        both_axes(lambda x, n, axis: np.concatenate([x, -x], axis)),
    ),
    "create_mask": (lambda v, n: tpu.create_mask(v.shape, (1, 4), (n, 100)), box),
    "all_reduce": (
        both_axes(lambda v, n, axis: [tpu.all_reduce(v, axis, k) for k in ("sum", "max", "min")]),
        both_axes(
            lambda x, n, axis: [f(x, axis, keepdims=True) + 0 * x for f in (np.sum, np.max, np.min)]
        ),
    ),
    "broadcast_in_sublanes": (
        lambda v, n: tpu.broadcast_in_sublanes(v, 9),
        lambda x, n: x[0, 9 : 9 + len(x), None] + 0 * x,
    ),
}


def loading(function):
    return lambda x, n: function(mb.vector.load(x, (0, 0), x.shape), n)


@pytest.mark.parametrize("shape", [(8, 128), (13, 200)], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_matches_numpy(on_tpu, name, shape):
    function, twin = OPS[name]
    agree(loading(function), random(*shape), 5, twin=twin, backends=["interpreter"])
    on_tpu(loading(function), random(*shape), 5, twin=twin)


@pytest.mark.parametrize("name", OPS)
def test_compiles_for_v6e(topology, name):
    run = mb.kernel(loading(OPS[name][0])).compile(
        random(16, 256), 5, backend="tpu", topology="v6e:2x2"
    )
    assert "f32[16, 256]" in repr(run)


@pytest.mark.parametrize("dtype", [np.int32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["rotate", "dynamic_gather", "concatenate"])
def test_other_dtypes(on_tpu, name, dtype):
    on_tpu(loading(OPS[name][0]), random(16, 128, dtype=dtype), 5, twin=OPS[name][1])


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (mb.ShapeError, "inner sizes", lambda v, n: tpu.matmul(v, v)),
        (mb.TraceError, "float32 and bfloat16", lambda v, n: tpu.matmul(v > 0, v.T)),
        (mb.TraceError, "needs a vector", lambda v, n: tpu.rotate(n, 1)),
        (ValueError, "stride_axis", lambda v, n: tpu.rotate(v, 1, stride=1)),
        (mb.BoundsError, "index 8", lambda v, n: tpu.gather(v, [8], 0)),
        (mb.BoundsError, "index 132", lambda v, n: tpu.dynamic_gather(v, tpu.iota(v.shape) + n)),
        (mb.ShapeError, "cannot join", lambda v, n: tpu.concatenate([v, v.T])),
        (mb.ShapeError, "each axis", lambda v, n: tpu.create_mask(v.shape, [0], [1])),
        (ValueError, "no reduction", lambda v, n: tpu.all_reduce(v, 0, "mean")),
        (mb.BoundsError, "from 121", lambda v, n: tpu.broadcast_in_sublanes(v, 121)),
    ],
)
def test_bad_operands(options, error, match, function):
    backends = {"interpreter": {}, "tpu": options}
    refuses(error, match, loading(function), random(8, 128), 5, backends=backends)
