"""Conjugate gradients on a 2-D Poisson matrix, as one program for a CPU or a GPU.

Run it as `python examples/poisson.py cpu`, or with xla, rocm or cuda.
"""

import sys

import numpy as np
import scipy.sparse

import modelbuilder as mb


@mb.kernel
def conjugate_gradients(a, b, tolerance):
    """The `x` for which `a @ x` is `b`, and the number of iterations it took."""
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    error, count = mb.var(b @ b), mb.var(0)
    goal = tolerance**2 * error.value
    for _ in mb.while_(lambda: (error.value > goal) & (count.value < b.shape[0])):
        image = a @ direction
        step = error.value / (direction @ image)
        x += step * direction
        residual -= step * image
        smaller = residual @ residual
        direction[...] = residual + smaller / error.value * direction
        error.value = smaller
        count.value += 1
    return x, count.value


def poisson(n):
    """The five-point Laplacian on an n by n grid."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    return scipy.sparse.kronsum(line, line, format="csr")


def main(backend="cpu", n=100):
    a, b = poisson(n), np.ones(n * n)
    x, count = conjugate_gradients.compile(a, b, 1e-8, backend=backend)(a, b, 1e-8)
    residual = np.linalg.norm(a @ x - b) / np.linalg.norm(b)
    assert residual < 2e-8
    print(f"{backend}: {n * n} unknowns, {count} iterations, relative residual {residual:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
