"""Seeded matrices for the tests of linear algebra."""

import numpy as np

PRECISIONS = [np.float32, np.float64, np.complex64, np.complex128]


def adjoint(a):
    return a.conj().mT


def general(*shape, dtype=np.float64, condition=None, seed=0):
    """Normal entries; or, with `condition`, singular values spread over that ratio."""
    rng = np.random.default_rng([seed, *shape])
    a = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        a = a + 1j * rng.standard_normal(shape)
    if condition and a.size:
        u, s, vt = np.linalg.svd(a, full_matrices=False)
        a = u * np.geomspace(1, 1 / condition, s.shape[-1]) @ vt
    return a.astype(dtype)


def positive(*shape, dtype=np.float64, condition=10, seed=0):
    root = general(*shape, dtype=np.promote_types(dtype, "f8"), condition=condition**0.5, seed=seed)
    a = root @ adjoint(root)
    return ((a + adjoint(a)) / 2).astype(dtype)


def one_triangle(a, lower):
    """`a` with NaN in the triangle that must not be read."""
    kept = np.tri(a.shape[-1], dtype=bool)
    return np.where(kept if lower else kept.T, a, np.nan)


def assert_small(residual, scale=1.0):
    """Each matrix of `residual` is within rounding of zero, for data whose size is `scale`."""
    bound = 20 * max(1, *residual.shape[-2:]) * np.finfo(residual.dtype).eps * scale
    assert np.all(largest(residual) <= bound)


def largest(a):
    return abs(a).max((-2, -1), initial=0)
