"""Whole-array kernels: layers, products, pointwise chains and reductions."""

from functools import partial

import jax
import numba
import numpy as np
import scipy.special

from .harness import Race, array_race, random
from .loops import parallel_numba

ROWS, COLUMNS = 2048, 1024
DENSE_SHAPES = [
    (1, 784, 256), (3, 784, 256), (64, 784, 256), (256, 256, 256), (250, 333, 130),
    (1024, 1024, 1024),
]  # fmt: skip


def layer(xp, x, w, bias):
    return xp.tanh(x @ w + bias)


def layer_arguments(m: int, k: int, n: int) -> tuple[np.ndarray, ...]:
    return random(m, k), random(k, n, scale=k**-0.5), random(n)


def dense(m: int, k: int, n: int) -> Race:
    return array_race(
        layer,
        *layer_arguments(m, k, n),
        in_torch=lambda torch, x, w, bias: torch.addmm(bias, x, w).tanh_(),
        target=1.0,
        group=("dense", 1.25),
        flops=2 * m * k * n,
    )


def product(left, right, dtype=np.float32, function=lambda xp, a, b: a @ b) -> Race:
    a, b = random(*left, dtype=dtype), random(*right, dtype=dtype, scale=0.5)
    flops = 2 * a.size * right[-1] * a.itemsize / 4
    return array_race(function, a, b, target=0.95, flops=flops)


@parallel_numba
def _bias_tanh_loops(x, bias):
    out = np.empty_like(x)
    for i in numba.prange(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, j] = np.tanh(x[i, j] + bias[j])
    return out


def bias_tanh() -> Race:
    x = random(ROWS, COLUMNS)
    return array_race(
        lambda xp, x, bias: xp.tanh(x + bias),
        x,
        random(COLUMNS),
        in_torch=lambda torch, x, bias: (x + bias).tanh_(),
        in_numba=_bias_tanh_loops,
        target=1.2,
        bytes=2 * x.nbytes,
    )


def _softmax(xp, x):
    weights = xp.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@parallel_numba
def _softmax_loops(x):
    out = np.empty_like(x)
    for i in numba.prange(x.shape[0]):
        largest, total = x[i].max(), np.float32(0)
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - largest)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


def softmax() -> Race:
    x = random(ROWS, COLUMNS)
    return array_race(
        _softmax,
        x,
        in_torch=lambda torch, x: torch.softmax(x, -1),
        in_numba=_softmax_loops,
        target=1.3,
        bytes=2 * x.nbytes,
    )


def _layer_norm(xp, x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * gain + bias


@parallel_numba
def _layer_norm_loops(x, gain, bias):
    out, count = np.empty_like(x), np.float32(x.shape[1])
    for i in numba.prange(x.shape[0]):
        total, squares = np.float32(0), np.float32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
        mean = total / count
        for j in range(x.shape[1]):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = np.float32(1 / np.sqrt(squares / count + 1e-5))
        for j in range(x.shape[1]):
            out[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]
    return out


def layer_norm() -> Race:
    x = random(ROWS, COLUMNS)
    return array_race(
        _layer_norm,
        x,
        *random(2, COLUMNS),
        in_torch=lambda torch, x, *affine: torch.nn.functional.layer_norm(x, (COLUMNS,), *affine),
        in_numba=_layer_norm_loops,
        target=1.3,
        bytes=2 * x.nbytes,
    )


def streaming(function, dtype=np.float32, passes=2, **others) -> Race:
    """Work with no target of its own, which shows that the code generator is general."""
    x = abs(random(ROWS, COLUMNS, dtype=dtype)) + dtype(0.01)
    return array_race(function, x, bytes=passes * x.nbytes, **others)


def gelu() -> Race:
    return streaming(
        lambda xp, x: 0.5 * x * (1 + scipy.special.erf(x * 0.5**0.5)),
        in_jax=lambda jnp, x: jax.nn.gelu(x, approximate=False),
        in_torch=lambda torch, x: torch.nn.functional.gelu(x),
    )


_SQUARE = (1024, 1024)
BENCHMARKS = {
    **{"dense {}x{}x{}".format(*shape): partial(dense, *shape) for shape in DENSE_SHAPES},
    "matmul 1024 f32": partial(product, _SQUARE, _SQUARE),
    "matmul 1024 f64": partial(product, _SQUARE, _SQUARE, np.float64),
    "matmul 1024 x @ w.T": partial(product, _SQUARE, _SQUARE, function=lambda xp, x, w: x @ w.T),
    "matmul 96 of 128x32x128": partial(product, (96, 128, 32), (96, 32, 128)),
    "bias and tanh 2048x1024": bias_tanh,
    "softmax 2048x1024": softmax,
    "layer norm 2048x1024": layer_norm,
    "GELU 2048x1024": gelu,
    "exp 2048x1024 f64": partial(streaming, lambda xp, x: xp.exp(x), np.float64),
    "log 2048x1024 f64": partial(streaming, lambda xp, x: xp.log(x), np.float64),
    "tanh 2048x1024 f64": partial(streaming, lambda xp, x: xp.tanh(x), np.float64),
    "column sums 2048x1024": partial(streaming, lambda xp, x: x.sum(axis=0), passes=1),
    "transpose 2048x1024": partial(
        streaming, lambda xp, x: x.T.copy(), in_torch=lambda torch, x: x.T.contiguous()
    ),
}
