"""Trains a network on handwritten digits with scikit-learn, and compiles its forward pass."""

import time
import timeit

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import modelbuilder as mb


def forward(images, layers, xp=np):
    """The scores of the ten digits. This is plain NumPy, which `mb.kernel` compiles as it is."""
    *hidden, (weights, bias) = layers
    for hidden_weights, hidden_bias in hidden:
        images = xp.tanh(images @ hidden_weights + hidden_bias)
    return images @ weights + bias


def microseconds(call):
    time.sleep(0.3)  # the last library's workers spin for a while, and would take the cores
    return min(timeit.repeat(call, number=20, repeat=20)) / 20 * 1e6


def main():
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    train, test, train_labels, test_labels = train_test_split(images, labels, random_state=0)
    print(f"Training a 64-256-256-10 network on {len(train)} digits...")
    model = MLPClassifier((256, 256), activation="tanh", random_state=0).fit(train, train_labels)
    layers = list(zip(model.coefs_, model.intercepts_, strict=True))

    # One compilation serves every batch size.
    compiled = mb.kernel(forward).compile(mb.spec((None, 64), np.float32), layers)
    predicted = compiled(test, layers).argmax(axis=1)
    agreement = np.mean(predicted == model.predict(test))
    print(f"Held-out accuracy:           {np.mean(predicted == test_labels):.1%}")
    print(f"Agreement with scikit-learn: {agreement:.1%} of {len(test)} digits")
    np.testing.assert_allclose(compiled(test, layers), forward(test, layers), atol=1e-4)

    jitted = jax.jit(lambda images, layers: forward(images, layers, jax.numpy))
    jax_test, jax_layers = jax.device_put((test, layers))
    calls = {
        "modelbuilder": lambda: compiled(test, layers),
        "NumPy": lambda: forward(test, layers),
        "JAX": lambda: jitted(jax_test, jax_layers).block_until_ready(),
    }
    print(f"Time for {len(test)} digits:")
    for name, call in calls.items():
        print(f"  {name:<13}{microseconds(call):7.0f} µs")


if __name__ == "__main__":
    main()
