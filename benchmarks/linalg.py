"""Factorizations: batches of small matrices, and single large ones."""

from functools import partial

import numpy as np

from .harness import Race, array_race, random

LARGE = 1024


def _positive(*shape: int, dtype: type = np.float32) -> np.ndarray:
    root = random(*shape, dtype=np.float64)
    a = root @ root.mT / shape[-1] + np.eye(shape[-1])
    return ((a + a.mT) / 2).astype(dtype)


def _cholesky(*shape: int, dtype: type = np.float32, target: float) -> Race:
    return array_race(
        lambda xp, a: xp.linalg.cholesky(a),
        _positive(*shape, dtype=dtype),
        in_jax=lambda xp, a: xp.linalg.cholesky(a, symmetrize_input=False),
        target=target,
    )


def _solve() -> Race:
    # The rows are shuffled, so that each matrix needs its own pivots.
    a = _positive(16384, 8, 8)
    order = np.argsort(random(*a.shape[:2], 1), axis=1)
    a, b = np.take_along_axis(a, order, axis=1), random(16384, 8, 1)
    return array_race(lambda xp, a, b: xp.linalg.solve(a, b), a, b, target=3)


def _qr(dtype: type) -> Race:
    a = random(LARGE, LARGE, dtype=dtype)

    def check(result, _):
        q, r = map(np.asarray, result)
        np.testing.assert_allclose(q @ np.triu(r), a, atol=1e-3)
        np.testing.assert_allclose(q.T @ q, np.eye(LARGE), atol=1e-4)

    return array_race(lambda xp, a: xp.linalg.qr(a), a, target=0.9, check=check)


def _eigh(dtype: type) -> Race:
    a = _positive(LARGE, LARGE, dtype=dtype)

    def check(result, expected):
        w, v = map(np.asarray, result)
        np.testing.assert_allclose(w, expected[0], atol=1e-4)
        np.testing.assert_allclose(v * w @ v.T, a, atol=1e-4)

    return array_race(
        lambda xp, a: xp.linalg.eigh(a),
        a,
        in_jax=lambda xp, a: xp.linalg.eigh(a, symmetrize_input=False),
        target=0.9,
        check=check,
    )


BENCHMARKS = {
    "cholesky 65536 x 4x4": partial(_cholesky, 65536, 4, 4, target=5),
    "cholesky 16384 x 8x8": partial(_cholesky, 16384, 8, 8, target=5),
    "cholesky 4096 x 16x16": partial(_cholesky, 4096, 16, 16, target=5),
    "solve 16384 x 8x8": _solve,
}
for _name, _dtype in (("f32", np.float32), ("f64", np.float64)):
    BENCHMARKS |= {
        f"cholesky 1024x1024 {_name}": partial(_cholesky, LARGE, LARGE, dtype=_dtype, target=0.9),
        f"qr 1024x1024 {_name}": partial(_qr, _dtype),
        f"eigh 1024x1024 {_name}": partial(_eigh, _dtype),
    }
