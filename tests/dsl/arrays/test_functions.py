"""Products, constructors, rearrangements and NumPy's other functions."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import modelbuilder as mb
from tests.helpers import agree, random, refuses

A, B, V = random(4, 5), random(2, 5, 3), random(9)
EDGES = np.float32([-1, -0.5, 0, 0, 1])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ b, a[0] @ b, b.mT @ a[0], a[0] @ a[1], b[:, None].mT @ b),
        lambda a, b: (np.dot(a, b), a.dot(2), np.inner(a, a), np.outer(a, b), np.vdot(a, a)),
        lambda a, b: (np.tensordot(b, b, ([0, 2], [0, 2])), np.vecdot(a, a, axis=0)),
        lambda a, b: (np.matvec(b, b[0, 0]), np.vecmat(a, b[0]), np.kron(a, b), np.cross(b, b[0])),
        lambda a, b: (np.einsum("ij,bjk->bki", a, b), np.einsum("...j,...j", a, a[0])),
        lambda a, b: (np.einsum("ii", a[:, :4]), np.einsum("ij->j", a), np.einsum("ji", a)),
        lambda a, b: np.einsum("ij,bjk,lj,bmk->ilm", a, b, a, b),
        lambda a, b: (a > 0) @ (b > 0),
        lambda a, b: (a * 50).astype(np.int8) @ (b * 50).astype(np.int8),
        lambda a, b: (a + 1j) @ (b - 2j),
        lambda a, b: np.matmul(a, a.T @ a, out=a),
    ],
)
def test_products(function):
    agree(function, A, B)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (a.reshape(2, -1), a.T.reshape(-1), a.reshape(2, 10, order="F"), a.flatten("F")),
        lambda a: (a.ravel(), a.ravel("F"), a[:, None].squeeze(), np.expand_dims(a, (0, 2))),
        lambda a: (np.moveaxis(a[None], 0, 2), np.atleast_3d(a[0]), np.rot90(a), np.rot90(a, 3)),
        lambda a: (np.flip(a), np.fliplr(a), np.broadcast_to(a[0], (2, 5)), np.roll(a, 7)),
        lambda a: (np.concatenate([a, a[:1] > 0]), np.concatenate([a, a], None), np.append(a, 1)),
        lambda a: (np.concatenate([a, 1], None), np.union1d(a, 2)),
        lambda a: (np.stack([a, -a], -1), np.hstack([a, a]), np.vstack([a, a[0]]), np.dstack([a])),
        lambda a: (np.split(a, 2), np.array_split(a, 3, 1), np.hsplit(a, [1, 9]), np.unstack(a)),
        lambda a: [np.pad(a, (2, 7), mode) for mode in ("edge", "reflect", "symmetric", "wrap")],
        lambda a: (np.pad(a, 1), np.pad(a, ((0, 1), (2, 0)), constant_values=((1, 2), (3, 4)))),
        lambda a: (np.tile(a, (2, 1, 2)), a.repeat(2, 1), np.repeat(a, [0, 1, 2, 1], 0)),
        lambda a: (np.roll(a, (1, -2), (0, 1)), np.diff(a, 2), np.diff(a, axis=0, prepend=0)),
        lambda a: (np.tril(a, 1), np.triu(a, -1), np.diag(a, 1), np.diag(a[0], -1)),
        lambda a: (np.meshgrid(a[0], a[:, 0]), np.meshgrid(a[0], a[1], sparse=True)),
        lambda a: (np.eye(3, 4, 1), np.identity(2, int), np.tri(3), np.indices((2, 3))),
        lambda a: (np.arange(5), np.arange(7, 0, -3, "f"), np.arange(0, 1, 0.3), np.arange(-1)),
        lambda a: (np.linspace(0, 1, 4), np.linspace(a[0, 0], a[0, 1], 5, endpoint=False)),
        lambda a: (np.zeros_like(a, int), np.ones_like(a, shape=3), np.full_like(a, a[0, 0])),
        lambda a: (np.full((2, 5), a[0]), np.ones((2, 2), order="F"), np.array(a, order="F")),
        lambda a: (np.array([[a[0, 0], 1], [2, a[1, 1]]]), np.asarray([a[0], a[1]], np.int32)),
        lambda a: (np.result_type(a, np.int32), np.shape(a), np.ndim(a), np.iscomplexobj(a)),
        lambda a: (sliding_window_view(a, (2, 3)), sliding_window_view(a, 2, 0).mean(-1)),
        lambda a: (np.gradient(a), np.gradient(a, 0.5, axis=1), np.polyval(a[0], a)),
        lambda a: (np.delete(a, [0, -1], 1), np.delete(a, 3), np.can_cast(a, float)),
        lambda a: (a[np.ix_(a.argmax(0), [1, 2])], np.unravel_index(a.argmax(), a.shape)),
        lambda a: (np.cumulative_sum(a, axis=1, include_initial=True), np.max(a, 0, None, True)),
        lambda a: (np.repeat(a[0, 0], 2, 0), np.clip(a, 0, 1, a), np.sum(a, 0, None, a[0])),
        lambda a: (np.trapezoid(a), np.trapezoid(a, a[:, 0], axis=0)),
    ],
)
def test_rearranging_and_creating(function):
    agree(function, A)


@pytest.mark.parametrize("taps", [3, 4, 12])
@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_convolution(function, taps):
    agree(lambda a, v: [function(a, v, m) for m in ("full", "same", "valid")], V, random(taps))


@pytest.mark.parametrize(
    "function",
    [
        lambda v, e: (np.searchsorted(e, v), e.searchsorted(e, "right"), np.searchsorted(e[:0], v)),
        lambda v, e: (np.digitize(v, e), np.digitize(e, e, right=True), np.isin(v.round(), e)),
        lambda v, e: (np.interp(v, e, e * e), np.interp(v, [0, 1], [5, 6], left=-1)),
        lambda v, e: (np.histogram(v, e), np.histogram(e, 4, (-1, 1), weights=e)),
        lambda v, e: (np.histogram(e, 3), np.histogram(v[1:], 5, density=True)),
        lambda v, e: (np.bincount(v > 0, minlength=4), np.bincount(e < 0, e, 2)),
    ],
)
def test_searching(function):
    agree(function, np.append(np.float32("nan"), V), EDGES)


def test_numpy_itself_runs_what_does_not_depend_on_the_data():
    def gather(x, at):
        order = np.argsort(np.array([3, 1, 2]))
        return x[order[at]], np.unique(np.arange(4) // 2), np.arange(3).tolist()

    agree(gather, V, np.array([2, 0]))


@pytest.mark.parametrize(
    ("error", "match", "function"),
    [
        (mb.ShapeError, r"(?s)inner sizes 5 and 4 differ.*w\.T", lambda a: a @ a),
        (mb.ShapeError, "cannot reshape", lambda a: a.reshape(3, -1)),
        (mb.ShapeError, "cannot join", lambda a: np.concatenate([a, a.T])),
        (mb.ShapeError, "einsum", lambda a: np.einsum("ijk", a)),
        (mb.ShapeError, "negative size", lambda a: np.zeros(-1)),
        (mb.ShapeError, "window of 6", lambda a: sliding_window_view(a[0], 6)),
        (mb.UnsupportedError, "np.pad with mode='mean'", lambda a: np.pad(a, 1, "mean")),
        (mb.UnsupportedError, "np.roots", lambda a: np.roots(a[0])),
        (mb.UnsupportedError, "np.gradient does not", lambda a: np.gradient(a, edge_order=2)),
        (mb.UnsupportedError, "cannot write", lambda a: np.cumulative_prod(z := np.ones(2), out=z)),
    ],
)
def test_errors(error, match, function):
    refuses(error, match, function, A)
