"""Trains a network on handwritten digits. Each step, gradient and update too, is one kernel."""

import itertools
import sys
import time
import timeit

import jax
import numpy as np
from sklearn.datasets import load_digits

import modelbuilder as mb

WIDTHS, BATCH, HELD_OUT, EPOCHS, RATE = (64, 256, 256, 10), 120, 357, 100, 0.3


def forward(layers, images, xp=np):
    """The scores of the ten digits. This is plain NumPy, which `mb.kernel` compiles as it is."""
    *hidden, (weights, bias) = layers
    for hidden_weights, hidden_bias in hidden:
        images = xp.tanh(images @ hidden_weights + hidden_bias)
    return images @ weights + bias


def loss(layers, images, labels, xp=np):
    scores = forward(layers, images, xp)
    scores = scores - scores.max(axis=1, keepdims=True)
    right = xp.where(labels[:, None] == xp.arange(10), scores, 0).sum(axis=1)
    return xp.mean(xp.log(xp.exp(scores).sum(axis=1)) - right)


@mb.kernel
def step(layers, images, labels):
    value, gradients = mb.value_and_grad(loss)(layers, images, labels)
    for layer, slopes in zip(layers, gradients, strict=True):
        for array, slope in zip(layer, slopes, strict=True):
            array -= RATE * slope
    return value


@jax.jit(donate_argnums=0)
def jax_step(layers, images, labels):
    value, gradients = jax.value_and_grad(loss)(layers, images, labels, jax.numpy)
    return value, jax.tree.map(lambda array, slope: array - RATE * slope, layers, gradients)


def show_progress(epoch, value):
    """Redraws one line on a terminal, and elsewhere prints only the last."""
    bar = "#" * (30 * epoch // EPOCHS)
    if sys.stdout.isatty() or epoch == EPOCHS:
        line = f"[{bar:<30}] epoch {epoch:3}/{EPOCHS}  loss {value:.4f}"
        print(line, end="\n" if epoch == EPOCHS else "\r", flush=True)


def microseconds(call):
    time.sleep(0.3)  # the last library's workers spin for a while, and would take the cores
    return min(timeit.repeat(call, number=20, repeat=20)) / 20 * 1e6


def compare_with_jax(layers, *batch):
    state, jax_batch = jax.tree.map(jax.numpy.array, (layers, batch))

    def in_jax():
        nonlocal state
        value, state = jax_step(state, *jax_batch)
        return value.block_until_ready()

    np.testing.assert_allclose(step(layers, *batch), in_jax(), 1e-3)
    np.testing.assert_allclose(layers[0][0], state[0][0], atol=1e-5)
    print(f"Time for a step on {BATCH} digits:")
    for name, call in {"modelbuilder": lambda: step(layers, *batch), "JAX": in_jax}.items():
        print(f"  {name:<13}{microseconds(call):7.0f} µs")


def main():
    random = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32), labels.astype(np.int32)
    test, train = np.split(random.permutation(len(images)), [HELD_OUT])
    layers = [
        (random.normal(0, rows**-0.5, (rows, columns)).astype("f"), np.zeros(columns, "f"))
        for rows, columns in itertools.pairwise(WIDTHS)
    ]

    print(f"Training a {'-'.join(map(str, WIDTHS))} network on {len(train)} digits")
    for epoch in range(1, EPOCHS + 1):
        batches = random.permutation(train).reshape(-1, BATCH)
        show_progress(epoch, np.mean([step(layers, images[x], labels[x]) for x in batches]))
    predicted = mb.kernel(forward)(layers, images[test]).argmax(axis=1)
    print(f"Held-out accuracy: {np.mean(predicted == labels[test]):.1%}")
    compare_with_jax(layers, images[train[:BATCH]], labels[train[:BATCH]])


if __name__ == "__main__":
    main()
