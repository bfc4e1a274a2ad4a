"""A Cholesky factorization in operators and slices, one column at a time."""

import time

import numpy as np

import modelbuilder as mb


@mb.kernel
def cholesky(a):
    """The lower triangular `low` for which `low @ low.T` is `a`."""
    low = np.zeros_like(a)
    for j in range(a.shape[0]):  # Python's range unrolls, so every slice has a static shape
        row = low[j, :j]
        scale = 1 / np.sqrt(a[j, j] - row @ row)
        low[j:, j] = (a[j:, j] - low[j:, :j] @ row) * scale
    return low


def positive_definite(n):
    m = np.random.default_rng(0).standard_normal((n, n))
    return (m @ m.T / n + np.eye(n)).astype(np.float32)


def main(n=128, backend="cpu"):
    a = positive_definite(n)
    start = time.perf_counter()
    run = cholesky.compile(a, backend=backend)
    seconds = time.perf_counter() - start
    low, expected = run(a), np.linalg.cholesky(a)
    np.testing.assert_allclose(low, expected, atol=1e-5)
    print(f"n = {n}: compiled in {seconds:.1f} s, within {abs(low - expected).max():.1e} of NumPy")


if __name__ == "__main__":
    main()
