"""Training steps: a forward pass, its gradient, and an update that returns the new state."""

import ctypes
import importlib.util
import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np

import modelbuilder as mb

from . import memory
from .harness import Figure, Race, in_new_process, random, with_jax

_WIDTHS, _BATCH = (784, 512, 512, 10), 256
_FEATURES, _HEADS, _TOKENS = 256, 4, (8, 256)


def _ours():
    return SimpleNamespace(
        xp=np, grad=mb.value_and_grad, gelu=mb.nn.gelu, norm=mb.nn.layer_norm,
        attend=lambda q, k, v: mb.nn.attention(q, k, v, _HEADS),
    )  # fmt: skip


def _jax():
    import jax

    def norm(x, scale, bias):
        return jax.nn.standardize(x, epsilon=1e-5) * scale + bias

    def attend(*arrays):
        split = (x.reshape(*_TOKENS, _HEADS, -1) for x in arrays)
        return jax.nn.dot_product_attention(*split).reshape(arrays[0].shape)

    gelu = partial(jax.nn.gelu, approximate=False)
    return SimpleNamespace(
        xp=jax.numpy, grad=jax.value_and_grad, gelu=gelu, norm=norm, attend=attend
    )


def _torch(is_compiled):
    import torch
    from torch.nn import functional

    def grad(loss):
        def by_autograd(weights, *args):
            weights = [w.detach().requires_grad_() for w in weights]
            value = loss(weights, *args)
            return value.detach(), torch.autograd.grad(value, weights)

        return (
            (lambda *args: torch.func.grad_and_value(loss)(*args)[::-1])
            if is_compiled
            else by_autograd
        )

    def norm(x, scale, bias):
        return functional.layer_norm(x, scale.shape, scale, bias)

    def attend(*arrays):
        split = (x.reshape(*_TOKENS, _HEADS, -1).transpose(1, 2) for x in arrays)
        mixed = functional.scaled_dot_product_attention(*split)
        return mixed.transpose(1, 2).reshape(arrays[0].shape)

    return SimpleNamespace(xp=torch, grad=grad, gelu=functional.gelu, norm=norm, attend=attend)


def _network_loss(library, weights, x, target):
    for w, bias in zip(weights[::2], weights[1::2], strict=True):
        x = library.xp.tanh(x @ w + bias)
    return ((x - target) ** 2).mean()


def _sgd(library, weights, x, target, loss=None):
    value, gradients = library.grad(loss or partial(_network_loss, library))(weights, x, target)
    return value, [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]


def _network():
    shapes = [shape for pair in itertools.pairwise(_WIDTHS) for shape in (pair, pair[1:])]
    weights = [random(*shape, scale=shape[0] ** -0.5) for shape in shapes]
    return weights, random(_BATCH, _WIDTHS[0]), random(_BATCH, _WIDTHS[-1])


def _block_loss(library, weights, x, target):
    query, key, value, out, up, up_bias, down, down_bias, *norms = weights
    h = library.norm(x, *norms[:2])
    x = x + library.attend(h @ query, h @ key, h @ value) @ out
    x = x + library.gelu(library.norm(x, *norms[2:]) @ up + up_bias) @ down + down_bias
    return ((x - target) ** 2).mean()


def _adam(library, weights, means, squares, x, target):
    value, gradients = library.grad(partial(_block_loss, library))(weights, x, target)
    means = [0.9 * m + 0.1 * g for m, g in zip(means, gradients, strict=True)]
    squares = [0.999 * s + 0.001 * g * g for s, g in zip(squares, gradients, strict=True)]
    triples = zip(weights, means, squares, strict=True)
    return (
        value,
        [w - 1e-3 * m / (library.xp.sqrt(s) + 1e-8) for w, m, s in triples],
        means,
        squares,
    )


def _block():
    n, rng = _FEATURES, np.random.default_rng(0)
    shapes = [*[(n, n)] * 4, (n, 4 * n), (4 * n,), (4 * n, n), (n,)]
    weights = [rng.standard_normal(x, np.float32) * x[0] ** -0.5 for x in shapes]
    weights += [np.full(n, number, np.float32) for number in (1, 0, 1, 0)]
    moments = [[np.full_like(w, number) for w in weights] for number in (0, 1e-4)]
    return weights, *moments, *rng.standard_normal((2, *_TOKENS, n), np.float32)


def _contenders(step, args):
    """For each, a function that makes its call."""

    def in_torch(is_compiled):
        import torch

        function = partial(step, _torch(is_compiled))
        tensors = torch.utils._pytree.tree_map(torch.from_numpy, args)
        return partial(
            torch.compile(function, fullgraph=True) if is_compiled else function, *tensors
        )

    kernel = mb.kernel(lambda *args: step(_ours(), *args))
    makers = {"JAX": lambda: with_jax(partial(step, _jax()), *args)}
    if importlib.util.find_spec("torch"):
        makers |= {"PyTorch": partial(in_torch, False), "torch.compile": partial(in_torch, True)}
    return lambda: partial(kernel.compile(*args), *args), makers


def _race(step, args, ours=None, **details):
    kernel, makers = _contenders(step, args)
    return Race(ours or kernel(), {name: make() for name, make in makers.items()}, **details)


def _network_flops():
    products = [2 * _BATCH * a * b for a, b in itertools.pairwise(_WIDTHS)]
    return 3 * sum(products) - products[0]  # the images need no gradient


def sgd_in_one_kernel() -> Race:
    return _race(_sgd, _network(), target=1.4, flops=_network_flops())


def sgd_under_jax() -> Race:
    loss = mb.kernel(lambda *args: _network_loss(_ours(), *args))
    ours = with_jax(partial(_sgd, _jax(), loss=loss), *(args := _network()))
    return _race(_sgd, args, ours, target=1.1, flops=_network_flops())


def transformer_step() -> Race:
    per_token = 12 * _FEATURES**2 + 2 * _FEATURES * _TOKENS[1]
    return _race(_adam, _block(), target=1.3, flops=6 * per_token * np.prod(_TOKENS))


def _peak(name: str | None) -> int:
    """The most memory that several steps add. Ours has not run before, so it has kept none."""
    kernel, makers = _contenders(_adam, _block())
    call = makers[name]() if name else kernel()
    if name:
        call()
    ctypes.CDLL(None).malloc_trim(0)  # or a step could reuse what the compiler has freed
    peak = memory.watch_peak()
    for _ in range(4):
        call()
    return peak()


def transformer_memory() -> Figure:
    ours = in_new_process(_peak, None)
    peers = {name: in_new_process(_peak, name) for name in _contenders(_adam, ())[1]}
    detail = ", ".join(f"{name} {peak / 1e6:.0f}" for name, peak in peers.items())
    return Figure(ours / min(peers.values()), "x", 1, f"{ours / 1e6:.0f} MB; {detail}")


BENCHMARKS = {
    "training: SGD on 784-512-512-10, one kernel": sgd_in_one_kernel,
    "training: the same under jax.value_and_grad": sgd_under_jax,
    "training: Adam on a transformer block": transformer_step,
    "training: its peak memory, over the least peer's": transformer_memory,
}
